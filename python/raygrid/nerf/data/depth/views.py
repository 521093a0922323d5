"""Grids of cells over a photo, and what the photos say of points that are projected into them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from raygrid.nerf.data.photos import Frame
from raygrid.nerf.data.pictures import decode_small
from raygrid.rendering.camera import Camera, camera_rays

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Indices = NDArray[np.intp]
Shape = tuple[int, ...]
T = TypeVar("T")

_CELLS_ALONG = 160
_LEAST_FACING = 0.5


def grid_shape(camera: Camera) -> Shape:
    """The rows and columns of a sparse map.

    Args:
        camera: the photo's.
    """
    zoom = min(_CELLS_ALONG / max(camera.width, camera.height), 1)
    return max(round(camera.height * zoom), 1), max(round(camera.width * zoom), 1)


def spread(items: Sequence[T], count: int) -> list[T]:
    """An even sample.

    Args:
        items: what to choose from.
        count: the most to choose.
    """
    return [items[index] for index in spread_indices(len(items), count).tolist()]


def spread_indices(total: int, count: int) -> Indices:
    """One index from each of `count` equal stretches. A fixed stride could follow a pattern, such
    as a picture's columns or a rig's cameras.

    Args:
        total: the number of items.
        count: the most to choose.
    """
    if total <= count:
        return np.arange(total)
    edges = np.arange(count + 1) * total // count
    shares = np.arange(count) * ((5**0.5 - 1) / 2) % 1
    return np.asarray(edges[:-1] + shares * np.diff(edges), np.intp)


def resampled(values: Floats, shape: Shape) -> Floats:
    """A map at another size, by nearest sample, so that edges and holes are never averaged.

    Args:
        values: [height, width].
        shape: the new rows and columns.
    """
    if values.shape == shape:
        return values
    rows, columns = (
        ((np.arange(new) + 0.5) * (old / new)).astype(int)
        for new, old in zip(shape, values.shape, strict=True)
    )
    return np.asarray(values[rows][:, columns])


def roughness(values: Floats) -> float:
    """The median relative step between a map's known cells and the next, on some of its rows.

    Args:
        values: [height, width], with 0 where it is unknown.
    """
    rows = values[:: len(values) // 24 + 1]
    left, right = rows[:, :-1], rows[:, 1:]
    both = (left > 0) & (right > 0)
    steps = abs(np.log(left[both] / right[both]))
    return float(np.median(steps)) if steps.size > rows.size // 10 else 0.0


def local_rays(camera: Camera, shape: Shape) -> Floats:
    """[rows, columns, 3]: the unit ray through each cell's centre, in the camera's own axes.

    Args:
        camera: the photo's.
        shape: the grid's rows and columns.
    """
    return _local_rays(shape, camera.width, camera.height, camera.fisheye, *camera.lens())


@lru_cache(maxsize=8)
def _local_rays(shape: Shape, width: int, height: int, fisheye: bool, *lens: float) -> Floats:
    x, y = ((torch.arange(n) + 0.5) * (s / n) for n, s in ((shape[1], width), (shape[0], height)))
    pixels, numbers = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1), torch.tensor(lens)
    return camera_rays(torch.eye(4), numbers[:4], pixels, numbers[4:], fisheye)[1].numpy()


def offsets_of(camera: Camera, distances: Floats, count: int) -> tuple[Indices, Doubles]:
    """Some known cells of a map, and the vectors [N, 3] from the camera to their points.

    Args:
        camera: the photo's.
        distances: the map, with 0 where it is unknown.
        count: the most cells to take.
    """
    known = np.flatnonzero(distances > 0)
    cells = known[spread_indices(len(known), count)]
    rays = local_rays(camera, distances.shape).reshape(-1, 3)[cells]
    rays = rays @ camera.camera_to_world.numpy()[:3, :3].T
    return cells, rays * (distances.flat[cells] / np.linalg.norm(rays, axis=1))[:, None]


def project(camera: Camera, points: Doubles, shape: Shape) -> tuple[Indices, Indices, Floats]:
    """Which points fall in a photo, the flat index of each one's cell, and its distance.

    Args:
        camera: the photo's.
        points: [N, 3] in the world.
        shape: the grid's rows and columns.
    """
    planes = camera.frustum().numpy()
    near = np.flatnonzero((planes[:, :3] @ points.T >= -planes[:, 3:]).all(0))
    points = points[near]
    x, y = camera.project(torch.from_numpy(points)).numpy().T
    inside = (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    rows = (y[inside] * shape[0] / camera.height).astype(int).clip(max=shape[0] - 1)
    columns = (x[inside] * shape[1] / camera.width).astype(int).clip(max=shape[1] - 1)
    away = points[inside] - camera.position.numpy()
    distances = np.sqrt(np.einsum("ij,ij->i", away, away)).astype(np.float32)
    return near[inside], rows * shape[1] + columns, distances


def thumbnail(frame: Frame) -> Floats:
    """[cells, 3]: a photo's colours on its grid, over its mean, so that exposure cancels.

    Args:
        frame: the photo.
    """
    size = grid_shape(frame.camera)[::-1]
    photo = decode_small(frame.path, max(size), frame.orientation)
    colours = np.asarray(photo.resize((size[0], size[1]), Image.Resampling.BOX), np.float32)
    relative: Floats = colours.reshape(-1, 3) / (colours.mean() + 1)
    return relative


class Neighbours:
    """Finds the views that stand near one and face its way.

    Args:
        cameras: all the views.
    """

    def __init__(self, cameras: Sequence[Camera]) -> None:
        poses = np.stack([camera.camera_to_world.numpy() for camera in cameras])
        self.positions = poses[:, :3, 3]
        self._axes = poses[:, :3, 2] / np.linalg.norm(poses[:, :3, 2], axis=1, keepdims=True)

    def of(self, index: int, baseline: float = 0.0) -> list[int]:
        """The other views, best first.

        Args:
            index: the view.
            baseline: those no further from it than this come last, the furthest of them first.
        """
        apart = np.linalg.norm(self.positions - self.positions[index], axis=1)
        facing = self._axes @ self._axes[index]
        cost = np.where(apart > baseline, apart * (1 + 8 * (1 - facing)), -apart)
        order = np.lexsort((cost, apart <= baseline, facing < _LEAST_FACING))
        return [other for other in order.tolist() if other != index]
