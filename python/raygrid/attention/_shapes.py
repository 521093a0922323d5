"""Checks of tensors against patterns such as "B N H D"."""

import torch
from torch import Tensor

from raygrid._core.checks import check_same_device


def match_shapes(**arguments: tuple[Tensor, str]) -> dict[str, int]:
    """Requires one device, and one size for each letter. Gives those sizes."""
    sizes: dict[str, int] = {}
    owners: dict[str, str] = {}
    for name, (tensor, pattern) in arguments.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        letters = pattern.split()
        if tensor.dim() != len(letters):
            raise ValueError(
                f"{name} must have shape [{', '.join(letters)}], not {list(tensor.shape)}"
            )
        for letter, size in zip(letters, tensor.shape, strict=True):
            if letter not in sizes:
                sizes[letter], owners[letter] = size, name
            elif sizes[letter] != size:
                raise ValueError(
                    f"{name} must have shape [{', '.join(letters)}] with {letter} = "
                    f"{sizes[letter]}, as in {owners[letter]}, not {list(tensor.shape)}"
                )
    check_same_device(**{name: tensor for name, (tensor, _) in arguments.items()})
    return sizes


def common_float(**tensors: Tensor) -> torch.dtype:
    dtype = next(iter(tensors.values())).dtype
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
        dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def check_integers(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must have dtype torch.int32 or torch.int64, not {tensor.dtype}")
