"""A fully fused MLP (Müller et al., "Real-time Neural Radiance Caching for Path Tracing", 2021)."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raygrid._core.checks import (
    as_matrix,
    autocast_dtype,
    check_choice,
    check_range,
    check_rows,
    check_same_device,
)
from raygrid._core.native import fake, ops, refuse_derivative, refuse_forward_mode


class Exp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


# In the order of the native Activation.
ACTIVATIONS: dict[str, tuple[type[nn.Module], Callable[[Tensor], Tensor]]] = {
    "none": (nn.Identity, lambda x: x),
    "relu": (nn.ReLU, functional.relu),
    "leaky_relu": (nn.LeakyReLU, functional.leaky_relu),
    "elu": (nn.ELU, functional.elu),
    "gelu": (nn.GELU, functional.gelu),
    "silu": (nn.SiLU, functional.silu),
    "sigmoid": (nn.Sigmoid, torch.sigmoid),
    "tanh": (nn.Tanh, torch.tanh),
    "softplus": (nn.Softplus, functional.softplus),
    "exp": (Exp, torch.exp),
    "sine": (Sine, torch.sin),
}
_NAMES = list(ACTIVATIONS)
_HALVES = (torch.float16, torch.bfloat16)


def _split(
    weights: Tensor, biases: Tensor | None, shape: Sequence[int]
) -> list[tuple[Tensor, Tensor | None]]:
    inputs, outputs, width, hidden_layers = shape[:4]
    sizes = [inputs, *[width] * hidden_layers, outputs]
    flat = weights.split([a * b for a, b in pairwise(sizes)])
    vectors = [None] * len(flat) if biases is None else biases.split(sizes[1:])
    return [(w.view(n, -1), b) for w, b, n in zip(flat, vectors, sizes[1:], strict=True)]


def _layer_by_layer(
    x: Tensor, weights: Tensor, biases: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    x = x.to(dtype)
    layers = _split(weights.to(dtype), None if biases is None else biases.to(dtype), shape)
    for index, (weight, bias) in enumerate(layers):
        activation = _NAMES[shape[5 if index == len(layers) - 1 else 4]]
        x = ACTIVATIONS[activation][1](functional.linear(x, weight, bias))
    return x.to(dtype)


@fake("mlp")
def _(x: Tensor, weights: Tensor, biases: Any, shape: list[int], dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], shape[1], dtype=dtype)


@fake("mlp_backward")
def _(x: Tensor, weights: Tensor, biases: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return (
        x.new_empty(x.shape[0] if rest[-1] else 0, x.shape[1]),
        weights.new_empty(weights.shape),
        weights.new_empty(0 if biases is None else biases.shape[0]),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.shape = inputs[3]


def _backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, biases = tensors = ctx.saved_tensors
    needs = ctx.needs_input_grad[:3]
    if torch.is_grad_enabled():
        # A second derivative is coming, which PyTorch's own operators can give.
        # If x came from these same weights, aliases stop autograd from counting them twice.
        x, weights, biases = tensors = [t if t is None else t.view_as(t) for t in tensors]
        y = _layer_by_layer(x, weights, biases, ctx.shape, incoming.dtype)
        wanted = [t for t, needed in zip(tensors, needs, strict=True) if needed]
        found = iter(torch.autograd.grad(y, wanted, incoming, create_graph=True))
        return *(next(found) if needed else None for needed in needs), None, None
    gradients = ops.mlp_backward(x, weights, biases, incoming, ctx.shape, needs[0])
    return *(g if needed else None for g, needed in zip(gradients, needs, strict=True)), None, None


torch.library.register_autograd("raygrid::mlp", _backward, setup_context=_save)
torch.library.register_autograd(
    "raygrid::mlp_backward", lambda *_: refuse_derivative("the gradient of mlp_backward")
)


@functools.cache
def _card_fuses(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return bool(ops.mlp_is_supported(torch.empty(0, device=device), shape, dtype))


def _fuses(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    if shape[3] == 0:
        return False
    return device.type != "cuda" or (dtype in _HALVES and _card_fuses(device, shape, dtype))


# What torch.compiler.assume_constant_result does, without the seconds that it takes to import.
_fuses._dynamo_marked_constant = True  # type: ignore[attr-defined]


class FusedMLP(nn.Module):
    """A small multilayer perceptron that runs as one kernel.

    Maps `[..., in_features]` to `[..., out_features]`. Its dtype is the first of: autocast's,
    `precision`, a 16-bit input's, and the parameters'. On CUDA, float16 and bfloat16 run fused on
    tensor cores, with float32 sums; float32 and float64 run layer by layer. In float16, scale the
    loss. The CPU computes 16-bit results in float32.

    Args:
        in_features: 1 to 2^20.
        out_features: 1 to 2^20.
        width: of every hidden layer, 1 to 128. Tensor cores pad it to 16, 32, 64 or 128.
        hidden_layers: 0 to 256.
        bias: whether the layers have biases.
        activation: of the hidden layers: "none", "relu", "leaky_relu", "elu", "gelu", "silu",
            "sigmoid", "tanh", "softplus", "exp" or "sine".
        output_activation: of the last layer, from the same choices.
        precision: the dtype to compute in outside autocast.
        device: where to make the parameters.
        dtype: the parameters' dtype.

    Examples:
        >>> FusedMLP(32, 3, output_activation="sigmoid")(torch.rand(5, 32)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int = 64,
        hidden_layers: int = 2,
        *,
        bias: bool = False,
        activation: str = "relu",
        output_activation: str = "none",
        precision: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_range("in_features", in_features, 1, 2**20)
        check_range("out_features", out_features, 1, 2**20)
        check_range("width", width, 1, 128)
        check_range("hidden_layers", hidden_layers, 0, 256)
        check_choice("activation", activation, _NAMES)
        check_choice("output_activation", output_activation, _NAMES)
        check_choice("precision", precision, (None, *_HALVES, torch.float32, torch.float64))
        self.in_features, self.out_features = in_features, out_features
        self.width, self.hidden_layers = width, hidden_layers
        self.activation, self.output_activation = activation, output_activation
        self.precision = precision
        codes = _NAMES.index(activation), _NAMES.index(output_activation)
        self._shape = (in_features, out_features, width, hidden_layers, *codes)
        sizes = [in_features, *[width] * hidden_layers, out_features]
        empty = functools.partial(torch.empty, device=device, dtype=dtype)
        self.weights = nn.Parameter(empty(sum(a * b for a, b in pairwise(sizes))))
        self.biases = nn.Parameter(empty(sum(sizes[1:]))) if bias else None
        self.reset_parameters()

    def layers(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each layer's weight `[outputs, inputs]` and bias, as views of the flat parameters."""
        return _split(self.weights, self.biases, self._shape)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights from Xavier's uniform distribution, and zeroes the biases."""
        for weight, bias in self.layers():
            nn.init.xavier_uniform_(weight)
            if bias is not None:
                bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        """Evaluates the network.

        Args:
            x: `[..., in_features]`.

        Returns:
            `[..., out_features]`.
        """
        check_rows("x", x, self.in_features)
        check_same_device(x=x, weights=self.weights)
        own = x.dtype if x.dtype in _HALVES else self.weights.dtype
        dtype = autocast_dtype(self.weights) or self.precision or own
        if not _fuses(x.device, self._shape, dtype):
            return _layer_by_layer(x, self.weights, self.biases, self._shape, dtype)
        refuse_forward_mode(x, self.weights, self.biases)
        real = torch.float64 if dtype == torch.float64 else torch.float32
        kernel_dtype = dtype if x.is_cuda else real
        rows = as_matrix(x if x.dtype == kernel_dtype else x.to(real))
        biases = None if self.biases is None else self.biases.to(real)
        y: Tensor = ops.mlp(rows, self.weights.to(real), biases, self._shape, kernel_dtype)
        return y.to(dtype).view(*x.shape[:-1], self.out_features)

    def to_sequential(self) -> nn.Sequential:
        """A copy made of `nn.Linear` layers and activation modules."""
        modules: list[nn.Module] = []
        names = [*[self.activation] * self.hidden_layers, self.output_activation]
        for (weight, bias), name in zip(self.layers(), names, strict=True):
            linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
            linear.weight = nn.Parameter(weight.detach().clone())
            if bias is not None:
                linear.bias = nn.Parameter(bias.detach().clone())
            modules += [linear] if name == "none" else [linear, ACTIVATIONS[name][0]()]
        return nn.Sequential(*modules)

    @classmethod
    def from_sequential(
        cls, sequential: nn.Sequential, precision: torch.dtype | None = None
    ) -> "FusedMLP":
        """Copies a network of PyTorch's own layers.

        Args:
            sequential: `nn.Linear` layers of one hidden width, with one kind of activation between
                them. The activations must have their default settings.
            precision: the dtype to compute in outside autocast.
        """
        linears, names = _read_sequential(sequential)
        widths = {linear.out_features for linear in linears[:-1]}
        widths |= {linear.in_features for linear in linears[1:]}
        if len(widths) > 1 or len(set(names[:-1])) > 1:
            raise ValueError("sequential's hidden layers must share one width and one activation")
        mlp = cls(
            linears[0].in_features,
            linears[-1].out_features,
            min(widths, default=64),
            len(linears) - 1,
            bias=any(linear.bias is not None for linear in linears),
            activation=names[0],
            output_activation=names[-1],
            precision=precision,
            device=linears[0].weight.device,
            dtype=linears[0].weight.dtype,
        )
        with torch.no_grad():
            for (weight, bias), linear in zip(mlp.layers(), linears, strict=True):
                weight.copy_(linear.weight)
                if bias is not None and linear.bias is not None:
                    bias.copy_(linear.bias)
        return mlp

    def extra_repr(self) -> str:
        hidden = f"{self.hidden_layers} x {self.width} {self.activation}"
        return f"{self.in_features} -> {hidden} -> {self.out_features} {self.output_activation}"


def _read_sequential(sequential: nn.Sequential) -> tuple[list[nn.Linear], list[str]]:
    """The linear layers, and the name of the activation after each."""
    linears: list[nn.Linear] = []
    names: list[str] = []
    known = {repr(module()): name for name, (module, _) in ACTIVATIONS.items()}
    for index, module in enumerate(sequential):
        # The text shows any setting, such as a slope, that differs from the kernel's.
        text = repr(module).replace(", inplace=True", "").replace("inplace=True", "")
        if isinstance(module, nn.Linear):
            linears.append(module)
            names.append("none")
        elif text in known and names[-1:] == ["none"]:
            names[-1] = known[text]
        else:
            raise ValueError(f"sequential[{index}], {module}, cannot be fused there")
    if not linears:
        raise ValueError("sequential has no nn.Linear")
    return linears, names
