"""Tests poses against photos: matches features between two photos, and measures epipolar error.

The features are those of Brown, Szeliski and Winder, "Multi-Image Matching using Multi-Scale
Oriented Patches", CVPR 2005. They cost a fraction of SIFT's time, so every capture can afford them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, normalize, pad

from raygrid.nerf.cameras.consensus import Floats, angles_between, unit
from raygrid.nerf.data.photos import Frame
from raygrid.nerf.data.pictures import decode, open_photo, turned
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.rendering.camera import Camera, camera_rays

_SIDE = 384
_LEAST_SIDE = 96
_CORNERS_A_LEVEL = 400, 200, 100
_PATCH_RADIUS = 9
_LEAST_MATCHES = 16
# Epipolar errors, as shares of the picture's longer side.
TIGHT, LOOSE = 0.008, 0.025


@dataclass(frozen=True)
class Matches:
    """Points that two photos both show.

    Attributes:
        first: their unit rays [N, 3] in the first camera's own axes.
        second: the same for the second camera.
        field_of_view: about the angle that the pictures' longer side spans.
    """

    first: Floats
    second: Floats
    field_of_view: float

    def errors(self, first: Floats, second: Floats) -> Floats:
        """How far each match is from any point ahead of both cameras, as a share of the picture.

        Args:
            first: the first camera's pose [3, 4].
            second: the second's.
        """
        a, b = unit(self.first @ first[:, :3].T), unit(self.second @ second[:, :3].T)
        baseline = unit(second[:, 3] - first[:, 3])
        normals = unit(np.cross(baseline, a + b))
        off_plane = np.abs(((a - b) * normals).sum(1))
        # The rays to a point ahead converge, so the second leans further from the baseline.
        converge = angles_between(b, baseline) > angles_between(a, baseline)
        errors: Floats = np.where(converge, off_plane, angles_between(a, b)) / self.field_of_view
        return errors

    def distances(self, first: Floats, second: Floats) -> tuple[float, float]:
        """The least and the most that the points' median distance from the second camera can be.

        Args:
            first: the first camera's pose [3, 4].
            second: the second's.
        """
        a, b = unit(self.first @ first[:, :3].T), unit(self.second @ second[:, :3].T)
        across = np.linalg.norm(np.cross(a, second[:, 3] - first[:, 3]), axis=1)
        parallax, noise = np.linalg.norm(np.cross(a, b), axis=1), TIGHT * self.field_of_view
        most = np.where(parallax > 2 * noise, across / np.maximum(parallax - noise, noise), np.inf)
        return float(np.median(across / (parallax + noise))), float(np.median(most))


class Matcher:
    """Matches pairs of photos, and reads each photo once."""

    def __init__(self) -> None:
        self._features: dict[Path, tuple[Tensor, Tensor] | None] = {}

    def match(self, first: Frame, second: Frame) -> Matches | None:
        """What the photos of `first` and `second` share, or None if that is too little."""
        for frame in (first, second):
            if frame.path not in self._features:
                self._features[frame.path] = _describe(frame)
        ours, theirs = self._features[first.path], self._features[second.path]
        if ours is None or theirs is None:
            return None
        distances, nearest = torch.cdist(ours[1], theirs[1]).topk(2, largest=False)
        a, b = ours[0], theirs[0][nearest[:, 0]]
        # What stays put is a watermark, or the wall behind a turntable.
        distinct = (distances[:, 0] < 0.8 * distances[:, 1]) & ((a - b).norm(dim=1) > 1.5 / _SIDE)
        a, b = a[distinct], b[distinct]
        if len(a) < _LEAST_MATCHES:
            return None
        # True matches have much the same neighbours in both photos.
        around_a, around_b = (torch.cdist(p, p).topk(7, largest=False)[1][:, 1:] for p in (a, b))
        coherent = (around_a[:, :, None] == around_b[:, None]).sum((1, 2)) >= 4
        if coherent.sum() < _LEAST_MATCHES:
            return None
        camera = second.camera
        span = 2 * math.atan(max(camera.width / camera.fx, camera.height / camera.fy) / 2)
        return Matches(_rays(first.camera, a[coherent]), _rays(camera, b[coherent]), span)


def _rays(camera: Camera, places: Tensor) -> Floats:
    pixels = places.double() * places.new_tensor([camera.width, camera.height])
    lens, pose = pixels.new_tensor(camera.lens()), torch.eye(4).to(pixels)
    return camera_rays(pose, lens[:4], pixels, lens[4:], camera.fisheye)[1].numpy()


def read_thumbnail(frame: Frame) -> Image.Image | None:
    """The photo of `frame` in grey with alpha, reduced, or None if it cannot be read. Training
    reports that, with its cause."""
    zoom = min(_SIDE / max(frame.camera.width, frame.camera.height), 1)
    size = max(round(frame.camera.width * zoom), 1), max(round(frame.camera.height * zoom), 1)
    try:
        with open_photo(frame.path) as opened:
            # A JPEG decodes several times as fast at a reduced size.
            is_draft = opened.draft("L", (min(size), min(size))) is not None
            image = turned(opened.convert("L"), frame.orientation) if is_draft else None
        mode = "RGBA" if frame.has_alpha else "RGB"
        image = image or decode(frame.path, mode, frame.orientation, srgb=False)
    except CaptureError:
        return None
    return image.convert("LA" if frame.has_alpha else "L").resize(size, Image.Resampling.BOX)


def _filter(images: Tensor, side: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combines each pixel's square neighbourhood. On a CPU, pooling is several times slower."""
    images = pad(images, (side // 2,) * 4, "replicate")
    for axis in (1, 2):
        length = images.shape[axis] - side + 1
        images = reduce(combine, (images.narrow(axis, shift, length) for shift in range(side)))
    return images


def _describe(frame: Frame) -> tuple[Tensor, Tensor] | None:
    """Corners [N, 2], as shares of the width and height, and their descriptors [N, 64]."""
    is_large = min(frame.camera.width, frame.camera.height) >= _LEAST_SIDE
    if not is_large or (thumbnail := read_thumbnail(frame)) is None:
        return None
    grey, alpha = torch.from_numpy(np.array(thumbnail.convert("LA"))).float().unbind(2)
    image, levels = torch.lerp(grey.new_tensor(128), grey, alpha / 255)[None, None], []
    for count in _CORNERS_A_LEVEL:
        if min(image.shape[2:]) > 4 * _PATCH_RADIUS:
            levels.append(_oriented_patches(image[0], count))
            image = interpolate(image, scale_factor=0.7, mode="bilinear", antialias=True)
    if sum(len(places) for places, _ in levels) < _LEAST_MATCHES:
        return None
    return torch.cat([places for places, _ in levels]), torch.cat([rows for _, rows in levels])


def _oriented_patches(image: Tensor, count: int) -> tuple[Tensor, Tensor]:
    smooth = _filter(image, 3, torch.add) / 9
    dy, dx = torch.gradient(smooth[0])
    xx, yy, xy = _filter(torch.stack([dx * dx, dy * dy, dx * dy]), 5, torch.add) / 25
    strength = (xx * yy - xy * xy) / (xx + yy + 1e-6)
    is_peak = (strength == _filter(strength[None], 3, torch.maximum)[0]) & (strength > 0.2)
    margin = _PATCH_RADIUS
    rows, columns = (is_peak[margin:-margin, margin:-margin].nonzero() + margin).T
    best = strength[rows, columns].argsort(descending=True, stable=True)[:count]
    corners = torch.stack([columns[best], rows[best]], 1) + 0.5
    size = corners.new_tensor([image.shape[2], image.shape[1]])
    steps = torch.linspace(-_PATCH_RADIUS, _PATCH_RADIUS, 8).to(corners)
    offsets = torch.cartesian_prod(steps, steps)

    def sample(points: Tensor) -> Tensor:
        grid = (2 * points / size - 1)[None]
        values = grid_sample(smooth[None], grid, padding_mode="border", align_corners=False)[0, 0]
        return values - values.mean(1, keepdim=True)

    # Each patch is turned to face its brighter side.
    window = torch.exp(-2 * offsets.square().sum(1, keepdim=True) / _PATCH_RADIUS**2)
    cosine, sine = normalize(sample(corners[:, None] + offsets) @ (offsets * window), dim=1).T
    turns = torch.stack([cosine, sine, -sine, cosine], 1).view(-1, 2, 2)
    return corners / size, normalize(sample(corners[:, None] + offsets @ turns), dim=1)
