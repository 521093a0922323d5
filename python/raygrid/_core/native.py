"""Loads the compiled operators, and holds what their Python wrappers share."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _load() -> None:
    # An editable install keeps the library in another folder of the package's path.
    folders = sys.modules["raygrid"].__path__
    for folder in folders:
        library = Path(folder) / "libraygrid_torch.so"
        if library.exists():
            torch.ops.load_library(str(library))
            return
    raise ImportError(f"raygrid's compiled library is not in {folders[0]}: run `pip install .`")


_load()
ops: Any = torch.ops.raygrid
# Private to torch, and only a saving, so a later torch may lack it.
_below_autograd: Callable[[], AbstractContextManager[Any]] = getattr(
    torch._C, "_AutoDispatchBelowAutograd", nullcontext
)


def fake(name: str) -> Callable[[Callable[..., Any]], None]:
    """Registers the function that gives an operator's shapes while it is traced."""

    def register(function: Callable[..., Any]) -> None:
        torch.library.register_fake(f"raygrid::{name}", function)

    return register


def skip_autograd() -> AbstractContextManager[Any]:
    """Bypasses an operator's Python autograd wrapper while no gradients are recorded. The wrapper
    costs as much as the call."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return nullcontext()
    return _below_autograd()


def refuse_derivative(what: str) -> NoReturn:
    raise RuntimeError(f"raygrid does not compute {what}")


def wants_gradient(*values: object) -> bool:
    """Whether autograd is recording, and any of these is a tensor that requires a gradient."""
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor, what: str) -> Tensor:
        ctx.what = what
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> None:
        refuse_derivative(ctx.what)


def refusing_backward(result: Tensor, what: str) -> Tensor:
    """A copy of `result` whose backward pass raises. A detached result would add nothing to the
    gradient of a loss with other terms, and nobody would be told."""
    anchor = torch.zeros((), device=result.device, requires_grad=True)
    tied: Tensor = _Refusal.apply(result, anchor, what)
    return tied


def has_tangent(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def refuse_forward_mode(*tensors: Tensor | None) -> None:
    """Otherwise torch would silently give a custom operator's result a tangent of zero."""
    if has_tangent(*tensors):
        refuse_derivative("forward-mode derivatives")
