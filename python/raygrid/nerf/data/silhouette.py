"""A photo's alpha at a low resolution, and what it says of points in the world."""

import numpy as np
import torch
from torch import Tensor

from raygrid.nerf.cameras.consensus import Flags, Floats
from raygrid.rendering.camera import Camera
from raygrid.rendering.rays import intersect_box

_MASK_CELLS = 128
# One solid cell in this many may be a stray.
_STRAYS = 200
_MOST_RAYS = 1200
_PROBES_A_VIEW = 16


class _Lens:
    """Goes between points and pixels, for any camera."""

    def __init__(self, camera: Camera) -> None:
        self._camera, self._planes = camera, camera.frustum().numpy()

    def project(self, points: Floats, local: Floats) -> tuple[Flags, Floats]:
        """Which points [3, N] are in view, and their pixels [2, N]. They are given in the world,
        and as `local` in the camera's axes."""
        seen = (self._planes[:, :3] @ points + self._planes[:, 3:]).min(0) > 0
        pixels = np.zeros((2, len(seen)))
        found = self._camera.project(torch.from_numpy(points.T[seen]))
        pixels[:, seen] = found.nan_to_num().numpy().T
        # A fisheye's planes are loose.
        return seen & _is_inside(self._camera, pixels) if self._camera.fisheye else seen, pixels

    def directions(self, pixels: Floats) -> Floats:
        """The unit directions [N, 3] through `pixels` [N, 2]."""
        return self._camera.rays_through(torch.from_numpy(pixels))[1].numpy()


class _Pinhole:
    """The same, several times faster, for a camera whose pixels are linear in a ray's slopes."""

    def __init__(self, camera: Camera) -> None:
        self._camera, self._pose = camera, camera.camera_to_world.numpy()[:3]
        on_axis_and_diagonal = np.array([[0, 0, -1, 1], [1, 1, -1, 1]]) @ self._pose.T
        self._centre, diagonal = camera.project(torch.from_numpy(on_axis_and_diagonal)).numpy()
        self._focal = diagonal - self._centre

    def project(self, points: Floats, local: Floats) -> tuple[Flags, Floats]:
        slopes = local[:2] / np.maximum(-local[2], 1e-30)
        pixels = slopes * self._focal[:, None] + self._centre[:, None]
        return (local[2] < 0) & _is_inside(self._camera, pixels), pixels

    def directions(self, pixels: Floats) -> Floats:
        slopes = (pixels - self._centre) / self._focal
        rays: Floats = slopes @ self._pose[:, :2].T - self._pose[:, 2]
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        return rays


def _is_inside(camera: Camera, pixels: Floats) -> Flags:
    column, row = pixels[0], pixels[1]
    inside: Flags = (column > 0) & (column < camera.width) & (row > 0) & (row < camera.height)
    return inside


class Silhouette:
    """Answers, coarsely and on the safe side, whether a ball is in a photo's transparent part.

    Args:
        camera: the photo's.
        photo: uint8 [height, width, 3 or 4].

    Attributes:
        is_full: whether no part of the photo is transparent.
        solid_border: the share of the photo's border that is solid.
    """

    def __init__(self, camera: Camera, photo: Tensor) -> None:
        self.camera = camera
        self._block = block = max(max(photo.shape[:2]) // _MASK_CELLS, 1)
        if photo.shape[2] == 4:
            # Alpha is a pixel's highest byte, and whole words reduce faster than strided bytes.
            solid = photo.contiguous().numpy().view("<u4")[..., 0]
        else:
            solid = np.full(photo.shape[:2], 255 << 24, np.uint32)
        for _ in range(2):
            greatest = solid[::block].copy()
            for shift in range(1, block):
                rows = solid[shift::block]
                np.maximum(greatest[: len(rows)], rows, out=greatest[: len(rows)])
            solid = greatest.T
        solid >>= 24
        self.is_full = bool(solid.all())
        border = np.concatenate([solid[0], solid[-1], solid[:, 0], solid[:, -1]])
        self.solid_border = float((border > 127).mean())
        cells = np.flatnonzero(solid > 127)
        rows, columns = np.divmod(cells[:: len(cells) // _MOST_RAYS + 1], solid.shape[1])
        self._solid_pixels = (np.stack([columns, rows], 1) + 0.5) * block
        self._solid_before = np.zeros(np.add(solid.shape, 1), np.int32)
        (solid > 0).cumsum(0, np.int32).cumsum(1, out=self._solid_before[1:, 1:])
        self._to_camera = np.linalg.inv(camera.camera_to_world.numpy())[:3]
        self._units = float(np.linalg.norm(self._to_camera[:, 0]))
        is_pinhole = not camera.fisheye and not any(camera.distortion)
        self._lens = _Pinhole(camera) if is_pinhole else _Lens(camera)

    def field_at(self, point: Floats) -> float:
        """About how far to the side of `point` the view reaches."""
        x, y, z = self._to_camera[:, :3] @ point + self._to_camera[:, 3]
        slope = (
            np.hypot(self.camera.width / self.camera.fx, self.camera.height / self.camera.fy) / 2
        )
        return float(np.hypot(x, y) + abs(z) * slope)

    def is_covered_by(self, box: Floats) -> bool:
        """Whether `box` [2, 3] could hold what this photo shows, but for a few stray pixels."""
        directions = torch.from_numpy(self._lens.directions(self._solid_pixels))
        misses = intersect_box(self.camera.position, directions, box.flatten().tolist())[0].isinf()
        return int(misses.sum()) <= len(misses) // _STRAYS

    def outermost_rays(self) -> Floats:
        """Directions [N, 3] through the solid cells that lie furthest out, all the way round."""
        if not len(self._solid_pixels):
            return np.empty((0, 3))
        angles = np.linspace(0, 2 * np.pi, _PROBES_A_VIEW, endpoint=False)
        reaches = np.stack([np.cos(angles), np.sin(angles)], 1) @ self._solid_pixels.T
        rank = len(self._solid_pixels) // _STRAYS
        pixels = self._solid_pixels[np.argpartition(reaches, rank)[:, rank]]
        return np.nan_to_num(self._lens.directions(pixels))

    def classify(self, points: Floats, radius: float) -> tuple[Flags, Flags]:
        """Whether each of `points` [3, N] is in view, and whether all within `radius` of it is
        clear. With a row for each axis, NumPy works on contiguous numbers."""
        camera, size = self.camera, radius * self._units
        local = self._to_camera[:, :3] @ points + self._to_camera[:, 3:]
        depth = np.maximum(-local[2], 1e-9)
        distance = np.sqrt(np.einsum("ij,ij->j", local, local))
        seen, pixels = self._lens.project(points, local)
        if camera.fisheye:
            # Within half a sphere, it stretches a ball by less than 2.
            spread = 2 * size / np.maximum(distance - size, 1e-9)
        else:
            spread = size * distance / (depth * np.maximum(depth - size, 1e-9))
        cells, reach = pixels / self._block, spread * (max(camera.fx, camera.fy) / self._block)
        sums, width = self._solid_before.ravel(), len(self._solid_before[0])
        height = len(self._solid_before)
        (left, right), (top, bottom) = (
            [edge.clip(0, count - 1).astype(np.intp) for edge in (at - reach, at + reach + 1)]
            for at, count in zip(cells, (width, height), strict=True)
        )
        top, bottom = top * width, bottom * width
        is_clear = (
            sums[bottom + right] - sums[top + right] == sums[bottom + left] - sums[top + left]
        )
        return seen, seen & is_clear
