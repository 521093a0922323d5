"""Cameras for new views."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from raygrid.rendering.camera import Camera

# Headings that vary by less than this, in square radians, say no more of up than a shaky hand does.
_ROLL_VARIANCE = 0.01


def look_at(position: Tensor, target: Tensor, up: Tensor) -> Tensor:
    """The camera_to_world [3, 4] of a camera at `position` that faces `target`."""
    back = normalize(position - target, dim=0)
    right = normalize(torch.linalg.cross(up, back), dim=0)
    return torch.stack([right, torch.linalg.cross(back, right), back, position], 1)


def up_direction(cameras: Sequence[Camera]) -> Tensor:
    """[3]: the way that the photos have upward, on the whole."""
    axes = normalize(torch.stack([camera.camera_to_world[:3, :2] for camera in cameras]), dim=1)
    rights, ups = axes.unbind(2)
    rough = ups.mean(0) if ups.mean(0).norm() > 0.05 else ups[0]
    # People tilt a camera freely but keep it level, so up is across the rightward axes.
    spread = rights.T @ rights / len(cameras) + _ROLL_VARIANCE * torch.eye(3).to(rights)
    return normalize(torch.linalg.solve(spread, rough), dim=0)


def rolled(camera: Camera, turns: int) -> Camera:
    """The camera of the same picture, after this many quarter turns clockwise."""
    for _ in range(turns):
        pose = camera.camera_to_world
        pose = pose[:, [1, 0, 2, 3]] * pose.new_tensor([1, -1, 1, 1])
        k1, k2, p1, p2, *higher = camera.distortion
        lens = camera.fy, camera.fx, camera.height - camera.cy, camera.cx
        distortion = k1, k2, p2, -p1, *higher
        camera = Camera(pose, camera.height, camera.width, *lens, distortion, camera.fisheye)
    return camera


def pinhole(camera: Camera) -> Camera:
    """The same camera with a lens that keeps lines straight."""
    return replace(camera, distortion=(0.0,) * 5, fisheye=False)


def rotation_of(camera: Camera) -> Tensor:
    """The pose's axes [3, 3] without their scale, shear or mirroring."""
    back, up = (normalize(camera.camera_to_world[:3, axis], dim=0) for axis in (2, 1))
    return look_at(back, torch.zeros_like(back), up)[:, :3]


def spread_over(cameras: Sequence[Camera], count: int) -> list[Camera]:
    """At most `count` of the cameras, from all through the list."""
    count = min(count, len(cameras))
    return [cameras[index * len(cameras) // count] for index in range(count)]


def orbit(cameras: Sequence[Camera], target: Sequence[float], count: int) -> list[Camera]:
    """A loop of views of `target` that stays among the cameras: all the way around if they
    surround it, and otherwise an ellipse across the side that they saw."""
    centre = torch.tensor(target, dtype=torch.float64)
    offsets = torch.stack([camera.position for camera in cameras]) - centre
    up = up_direction(cameras)
    heights = offsets @ up
    level = offsets - heights[:, None] * up
    mean = offsets.mean(0)
    if normalize(level, dim=1).mean(0).norm() < 0.5 and level.norm(dim=1).median() > 0:
        first = normalize(level[level.norm(dim=1).argmax()], dim=0) * level.norm(dim=1).median()
        middle, second = up * heights.median(), torch.linalg.cross(up, first)
    else:
        variances, axes = torch.linalg.eigh((offsets - mean).T @ (offsets - mean) / len(cameras))
        spans = axes * variances.clamp_min(0).sqrt()
        middle, first, second = mean, spans[:, 2], spans[:, 1]
    lens = pinhole(cameras[0])
    views = []
    for index in range(count):
        angle = 2 * math.pi * index / count
        position = centre + middle + first * math.cos(angle) + second * math.sin(angle)
        pose = look_at(position, centre, up)
        if torch.linalg.det(pose[:, :3]) < 0.5:  # At the target, or straight above it.
            pose[:, :3] = cameras[index * len(cameras) // count].camera_to_world[:3, :3]
        views.append(replace(lens, camera_to_world=pose))
    return views
