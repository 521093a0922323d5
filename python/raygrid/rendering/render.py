"""Rendering any field through an occupancy grid, in bounded memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raygrid._core.checks import as_matrix
from raygrid.rendering.occupancy import OccupancyGrid
from raygrid.rendering.rays import broadcast_rays
from raygrid.rendering.samples import Samples
from raygrid.rendering.volume import composite

_MIN_SAMPLES_A_ROUND = 8


class RenderedRays(NamedTuple):
    """The result of `render_rays`, for rays `[..., 3]`.

    Attributes:
        values: `[..., C]`: each ray's weighted sum. Add `1 - opacity` times a background.
        opacity: `[...]`: each ray's sum of weights.
        depth: `[...]`: each ray's weighted sum of the midpoints' t. Divide by the opacity for a
            mean.
    """

    values: Tensor
    opacity: Tensor
    depth: Tensor


@torch.no_grad()
def render_rays(
    occupancy: OccupancyGrid,
    origins: Tensor,
    directions: Tensor,
    field: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    step: float | None = None,
    *,
    cone: float = 0.0,
    near: Tensor | float = 0.0,
    far: Tensor | float = math.inf,
    min_transmittance: float = 1e-4,
    chunk: int = 2**21,
) -> RenderedRays:
    """Renders a field for inference, in bounded memory and with early ray termination.

    The result is that of `occupancy.march` and `composite`, but it does not require grad.

    Args:
        occupancy: the grid to march through.
        origins: `[..., 3]`.
        directions: `[..., 3]`, which broadcast with `origins`. t is in units of their length.
        field: maps positions and directions, both `[N, 3]`, to densities `[N]` and values `[N, C]`.
            N may be 0, and the values may have any trailing shape.
        step: a step's length. By default, a quarter of the smallest cell's side.
        cone: 0 to 1. A step that starts at t is at least `t * cone` long.
        near: the least t: one number, or `[...]`.
        far: the greatest t: one number, or `[...]`.
        min_transmittance: a ray ends once its transmittance is below this.
        chunk: the most samples in one call of `field`.

    Returns:
        Each ray's values, opacity and depth.

    Examples:
        >>> grid = OccupancyGrid([-1, -1, -1, 1, 1, 1], resolution=4)
        >>> fog = lambda x, d: (torch.ones(len(x)), torch.ones(len(x), 3))
        >>> render_rays(grid, torch.tensor([0.0, 0, -3]), torch.tensor([0.0, 0, 1]), fog).opacity
        tensor(0.8647)
    """
    if chunk < 1:
        raise ValueError(f"chunk must be positive, not {chunk}")
    origins, directions = broadcast_rays(origins, directions)
    batch, device = origins.shape[:-1], origins.device
    origins, directions = as_matrix(origins), as_matrix(directions)
    nears, fars = (
        torch.as_tensor(t, dtype=torch.float32, device=device).expand(batch).flatten()
        for t in (near, far)
    )
    nears, transmittance = nears.clone(), torch.ones_like(nears)
    totals: list[Tensor] = []
    rays = torch.arange(len(origins), device=device)
    for alive in rays.split(max(chunk // _MIN_SAMPLES_A_ROUND, 1)):
        share = min(_MIN_SAMPLES_A_ROUND, chunk)
        while len(alive) > 0 or not totals:
            ray = origins[alive], directions[alive]
            samples = occupancy.march(
                *ray, step, cone=cone, near=nears[alive], far=fars[alive], max_samples=share
            )
            density, values = field(samples.positions(*ray), samples.per_sample(ray[1]))
            parts, remaining = _blend(
                samples, density, values, transmittance[alive], min_transmittance
            )
            totals = totals or [part.new_zeros(len(rays), *part.shape[1:]) for part in parts]
            for total, part in zip(totals, parts, strict=True):
                # A ray that was cut at 2^24 steps has no right value.
                cut = samples.dropped.view(-1, *[1] * (part.dim() - 1))
                total[alive] += part.masked_fill(cut, math.nan)
            transmittance[alive] = remaining
            going = (samples.offsets.diff() == share) & (remaining >= min_transmittance)
            alive, ends = alive[going], samples.t_end[samples.offsets[1:][going] - 1]
            # At a large t, adding a step may leave t unchanged, and the ray would never end.
            advanced = ends > nears[alive]
            nears[alive] = ends
            alive = alive[advanced]
            share = min(2 * share, chunk // max(len(alive), 1))
    return RenderedRays(*(total.view(batch + total.shape[1:]) for total in totals))


def _blend(
    samples: Samples, density: Tensor, values: Tensor, entering: Tensor, min_transmittance: float
) -> tuple[list[Tensor], Tensor]:
    """One round's share of each ray's values, opacity and depth, and the transmittance after it."""
    reaching = composite(samples, density).transmittance * entering[samples.ray_index]
    visible = torch.where(reaching < min_transmittance, 0, density.view_as(reaching))
    blended = composite(samples, visible, values)
    parts = [part * entering.view(-1, *[1] * (part.dim() - 1)) for part in blended[:3]]
    return parts, (entering * (1 - blended.opacity)).float()
