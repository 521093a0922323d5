"""Encodings and activations without parameters."""

import torch
from torch import Tensor

from raygrid._core.checks import check_rows, working_dtype
from raygrid._core.row_map import row_map


def spherical_harmonics(directions: Tensor, degree: int) -> Tensor:
    """The first `degree` bands of real spherical harmonics: [..., 3] to [..., degree ** 2].

    `degree` is 1 to 8. Directions should be unit vectors; they are not normalised here.

    >>> spherical_harmonics(torch.tensor([0.0, 0.0, 1.0]), 2).abs()
    tensor([0.2821, 0.0000, 0.4886, 0.0000])
    """
    check_rows("directions", directions, 3)
    if not 1 <= degree <= 8:
        raise ValueError(f"degree must be 1 to 8, not {degree}")
    return row_map("spherical_harmonics", directions, degree * degree, degree)


def frequency_encode(x: Tensor, degree: int) -> Tensor:
    """x, then sin(2^k x) and cos(2^k x) for each k: [..., D] to [..., D * (1 + 2 * degree)].

    >>> frequency_encode(torch.zeros(2), 1)
    tensor([0., 0., 0., 0., 1., 1.])
    """
    check_rows("x", x)
    if not 0 <= degree <= 64:
        raise ValueError(f"degree must be 0 to 64, not {degree}")
    return row_map("frequency_encode", x, x.shape[-1] * (1 + 2 * degree), degree)


def truncated_exp(x: Tensor, limit: float = 15.0) -> Tensor:
    """exp(x) in float32 or better, with the gradient that it has at x clamped to +-`limit`."""
    if not 0 <= limit <= 80:
        raise ValueError(f"limit must be 0 to 80, not {limit}")
    largest = torch.finfo(working_dtype(x)).max
    x = x.to(working_dtype(x))
    # Zero, with a slope of one. Infinities get no gradient.
    nothing = (x - x.detach()).where(x.abs() <= largest, 0)
    bounded = (x.detach().clamp(-limit, limit) + nothing).exp()
    return x.detach().exp() + (bounded - bounded.detach())
