"""A ray-traced room whose depth is known, and four ways of photographing it from inside."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from raygrid import Scene
from raygrid.nerf.cameras.views import look_at
from raygrid.rendering.camera import Camera

_LAMP = (0.4, -0.3, 2.4)
_QUADS = (0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)
_BARE, _PATTERNED = 0.04, 0.5


def _boxes(random: torch.Generator) -> Tensor:
    """[N, 7]: two corners in metres, and the paint's contrast. The first is the room."""
    boxes = [
        (-3, -2.25, -0.01, 3, 2.25, 2.7, _BARE),
        (-3, -2.25, -0.01, 3, 2.25, 0, 0.2),
        (-1.1, -0.9, 0, 1.1, 0.9, 0.01, _PATTERNED),
        (-0.6, -0.4, 0.7, 0.6, 0.4, 0.74, 0.2),
        (-1.2, 1.6, 0, 1.0, 2.25, 0.45, 0.15),
        (-1.2, 2.05, 0.45, 1.0, 2.25, 0.9, 0.15),
        (-3, -2.25, 0, -2.5, -0.8, 2.0, 0.1),
        (-0.8, 2.22, 1.3, 0.5, 2.25, 2.1, _PATTERNED),
        (-3, 0.2, 1.1, -2.97, 1.4, 1.9, _PATTERNED),
        (0.9, -2.25, 0, 1.8, -2.2, 2.05, 0.1),
        (-1.5, -2.25, 1.2, -0.4, -2.22, 1.9, _PATTERNED),
    ]
    for x in (-0.55, 0.5):
        boxes += [(x, y, 0, x + 0.05, y + 0.05, 0.7, 0.1) for y in (-0.35, 0.3)]
    for x, y, side, height in torch.rand(6, 4, generator=random).tolist():
        low = 0.9 * x - 0.55, 0.55 * y - 0.35
        high = (at + 0.04 + 0.12 * side for at in low)
        boxes.append((*low, 0.74, *high, 0.78 + 0.3 * height, _PATTERNED))
    for z in (0.5, 1.0, 1.5):
        boxes.append((2.7, -1, z - 0.03, 3, 1, z, 0.1))
        for book, height in enumerate(torch.rand(16, generator=random).tolist()):
            y = 0.12 * book - 0.95
            boxes.append((2.78, y, z, 3, y + 0.08, z + 0.15 + 0.2 * height, 0.3))
    return torch.tensor(boxes)


class Room:
    def __init__(self, device: torch.device) -> None:
        random = torch.Generator().manual_seed(0)
        boxes = _boxes(random)
        bits = torch.cartesian_prod(*[torch.tensor([False, True])] * 3)
        corners = torch.where(bits, boxes[:, None, 3:6], boxes[:, None, :3])
        faces = torch.tensor(_QUADS)[:, [0, 1, 2, 0, 2, 3]].view(-1, 3)
        faces = faces + 8 * torch.arange(len(boxes))[:, None, None]
        self._scene = Scene(corners.view(-1, 3).to(device), faces.view(-1, 3).to(device))
        colours = 0.2 + 0.6 * torch.rand(len(boxes), 3, generator=random)
        colours[0] = torch.tensor([0.85, 0.82, 0.76])
        self._colours, self._contrasts = colours.to(device), boxes[:, 6:].to(device)
        noise = torch.randn(1, 4, 48, 48, 48, generator=random)
        self._noise = (noise[:, :1] + 0.4 * noise[:, 1:]).to(device)

    def look(self, camera: Camera) -> tuple[Tensor, Tensor]:
        """Colour [height, width, 3] and distance [height, width]."""
        origins, directions = (part.reshape(-1, 3).to(self._noise) for part in camera.rays())
        hits = self._scene.intersect(origins, directions)
        points, box = hits.position, hits.face // 12
        normals = hits.normal * -(hits.normal * directions).sum(1, keepdim=True).sign()
        to_lamp = points.new_tensor(_LAMP) - points
        lit = self._scene.intersect(points + 1e-3 * normals, to_lamp, t_max=1.0).face[:, None] < 0
        to_lamp = normalize(to_lamp, dim=1)
        diffuse = (normals * to_lamp).sum(1, keepdim=True).clamp_min(0)
        gloss = (normals * normalize(to_lamp - directions, dim=1)).sum(1, keepdim=True) ** 40
        pattern = sum(self._sample_noise(points * scale) for scale in (0.1, 0.37, 1.3, 3.1))
        paint = self._colours[box] * (1 + 0.5 * self._contrasts[box] * pattern)
        colour = paint * (0.5 + 0.45 * diffuse * lit) + 0.12 * gloss * lit
        size = camera.height, camera.width
        return colour.view(*size, 3), hits.t.view(size)

    def _sample_noise(self, points: Tensor) -> Tensor:
        grid = points.view(1, 1, 1, -1, 3)
        values = grid_sample(self._noise, grid, padding_mode="reflection", align_corners=False)
        return values.view(3, -1).T


