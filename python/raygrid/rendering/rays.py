"""Rays against boxes and spheres, and the scene contraction of Mip-NeRF 360 (Barron et al.,
"Mip-NeRF 360: Unbounded Anti-Aliased Neural Radiance Fields", 2022), here in the maximum norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raygrid._core.checks import broadcast_batches, check_rows, working_dtype
from raygrid._core.row_map import row_map


def broadcast_rays(origins: Tensor, directions: Tensor, **others: Tensor) -> list[Tensor]:
    check_rows("origins", origins, 3)
    check_rows("directions", directions, 3)
    return broadcast_batches(origins=origins, directions=directions, **others)


def intersect_box(
    origins: Tensor,
    directions: Tensor,
    aabb: Tensor | Sequence[float],
    near: float = 0.0,
    miss: float = float("inf"),
) -> tuple[Tensor, Tensor]:
    """Finds where rays enter and leave an axis-aligned box.

    Args:
        origins: `[..., 3]`.
        directions: `[..., 3]`, which broadcast with `origins`. t is in units of their length.
        aabb: `[..., 6]`: the low corner, then the high one.
        near: the least t of an entry.
        miss: both results of a ray that misses, points away, has no direction or is not finite.

    Returns:
        The t of entry and of exit, each `[...]`.

    Examples:
        >>> origin, direction = torch.tensor([0.0, 0, -3]), torch.tensor([0.0, 0, 1])
        >>> intersect_box(origin, direction, [-1, -1, -1, 1, 1, 1])
        (tensor(2.), tensor(4.))
    """
    check_rows("origins", origins, 3)
    box = (
        aabb if isinstance(aabb, Tensor) else origins.new_tensor(aabb, dtype=working_dtype(origins))
    )
    check_rows("aabb", box, 6)
    rows = torch.cat(broadcast_rays(origins, directions, aabb=box), -1)
    span = row_map("intersect_box", rows, 2, near, miss)
    return span[..., 0], span[..., 1]


def sphere_coordinates(origins: Tensor, directions: Tensor, radius: float) -> Tensor:
    """Finds where rays leave a sphere about the origin, to look up a background.

    A ray that misses takes its closest point.

    Args:
        origins: `[..., 3]`.
        directions: `[..., 3]`, which broadcast with `origins`. t is in units of their length.
        radius: the sphere's radius.

    Returns:
        `[..., 2]`. They are the angle from +y and atan2(z, x), each scaled to [-1, 1].

    Examples:
        >>> sphere_coordinates(torch.zeros(3), torch.tensor([0.0, 1, 1]), 2.0)
        tensor([-0.5000,  0.5000])
    """
    rows = torch.cat(broadcast_rays(origins, directions), -1)
    return row_map("sphere_coordinates", rows, 2, radius)


def contract(points: Tensor) -> Tensor:
    """Keeps the cube [-1, 1]^3 as it is, and maps the rest of space into [-2, 2]^3.

    Args:
        points: `[..., 3]`.

    Returns:
        The contracted points, `[..., 3]`.

    Examples:
        >>> contract(torch.tensor([4.0, 2.0, 0.0]))
        tensor([1.7500, 0.8750, 0.0000])
    """
    check_rows("points", points, 3)
    return row_map("contract", points, 3)
