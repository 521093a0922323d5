"""Fields whose right renders are known, and that need no training."""

import math
from pathlib import Path

import torch

from raygrid import Camera, OccupancyGrid, nerf
from raygrid.nerf.cameras.views import look_at
from raygrid.nerf.model.config import plan_levels
from raygrid.nerf.model.space import SceneSpace
from raygrid.nerf.runs.checkpoint import FILE_NAME, Checkpoint, RunRecord, save_checkpoint
from raygrid.nerf.training.schedule import Budget

TRAINED = Path(__file__).parents[1] / "data/version_1_bounded.safetensors"
"""A rough field of the demo's scene."""
CENTRE, SCALE, RADIUS = (528980.85, 183526.1, 40.0), 2.0, 1.2
"""The ball lies in map coordinates, where float32 has steps of 6 cm."""
COLOUR = (0.8, 0.5, 0.1)


def point(*offset):
    return torch.tensor(CENTRE, dtype=torch.float64) + torch.tensor(offset, dtype=torch.float64)


def camera_at(*offset, size=48):
    pose = look_at(point(*offset), point(0, 0, 0), torch.tensor([0.0, 0, 1], dtype=torch.float64))
    return Camera(pose, size, size, 1.4 * size, 1.4 * size, size / 2, size / 2)


def cameras_all_around(count=24):
    heights = [(2 * index + 1) / count - 1 for index in range(count)]
    turns = [(math.sqrt(1 - z * z), 2.4 * index, z) for index, z in enumerate(heights)]
    return [camera_at(6 * r * math.cos(a), 6 * r * math.sin(a), 6 * z) for r, a, z in turns]


def uniform_field(is_filled, density=1e4, device="cpu", levels=1):
    """`COLOUR` and `density` a unit of the world, in the cells whose offsets from `CENTRE` pass."""
    space = SceneSpace(CENTRE, SCALE, (1.0, 1.0, 1.0), levels, 3.0)
    config = nerf.FieldConfig()
    layout = nerf.FieldLayout(
        config, space, plan_levels(config.levels, 2, 3, 6), 64, 1 / 128, 0, 0.1
    )
    field = nerf.RadianceField(layout)
    networks = field.density_network, field.colour_network
    first, second, third, fourth, last = (
        w.detach().zero_() for n in networks for w, _ in n.layers()
    )
    field.grid.table.data[:] = first[0, 0] = second[1, 0] = third[0, 1] = fourth[0, 0] = 1
    second[0, 0], last[:, 0] = math.log(density * SCALE), torch.tensor(COLOUR).logit()
    grid = OccupancyGrid(space.aabb, 64, levels)
    offsets = SCALE * grid.cell_positions(torch.arange(levels * 64**3))
    grid.occupied = is_filled(offsets).view(levels, 64, 64, 64)
    field.occupancy.copy_(grid.bricks)
    return field.to(device)


def in_ball(offsets):
    return offsets.norm(dim=1) < RADIUS


def save_run(folder, field, cameras):
    record = RunRecord(Path("/photos"), 1, 8, nerf.Settings(), Budget(None, 1), 1, 1.0, "cpu")
    save_checkpoint(folder / FILE_NAME, Checkpoint(field, cameras, cameras[:2], record, {}))
    return folder
