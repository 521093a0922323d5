"""The built-in loss terms of a training step, as src/field/losses.h has them.

The autograd engine runs these same lines, on the tuned operators.
"""

import math
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from raygrid._core.structs import Structs
from raygrid.reference import volume
from raygrid.reference.learning import photo_loss
from raygrid.rendering.samples import Samples
from raygrid.rendering.volume import Composited

if TYPE_CHECKING:
    from raygrid.nerf import FieldLayout, Settings


class StepRays(NamedTuple):
    """What a step knows of each ray's photo."""

    background: Tensor
    target: Tensor
    gain: Tensor
    """The exposure times the vignetting."""
    depth: Tensor
    """By the photo's depth map, or zero."""
    kept: Tensor


def step_rays(rays: Structs, gains: Tensor, kept: Tensor, like: Tensor) -> StepRays:
    """From a step's TrainingRays and the photos' gains, in the dtype of `like`."""
    names = "background", "target", "vignetting", "depth"
    background, target, vignetting, depth = (rays[name].to(like, copy=True) for name in names)
    gain = gains[rays["photo"].to(gains.device, torch.int64)] * vignetting[:, None]
    return StepRays(background, target, gain, depth, kept)


class StepLoss(NamedTuple):
    total: Tensor
    """The sum over the kept rays, to be differentiated."""
    reported: Tensor
    """The same without the clearing term."""
    blend: Composited
    pixels: Tensor
    """The rays' colours as their photos would show them, over their backgrounds."""
    error: Tensor


def is_clipped(target: Tensor) -> Tensor:
    """A channel that may have been clipped says only that the scene is at least that bright."""
    return target > 0.99


def step_loss(
    layout: "FieldLayout",
    settings: "Settings",
    step: Tensor,
    rays: StepRays,
    samples: Samples,
    values: tuple[Tensor, Tensor],
    operators: ModuleType = volume,
) -> StepLoss:
    """The loss of a step's rays, in scene space.

    Args:
        layout: the field's.
        settings: the terms' weights.
        step: the steps taken before this one.
        rays: [rays, ...].
        samples: the rays' visible samples.
        values: the samples' density and colour.
        operators: the module whose `composite` and `distortion_loss` are used.
    """
    density, colour = values
    distance = samples.t_middle / layout.space.camera_distance
    # Gradients are damped near the camera (Philip and Deschaintre, 2023).
    damping = (distance / max(settings.damping_distance, 1e-30)).clamp_max(1).square()
    colour = torch.lerp(colour.detach(), colour, damping[:, None])
    blend = operators.composite(samples, torch.lerp(density.detach(), density, damping), colour)
    clipped = is_clipped(rays.target)
    gain = torch.where(clipped, rays.gain.detach().clamp_min(1), rays.gain)
    pixels = blend.values * gain + (1 - blend.opacity[:, None]) * rays.background
    limited = torch.where(clipped & (pixels > 1), rays.target, pixels)

    photo = photo_loss(limited, rays.target, settings.huber_delta)
    risen = ((step + 1) / settings.distortion_steps).clamp_max(1)
    distortion = operators.distortion_loss(_in_steps(layout, samples), blend.weights)
    reported = (photo + settings.distortion_weight * risen * distortion).where(rays.kept, 0).sum()

    known, t = rays.depth[samples.ray_index], samples.t_middle
    error = 2 * (t - known) / (t + known).clamp_min(1e-30) / settings.depth_tolerance
    counts = (rays.depth > 0) & rays.kept
    reward = blend.weights * (1 + 3 * error.square()).rsqrt() * counts[samples.ray_index]
    reported = reported + settings.depth_weight * (counts.sum() - reward.sum())

    total = reported
    if layout.space.contracted and settings.clearing_steps > 0:
        left = (1 - step / settings.clearing_steps).clamp_min(0)
        nearness = (1 - distance).clamp_min(0).square() * rays.kept[samples.ray_index]
        clearing = nearness * (density * (samples.t_end - samples.t_start)).log1p()
        total = total + settings.clearing_weight * left * clearing.sum()
    return StepLoss(total, reported, blend, pixels, limited.detach() - rays.target)


def _in_steps(layout: "FieldLayout", samples: Samples) -> Samples:
    """Distortion is measured in steps, each counted as one of the base length."""
    length, t = layout.step, samples.t_start
    if layout.cone > 0:
        knee = length / layout.cone
        t = torch.where(t < knee, t, knee + length / math.log1p(layout.cone) * (t / knee).log())
    return replace(samples, t_start=t, t_end=t + length)
