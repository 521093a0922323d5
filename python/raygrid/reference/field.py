"""The radiance field, its training loss and its renderer."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from raygrid.reference.encoding import grid_encode, spherical_harmonics
from raygrid.reference.learning import mlp, photo_loss
from raygrid.reference.rays import camera_rays, contract, march
from raygrid.reference.volume import composite, distortion_loss
from raygrid.rendering.camera import Camera
from raygrid.rendering.occupancy import OccupancyGrid
from raygrid.rendering.samples import Samples

if TYPE_CHECKING:
    from raygrid.nerf import RadianceField, Settings


def field_values(
    field: "RadianceField", parameters: Tensor, points: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Density [N] and colour [N, 3] in scene space, for `parameters` in place of the field's."""
    weights, table = field.shape.split(parameters)
    layers = [(weight, None) for weight in weights]
    unit = contract(points) / (4 if field.space.levels > 1 else 2) + 0.5
    latent = mlp(layers[:2], grid_encode(field.shape.grid, table, unit.clamp(0, 1)))
    seen = torch.cat([latent, spherical_harmonics(directions, 4)], -1)
    # The clamp bounds the value, and lets the gradient through.
    raw = latent[:, 0] + (latent[:, 0].clamp(-20, 15) - latent[:, 0]).detach()
    density = raw.exp() / points.abs().amax(-1).clamp_min(1)
    return density, mlp(layers[2:], seen, output_activation="sigmoid")


def _march(
    field: "RadianceField",
    origins: Tensor,
    directions: Tensor,
    jitter: Tensor | float,
    far: Tensor | float = math.inf,
) -> tuple[Samples, Tensor, Tensor]:
    """The samples, their positions and their directions."""
    space, shape = field.space, field.shape
    grid = OccupancyGrid(space.aabb, shape.occupancy_resolution, space.levels)
    grid.bricks = field.bricks.to(origins.device)
    stepping = shape.step, shape.cone, shape.near, far, jitter
    samples = march(grid.occupied, space.aabb, origins, directions, *stepping)
    return samples, samples.positions(origins, directions), samples.per_sample(directions)


def field_loss(
    field: "RadianceField",
    parameters: Tensor,
    rays: Tensor,
    settings: "Settings",
    gains: Tensor | None = None,
    step: int | None = None,
) -> Tensor:
    """The mean loss over those rows of `Trainer.rays` that were kept, once the distortion
    loss has its full weight.

    Args:
        gains: [photos, 3]: the photos' exposures.
        step: the steps taken before this one. With it, the gradient includes the clearing term's.
    """
    rays = rays[rays[:, 13] == 1].to(parameters)
    origins, directions, backgrounds, targets = rays[:, :12].split(3, 1)
    samples, *where = _march(field, origins, directions, rays[:, 12])
    with torch.no_grad():  # Hidden samples count for nothing, and most are hidden.
        blend = composite(samples, *field_values(field, parameters, *where))
    lit = blend.transmittance >= settings.min_transmittance
    samples, where = samples.select(lit), [part[lit] for part in where]
    density, colour = field_values(field, parameters, *where)
    reach = settings.damping_distance * field.space.camera_distance
    damping = (samples.t_middle / reach).clamp_max(1).square()
    clearing = 0 if step is None else _clearing(field, settings, step, samples, density)
    density = torch.lerp(density.detach(), density, damping)
    colour = torch.lerp(colour.detach(), colour, damping[:, None])
    blend = composite(samples, density, colour)
    clipped = targets > 0.99
    gain = torch.ones_like(targets) if gains is None else gains[rays[:, 14].long()]
    gain = torch.where(clipped, gain.detach().clamp_min(1), gain)
    pixels = blend.values * gain + (1 - blend.opacity[:, None]) * backgrounds
    pixels = torch.where(clipped & (pixels > 1), targets, pixels)

    # Distortion is measured in steps, each counted as one of the base length.
    length, cone, t = field.shape.step, field.shape.cone, samples.t_start
    if cone > 0:
        knee = length / cone
        t = torch.where(t < knee, t, knee + length * (t / knee).log() / math.log1p(cone))
    distortion = distortion_loss(replace(samples, t_start=t, t_end=t + length), blend.weights)
    losses = photo_loss(pixels, targets, settings.huber_delta)
    return (losses + settings.distortion_weight * distortion).mean() + clearing / len(rays)


def _clearing(
    field: "RadianceField", settings: "Settings", step: int, samples: Samples, density: Tensor
) -> Tensor | float:
    """Zero, with the gradient of the clearing term."""
    if field.space.levels == 1 or step >= settings.clearing_steps:
        return 0.0
    nearness = (1 - samples.t_middle / field.space.camera_distance).clamp_min(0)
    cost = (nearness.square() * (density * (samples.t_end - samples.t_start)).log1p()).sum()
    return settings.clearing_weight * (1 - step / settings.clearing_steps) * (cost - cost.detach())


def render_field(
    field: "RadianceField", parameters: Tensor, camera: Camera, far: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Colour on black, opacity and depth, with no ray stopped early."""
    lens = parameters.new_tensor(camera.lens())
    pose = field.space.to_scene(camera).camera_to_world.to(parameters)
    rows, columns = (torch.arange(n).to(parameters) + 0.5 for n in (camera.height, camera.width))
    pixels = torch.cartesian_prod(rows, columns).flip(1)
    rays = camera_rays(pose, lens[:4], pixels, lens[4:], camera.fisheye)
    ends = math.inf if far is None else far.flatten().to(parameters) / field.space.scale
    samples, *where = _march(field, *rays, 0.0, ends)
    blend = composite(samples, *field_values(field, parameters, *where))
    size = camera.height, camera.width
    depth = blend.depth * field.space.scale
    return blend.values.view(*size, 3), blend.opacity.view(size), depth.view(size)
