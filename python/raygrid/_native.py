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
    """While no gradients are recorded, saves an operator's detour through its Python wrapper for
    autograd, which costs as much as the call."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return nullcontext()
    return _below_autograd()


def refuse_derivative(what: str) -> NoReturn:
    raise RuntimeError(f"raygrid does not compute {what}")


def has_tangent(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def refuse_forward_mode(*tensors: Tensor | None) -> None:
    """torch would give a custom operator's result a tangent of zero, without a word."""
    if has_tangent(*tensors):
        refuse_derivative("forward-mode derivatives")


def check_rows(name: str, tensor: Tensor, width: int | None = None) -> None:
    """Requires a floating-point tensor of shape [..., width]."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not tensor.is_floating_point():
        raise ValueError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
    if tensor.dim() == 0 or width not in (None, tensor.shape[-1]):
        raise ValueError(f"{name} must have shape [..., {width or '*'}], not {list(tensor.shape)}")


def check_same_device(**tensors: Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{first_name} is on {first.device} but {name} is on {tensor.device}")


def broadcast_batches(**tensors: Tensor) -> list[Tensor]:
    """Expands all but the last dimension of each tensor to one shape."""
    check_same_device(**tensors)
    try:
        batch = torch.broadcast_tensors(*(t[..., :1] for t in tensors.values()))[0].shape[:-1]
    except RuntimeError:
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in tensors.items())
        raise ValueError(f"the leading dimensions do not broadcast: {shapes}") from None
    return [t.expand(*batch, t.shape[-1]) for t in tensors.values()]


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype that arithmetic on these runs in."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would turn this into, if anything."""
    kind = tensor.device.type
    if kind not in ("cpu", "cuda") or tensor.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
