"""Compositing (Mildenhall et al., "NeRF: Representing Scenes as Neural Radiance Fields for View
Synthesis", 2020) and the distortion loss (Barron et al., "Mip-NeRF 360: Unbounded Anti-Aliased
Neural Radiance Fields", 2022), on rays padded to one length."""

import torch
from torch import Tensor

from raygrid.rendering.samples import Samples
from raygrid.rendering.volume import Composited


class _Padding:
    def __init__(self, samples: Samples) -> None:
        counts = samples.offsets.diff()
        self.rays = samples.ray_index
        self.places = torch.arange(len(samples), device=counts.device) - samples.offsets[self.rays]
        self.shape = len(counts), int(counts.max()) if len(counts) else 0

    def pad(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(*self.shape, *packed.shape[1:])
        return zeros.index_put((self.rays, self.places), packed)

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self.rays, self.places]


def composite(
    samples: Samples, density: Tensor, values: Tensor, min_transmittance: float = 0.0
) -> Composited:
    """The oracle of `raygrid.composite`, which describes `samples`, `density`, `values` and
    `min_transmittance`.

    The values must be `[samples, C]`, and the samples must have no spare slots.
    """
    padding = _Padding(samples)
    optical_depth = padding.pad(density * (samples.t_end - samples.t_start))
    in_front = torch.nn.functional.pad(optical_depth, (1, 0)).cumsum(1)[:, :-1]
    transmittance = torch.exp(-in_front)
    transmittance = transmittance * (transmittance >= min_transmittance)
    weights = transmittance * -torch.expm1(-optical_depth)
    return Composited(
        (weights[..., None] * padding.pad(values)).sum(1),
        weights.sum(1),
        (weights * padding.pad(samples.t_middle)).sum(1),
        padding.pack(weights),
        padding.pack(transmittance),
    )


def distortion_loss(samples: Samples, weights: Tensor) -> Tensor:
    """The oracle of `raygrid.distortion_loss`, which describes `samples` and `weights`."""
    padding = _Padding(samples)
    w, t = padding.pad(weights), padding.pad(samples.t_middle)
    pairs = (w[:, :, None] * w[:, None] * (t[:, :, None] - t[:, None]).abs()).sum((1, 2))
    return pairs + (w.square() * padding.pad(samples.t_end - samples.t_start)).sum(1) / 3
