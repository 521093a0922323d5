"""Rendering any field through an occupancy grid, in bounded memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raygrid._core.checks import as_matrix
from raygrid.rendering.occupancy import OccupancyGrid
from raygrid.rendering.rays import broadcast_rays
from raygrid.rendering.volume import composite

_MIN_SAMPLES_A_ROUND = 8


class RenderedRays(NamedTuple):
    """As in `Composited`."""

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
    """What `composite` gives for `occupancy.march`, without gradients and without evaluating the
    samples behind an opaque surface.

    `field(positions, directions)` takes two tensors [N, 3], with N at most `chunk`, and returns
    the density [N] and values [N, ...].
    """
    if chunk < 1:
        raise ValueError(f"chunk must be positive, not {chunk}")
    origins, directions = broadcast_rays(origins, directions)
    batch, device = origins.shape[:-1], origins.device
    origins, directions = as_matrix(origins), as_matrix(directions)
    nears, fars = (
        torch.as_tensor(t, dtype=torch.float32, device=device).expand(batch).flatten().clone()
        for t in (near, far)
    )
    light = torch.ones_like(nears)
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
            entering = light[alive]
            reaching = composite(samples, density).transmittance * entering[samples.ray_index]
            visible = torch.where(reaching < min_transmittance, 0, density.view_as(reaching))
            parts = composite(samples, visible, values)[:3]
            totals = totals or [part.new_zeros(len(rays), *part.shape[1:]) for part in parts]
            for total, part in zip(totals, parts, strict=True):
                total[alive] += part * entering.view(-1, *[1] * (part.dim() - 1))
            light[alive] = remaining = (entering * (1 - parts[1])).float()
            going = (samples.offsets.diff() == share) & (remaining >= min_transmittance)
            alive, ends = alive[going], samples.t_end[samples.offsets[1:][going] - 1]
            # Far enough out, a step is lost in t's rounding, and the ray would never end.
            advanced = ends > nears[alive]
            nears[alive] = ends
            alive = alive[advanced]
            share = min(2 * share, chunk // max(len(alive), 1))
    return RenderedRays(*(total.view(batch + total.shape[1:]) for total in totals))
