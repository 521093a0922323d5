"""Updating and culling an occupancy grid, Morton codes and bit packing."""

import torch
from torch import Tensor


def update_occupancy(
    density: Tensor, fresh: Tensor, threshold: float, decay: float
) -> tuple[Tensor, Tensor]:
    """The oracle of `OccupancyGrid.update`, which gives the cells' new densities and states.

    Args:
        density: the cells' densities so far; negative where culled.
        fresh: one new sample of each cell's density.
        threshold: the density that an occupied cell exceeds.
        decay: the factor on the old densities.
    """
    usable = density >= 0
    density = torch.where(usable, torch.maximum(fresh, decay * density), density)
    return density, density > min(threshold, 0.99 * float(density[usable].mean()))


def touches_frusta(corners: Tensor, frusta: Tensor) -> Tensor:
    """The oracle of `OccupancyGrid.cull_unseen`, which gives bool `[N]`.

    A cell touches a frustum unless one of its planes has all the cell's corners outside it.

    Args:
        corners: the cells' corners, `[N, 8, 3]`.
        frusta: `[F, 5, 4]`, each from `Camera.frustum`.
    """
    sides = torch.einsum("ncd,fpd->ncfp", corners, frusta[..., :3]) + frusta[..., 3]
    return (sides >= 0).any(1).all(2).any(1)


def morton_encode(coordinates: Tensor) -> Tensor:
    """The oracle of `raygrid.morton_encode`, which describes `coordinates`."""
    places = torch.arange(63, device=coordinates.device)
    return (((coordinates[..., places % 3] >> (places // 3)) & 1) << places).sum(-1)


def pack_bits(values: Tensor, threshold: float) -> Tensor:
    """The oracle of `raygrid.pack_bits`, which describes `values` and `threshold`."""
    bits = torch.nn.functional.pad(values.flatten() > threshold, (0, -values.numel() % 8))
    return (bits.view(-1, 8) * 2 ** torch.arange(8, device=values.device)).sum(1).byte()
