"""A field's trainable parameters in one buffer, so that one kernel or one all-reduce serves all."""

import torch
from torch import Tensor, nn

from raygrid._core.native import ops
from raygrid._core.structs import Structs
from raygrid.encoding.grid_layout import round_up

_ALIGNMENT = 8  # 16 bytes of the float16 copy.


class FlatParameters:
    """Makes each trainable parameter of a module a view of `values`.

    Attributes:
        half: a float16 copy of `values`, if one was asked for.
        message: `gradients`, and one more number for the ranks to exchange with them.
    """

    def __init__(self, module: nn.Module, with_half: bool) -> None:
        self.named = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self.named:
            raise ValueError("the field has no parameter that requires grad")
        self._spans, size = {}, 0
        for name, parameter in self.named.items():
            if parameter.dtype != torch.float32:
                raise ValueError(f"the parameter {name} must be float32, not {parameter.dtype}")
            self._spans[name] = slice(size, size := size + round_up(parameter.numel(), _ALIGNMENT))
        self.values = torch.zeros(size, device=next(iter(self.named.values())).device)
        for name, view in self.by_name(self.values).items():
            self.named[name].data = view.copy_(self.named[name].detach())
        self.message = self.values.new_zeros(size + 1)
        self.gradients = self.message[:-1]
        self.moments = torch.zeros_like(self.values), torch.zeros_like(self.values)
        self.half = self.values.half() if with_half else None

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of a buffer like `values`, in its own shape."""
        return {k: flat[self._spans[k]][: p.numel()].view(p.shape) for k, p in self.named.items()}

    def before(self, name: str) -> Tensor:
        """The values that come before this parameter's."""
        return self.values[: self._spans[name].start]

    def refresh_half(self) -> None:
        if self.half is not None:
            self.half.copy_(self.values)

    def adam_step(self, control: Structs, betas: tuple[float, float]) -> None:
        """Also zeroes the gradients."""
        ops.adam_step(
            parameters=self.values,
            gradients=self.gradients,
            first_moments=self.moments[0],
            second_moments=self.moments[1],
            half_parameters=self.half,
            control=control.data[0].view(torch.float32),
            beta1=betas[0],
            beta2=betas[1],
            epsilon=1e-15,
            skip_zeros=True,
        )

    def decay(self, name: str, learning_rate: Tensor, rate: float) -> None:
        span = self._spans[name]
        ops.field_decay(
            parameters=self.values[span],
            half_parameters=None if self.half is None else self.half[span],
            learning_rate=learning_rate,
            rate=rate,
        )
