"""Adam (Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015), for parameters of which
each batch touches only a part."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from raygrid._core.native import fake, ops

# Settings of torch.optim.Adam that can arrive in a parameter group or a loaded state.
_UNSUPPORTED = "weight_decay", "amsgrad", "maximize"


@fake("adam_step")
def _(*arguments: Any) -> None:
    return None


class FusedAdam(torch.optim.Optimizer):
    """Adam that updates each parameter and zeroes its gradient in one pass.

    `zero_grad` is not needed, even with a `torch.amp.GradScaler`: a step whose gradients overflowed
    zeroes them and changes nothing else.

    Args:
        params: contiguous float32 tensors of any shape, or groups of them as in `torch.optim`.
        lr: the learning rate. For a schedule under a CUDA graph, pass a tensor of one element on
            the parameters' device, and change it in place, as PyTorch's schedulers do.
        betas: the decay rates of the first and second moments.
        eps: added to the square root of the second moment.
        skip_zeros: whether an element whose gradient is exactly zero keeps its value and its
            moments, which suits hash tables. Without it, the update is `torch.optim.Adam`'s.

    Examples:
        >>> x = torch.ones(2, requires_grad=True)
        >>> optimizer = FusedAdam([x], lr=0.1)
        >>> x[0].backward()
        >>> optimizer.step()
        >>> x.detach(), x.grad
        (tensor([0.9000, 1.0000]), tensor([0., 0.]))
    """

    # GradScaler then calls `step` after an overflow too, with `grad_scale` and `found_inf` set.
    _step_supports_amp_scaling = True
    # Whether a CUDA graph holds the addresses of the state.
    _captured = False

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: Tensor | float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-15,
        skip_zeros: bool = True,
    ) -> None:
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ValueError(f"lr must have one element, not shape {list(lr.shape)}")
        if not (lr >= 0 and eps >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError("lr and eps must not be negative, and betas must be in [0, 1)")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "skip_zeros": skip_zeros})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Updates every parameter that has a gradient, and zeroes that gradient.

        Args:
            closure: computes the gradients, and returns the loss, which is then returned here.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [
            (parameter, group)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        for parameter, group in work:
            self._check(parameter, group)
        with torch.no_grad():
            scaling = self._scaling() if work else None
            for parameter, group in work:
                self._update(parameter, group, scaling)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a copy of a saved state. A tensor `lr` and a captured graph stay in use.

        Args:
            state_dict: from a `FusedAdam` or a `torch.optim.Adam`.
        """
        for group in state_dict["param_groups"]:
            _refuse_unsupported(group)
        rates = [group["lr"] for group in self.param_groups]
        in_graph = dict(self.state) if self._captured else {}
        super().load_state_dict(state_dict)
        for parameter, state in self.state.items():
            # torch shares these with `state_dict`, and so with the optimiser that it came from.
            state.update({k: v.clone() for k, v in state.items() if isinstance(v, Tensor)})
            if state:
                self._full_state(parameter)
        for parameter, held in in_graph.items():
            loaded = self._full_state(parameter)
            loaded.update({name: tensor.copy_(loaded[name]) for name, tensor in held.items()})
        # Groups that share one tensor go on sharing it only where their loaded rates agree.
        filled: dict[int, float] = {}
        for group, rate in zip(self.param_groups, rates, strict=True):
            if isinstance(rate, Tensor):
                value = float(group["lr"])
                agrees = filled.setdefault(id(rate), value) == value
                group["lr"] = (rate if agrees else rate.clone()).fill_(value)

    def _check(self, parameter: Tensor, group: dict[str, Any]) -> None:
        _refuse_unsupported(group)
        for tensor in (parameter, parameter.grad):
            assert tensor is not None
            if tensor.dtype != torch.float32 or tensor.is_sparse or not tensor.is_contiguous():
                raise ValueError("FusedAdam needs contiguous float32 parameters and gradients")
        if not _is_capturing(parameter):
            return
        if "control" not in self.state[parameter]:
            raise RuntimeError("take one step before capturing, or each replay would reset Adam")
        rate = group["lr"]
        is_live = isinstance(rate, Tensor) and rate.device == parameter.device
        # Schedulers add `initial_lr`.
        if not is_live and (isinstance(rate, Tensor) or "initial_lr" in group):
            raise RuntimeError(
                "a CUDA graph would replay one learning rate: to change it, pass "
                f"lr=torch.tensor(..., device='{parameter.device}')"
            )
        self._captured = True

    def _scaling(self) -> Tensor | None:
        """Under a GradScaler: what to add to the step count, and the factor on the gradients."""
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is None:
            return None
        taken = (found_inf == 0).float().reshape(())
        factor = taken if scale is None else torch.where(taken > 0, 1 / scale.reshape(()), 0)
        return torch.stack([taken, factor])

    def _full_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in range(2))
        if "control" not in state:
            # The learning rate, the step count and the factor on the gradient, on the parameter's
            # device. A state from torch.optim.Adam has a step count to resume from.
            state["control"] = parameter.new_zeros(3)
            state["control"][1].fill_(float(state.pop("step", 0)))
        return state

    def _update(self, parameter: Tensor, group: dict[str, Any], scaling: Tensor | None) -> None:
        state, rate = self._full_state(parameter), group["lr"]
        control = state["control"]
        control[0].fill_(rate.reshape(()) if isinstance(rate, Tensor) else rate)
        if scaling is None:
            control[1].add_(1)
            control[2].fill_(1)
        else:
            taken, factor = scaling.to(control.device)
            control[1].add_(taken)
            control[2].copy_(factor)
        arrays: list[Any] = [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
        skip_zeros = group.get("skip_zeros", self.defaults["skip_zeros"])
        settings = *group["betas"], group["eps"], skip_zeros
        ops.adam_step(*(array.view(-1) for array in arrays), None, control, *settings)
        torch.autograd.graph.increment_version(arrays)


def _is_capturing(parameter: Tensor) -> bool:
    return parameter.is_cuda and torch.cuda.is_current_stream_capturing()


def _refuse_unsupported(group: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if group.get(name):
            raise ValueError(f"FusedAdam has no {name}, but a group has {name}={group[name]}")
