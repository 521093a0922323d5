"""A small ray-traced capture, so that there is something to train on without a download."""

import colorsys
import json
import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from raygrid.nerf.cameras.views import look_at
from raygrid.nerf.runtime.outputs import claim_file, claim_files
from raygrid.nerf.runtime.pictures import encode_png
from raygrid.rendering.camera import Camera

_FIELD_OF_VIEW = 0.68
_TABLE_RADIUS = 1.15
_SUN = normalize(torch.tensor([0.5, -0.4, 0.8]), dim=0)


def _balls() -> tuple[Tensor, Tensor, Tensor]:
    """Centres, radii and colours: a large ball in a spiral of smaller ones."""
    centres, radii, colours = [[0.0, 0.0, 0.42]], [0.42], [(0.95, 0.92, 0.85)]
    for index in range(8):
        angle, radius = 0.75 * index, 0.23 - 0.018 * index
        centres.append([0.8 * math.cos(angle), 0.8 * math.sin(angle), radius])
        radii.append(radius)
        colours.append(colorsys.hsv_to_rgb(index / 8, 0.8, 0.95))
    return torch.tensor(centres), torch.tensor(radii), torch.tensor(colours)


def _hit_balls(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    centres, radii, _ = _balls()
    along = directions @ centres.T - (origins * directions).sum(-1, keepdim=True)
    away = (
        origins.square().sum(-1, keepdim=True) - 2 * origins @ centres.T + centres.square().sum(1)
    )
    t = along - (along.square() - away + radii.square()).sqrt()
    nearest = torch.where(t > 1e-3, t, math.inf).min(-1)
    return nearest.values, nearest.indices


def trace(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Colours [N, 3] and distances [N] of rays [N, 3]. A miss is black and infinitely far."""
    centres, radii, colours = _balls()
    t_ball, ball = _hit_balls(origins, directions)
    t_table = -origins[:, 2] / directions[:, 2]
    on_table = (origins + t_table[:, None] * directions).norm(dim=1) < _TABLE_RADIUS
    t = torch.minimum(t_ball, torch.where(on_table & (t_table > 0), t_table, math.inf))
    hit = t.isfinite()
    ball, directions, is_ball = ball[hit], directions[hit], (t == t_ball)[hit, None]
    points = origins[hit] + t[hit, None] * directions
    normals = (points - centres[ball]) / radii[ball, None]
    stripes = (ball == 0) & (torch.sin(8 * normals[:, 2] + 4 * normals[:, 0]) > 0.3)
    paint = torch.where(stripes[:, None], torch.tensor([0.85, 0.25, 0.15]), colours[ball])
    dark = ((points[:, :2] * 4).floor().sum(1, keepdim=True) % 2).bool()
    paint = torch.where(is_ball, paint, torch.where(dark, torch.tensor([0.25, 0.35, 0.5]), 0.9))
    normals = torch.where(is_ball, normals, torch.tensor([0.0, 0.0, 1.0]))
    sunlit = _hit_balls(points + 1e-3 * normals, _SUN.expand_as(points))[0].isinf()
    diffuse = (normals @ _SUN).clamp_min(0) * sunlit
    gloss = (normals * normalize(_SUN - directions, dim=1)).sum(1).clamp_min(0) ** 30 * sunlit
    shaded = paint * (0.4 + 0.6 * diffuse[:, None]) + 0.4 * gloss[:, None] * is_ball
    result = torch.zeros_like(origins)
    result[hit] = shaded.clamp(0, 1)
    return result, t


def _photograph(camera: Camera) -> Image.Image:
    fine = camera.resized(2 * camera.width, 2 * camera.height)
    colours, t = trace(*(part.reshape(-1, 3) for part in fine.rays()))
    premultiplied = torch.cat([colours, t.isfinite()[:, None]], 1).T
    pixels = avg_pool2d(premultiplied.reshape(4, fine.height, fine.width), 2).permute(1, 2, 0)
    straight = torch.cat([pixels[..., :3] / pixels[..., 3:].clamp_min(1e-6), pixels[..., 3:]], -1)
    return Image.fromarray((straight * 255).round().byte().numpy())


def make_demo_capture(
    folder: str | Path, views: int = 40, size: int = 192, *, overwrite: bool = False
) -> Path:
    """Writes photos with alpha and a transforms.json, and returns the folder.

    Args:
        folder: where to write them.
        views: the number of photos.
        size: their width and height.
        overwrite: replaces a capture that is there.
    """
    folder, frames = Path(folder), []
    with (
        claim_file(folder / "transforms.json", overwrite) as poses,
        claim_files(folder / "images", r"[0-9]{3,}\.png", overwrite) as photos,
    ):
        photos.require_room(views * size**2)
        for index in range(views):
            camera, name = _camera(index, size), f"{index:03d}.png"
            photos.write(name, encode_png(_photograph(camera)))
            pose = camera.camera_to_world.tolist()
            frames.append({"file_path": f"images/{name}", "transform_matrix": pose})
        description = {"camera_angle_x": _FIELD_OF_VIEW, "frames": frames}
        poses.write("transforms.json", json.dumps(description, indent=1).encode())
    return folder


def _camera(index: int, size: int) -> Camera:
    focal_length = size / 2 / math.tan(_FIELD_OF_VIEW / 2)
    target, up = torch.tensor([[0, 0, 0.15], [0, 0, 1]], dtype=torch.float64)
    around = index * math.pi * (3 - math.sqrt(5))
    rise = 0.2 + 0.95 * ((0.2 + index * math.sqrt(2)) % 1)
    level = math.cos(rise)
    away = up.new_tensor([level * math.cos(around), level * math.sin(around), math.sin(rise)])
    pose = look_at(target + 3.6 * away, target, up)
    return Camera(pose, size, size, focal_length, focal_length, size / 2, size / 2)