Stance = tuple[tuple[float, float, float], float, float]
"""Where the camera is, its heading, and its tilt."""


def _around_the_table(a: float) -> Stance:
    place = 1.7 * math.cos(2 * a), 1.3 * math.sin(2 * a), 1.45 + 0.3 * math.sin(3 * a)
    return place, 2 * a + math.pi, -0.35 - 0.1 * math.sin(3 * a)


def _turning_on_the_spot(a: float) -> Stance:
    place = 1.2 + 0.45 * math.cos(3 * a), 0.45 * math.sin(3 * a), 1.5 + 0.15 * math.sin(7 * a)
    return place, 3 * a, -0.15 + 0.45 * math.sin(2 * a)


def _walking_about(a: float) -> Stance:
    place = 1.8 * math.cos(a), 1.2 * math.sin(a), 1.5 + 0.2 * math.sin(9 * a)
    return place, -5 * a, -0.2 + 0.3 * math.sin(7 * a)


def _along_the_walls(a: float) -> Stance:
    place = 1.7 * math.cos(2 * a), 1.0 * math.sin(2 * a), 1.4 + 0.2 * math.sin(a)
    return place, 2 * a + 0.3 * math.sin(11 * a), -0.15 + 0.3 * math.cos(a)


WALKS: dict[str, Callable[[float], Stance]] = {
    "inward": _around_the_table,
    "outward": _turning_on_the_spot,
    "sideways": _along_the_walls,
    "wandering": _walking_about,
}


def camera_on(walk: str, share: float, width: int) -> Camera:
    """The camera this far along a closed walk, with a 70 degree lens."""
    place, heading, tilt = WALKS[walk](2 * math.pi * share)
    ahead = math.cos(heading), math.sin(heading), math.tan(tilt)
    position, forward, up = torch.tensor([place, ahead, (0, 0, 1)], dtype=torch.float64)
    height, focal_length = width * 2 // 3, width / 2 / math.tan(math.radians(35))
    pose = look_at(position, position + forward, up)
    return Camera(pose, width, height, focal_length, focal_length, width / 2, height / 2)


def photograph(room: Room, cameras: list[Camera], folder: Path, stops: float = 0) -> Path:
    """Writes a capture of JPEGs. `stops` is the standard deviation of their exposures."""
    folder.mkdir(parents=True)
    errors = torch.randn(len(cameras), generator=torch.Generator().manual_seed(0))
    frames = []
    for index, (camera, error) in enumerate(zip(cameras, errors - errors.mean(), strict=True)):
        colour = room.look(camera)[0] * 2 ** (float(error) * stops / 2.2)
        pixels = (255 * colour.clamp(0, 1)).round().byte().cpu().numpy()
        name, pose = f"{index:03d}.jpg", camera.camera_to_world.tolist()
        Image.fromarray(pixels).save(folder / name, quality=92)
        frames.append({"file_path": name, "transform_matrix": pose})
    description = {"fl_x": cameras[0].fx, "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(description))
    return folder
