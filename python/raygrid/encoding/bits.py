"""Bit packing, and Z-order codes (Morton, "A Computer Oriented Geodetic Data Base and a New
Technique in File Sequencing", 1966)."""

import torch
from torch import Tensor

from raygrid._core.checks import as_matrix, working_dtype
from raygrid._core.native import fake, ops


@fake("morton_encode")
def _(coordinates: Tensor) -> Tensor:
    return coordinates.new_empty(coordinates.shape[0])


@fake("morton_decode")
def _(codes: Tensor) -> Tensor:
    return codes.new_empty(codes.shape[0], 3)


@fake("pack_bits")
def _(values: Tensor, threshold: float) -> Tensor:
    return values.new_empty((values.shape[0] + 7) // 8, dtype=torch.uint8)


def _as_int64(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        raise ValueError(f"{name} must have an integer dtype, not {tensor.dtype}")
    return tensor.long()


def _refuse_negative(result: Tensor, message: str) -> None:
    # On CUDA, looking would wait for the stream.
    if result.is_cpu and not torch.compiler.is_compiling() and bool((result < 0).any()):
        raise ValueError(message)


def morton_encode(coordinates: Tensor) -> Tensor:
    """Interleaves the bits of three coordinates, with x in the lowest bit.

    Args:
        coordinates: integers `[..., 3]` in [0, 2^21). One that is out of range raises on the CPU,
            and gives the code -1 on CUDA or when compiled.

    Returns:
        int64 codes `[...]`.

    Examples:
        >>> morton_encode(torch.tensor([1, 2, 0]))
        tensor(17)
    """
    if coordinates.shape[-1:] != (3,):
        raise ValueError(f"coordinates must have shape [..., 3], not {list(coordinates.shape)}")
    codes: Tensor = ops.morton_encode(as_matrix(_as_int64("coordinates", coordinates)))
    _refuse_negative(codes, "coordinates must be at least 0 and below 2^21")
    return codes.view(coordinates.shape[:-1])


def morton_decode(codes: Tensor) -> Tensor:
    """The inverse of `morton_encode`.

    Args:
        codes: integers `[...]`. A negative one raises on the CPU, and gives coordinates of -1 on
            CUDA or when compiled.

    Returns:
        int64 coordinates `[..., 3]`.

    Examples:
        >>> morton_decode(torch.tensor(17))
        tensor([1, 2, 0])
    """
    coordinates: Tensor = ops.morton_decode(_as_int64("codes", codes).flatten())
    _refuse_negative(coordinates, "codes must not be negative")
    return coordinates.view(*codes.shape, 3)


def pack_bits(values: Tensor, threshold: float = 0.0) -> Tensor:
    """Packs `values.flatten() > threshold` into bytes, low bit first.

    Args:
        values: a tensor of any shape, with N elements.
        threshold: the number that a value must exceed for its bit to be set.

    Returns:
        uint8 `[ceil(N / 8)]`.

    Examples:
        >>> pack_bits(torch.tensor([1.0, 0.0, 2.0]))
        tensor([5], dtype=torch.uint8)
    """
    flat = values.detach().flatten().to(working_dtype(values))
    bits: Tensor = ops.pack_bits(flat, float(threshold))
    return bits
