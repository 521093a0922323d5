"""Adam for parameters of which each batch touches a part."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from raygrid._core.native import fake, ops


@fake("adam_step")
def _(*arguments: Any) -> None:
    return None


class FusedAdam(torch.optim.Optimizer):
    """Adam that updates a float32 parameter and zeroes its gradient in one pass.

    With `skip_zeros`, an element whose gradient is exactly zero keeps its value and its moments,
    which suits hash tables. Without it, the result is `torch.optim.Adam`'s.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-15,
        skip_zeros: bool = True,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError("lr and eps must not be negative, and betas must be in [0, 1)")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "skip_zeros": skip_zeros})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (parameter.is_contiguous() and gradient.is_contiguous()):
            raise ValueError("FusedAdam needs contiguous parameters and gradients")
        state = self.state[parameter]
        if not state:
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in range(2))
        if "control" not in state:
            # The learning rate, the step and the gradient's scale, on the parameter's device.
            # torch.optim.Adam's state has a step to go on from.
            state["control"] = parameter.new_tensor([0, float(state.pop("step", 0)), 1])
        control = state["control"]
        control[0].fill_(group["lr"])
        control[1].add_(1)
        arrays = [parameter, gradient, state["exp_avg"], state["exp_avg_sq"]]
        settings = (
            *group["betas"],
            group["eps"],
            group.get("skip_zeros", self.defaults["skip_zeros"]),
        )
        ops.adam_step(*(array.view(-1) for array in arrays), None, control, *settings)
        torch.autograd.graph.increment_version(arrays)
