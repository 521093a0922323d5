"""Works out, from the cameras and the photos' alpha, where a scene is and how large."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raygrid._core.threads import one_thread
from raygrid.nerf.data.photos import Frame, PhotoSet
from raygrid.nerf.model.space import SceneSpace
from raygrid.rendering.camera import Camera
from raygrid.rendering.rays import intersect_box

Floats = NDArray[np.float64]
# An unbounded scene's inner cube reaches this share of the way to the cameras, and each of the
# other levels doubles it.
_INNER_SHARE = 0.6
_UNBOUNDED_LEVELS = 5
_NEAR_MARGIN = 0.9
_HULL_CAMERAS = 32
_HULL_CELLS = 32
_MASK_CELLS = 128


def fit_space(photos: PhotoSet) -> SceneSpace:
    """A tight box where transparency shows an object alone; otherwise all of space, contracted."""
    positions = np.stack([camera.position.numpy() for camera in photos.cameras])
    forwards = np.stack([camera.forward.numpy() for camera in photos.cameras])
    ranges = [frame.depth_range for frame in photos.frames if frame.depth_range]
    centre, distance = _focus(positions, forwards, np.median(ranges, 0) if ranges else None)
    box = _hull_box(photos, centre, distance) if photos.channels == 4 else None
    if box is None:
        half_size, levels = np.full(3, _INNER_SHARE * distance), _UNBOUNDED_LEVELS
    else:
        centre, half_size, levels = box.mean(0), (box[1] - box[0]) / 2, 1
    scale = float(half_size.max())
    sides = tuple((half_size / scale).tolist())
    return SceneSpace(tuple(centre.tolist()), scale, sides, levels, distance / scale)


def clear_distance(frames: Sequence[Frame]) -> float:
    """How far ahead of the cameras a forward-facing capture says that there is nothing, or zero.
    Its views differ too little to keep that space free of floaters by themselves."""
    ranges = [frame.depth_range for frame in frames if frame.depth_range]
    forwards = np.stack([frame.camera.forward.numpy() for frame in frames])
    if len(ranges) < len(frames) or not _face_one_way(forwards):
        return 0.0
    return _NEAR_MARGIN * min(near for near, _ in ranges)


def _face_one_way(forwards: Floats) -> bool:
    return bool(np.linalg.norm(forwards.mean(0)) > 0.95)


def _focus(positions: Floats, forwards: Floats, depths: Floats | None) -> tuple[Floats, float]:
    """The point that the cameras look at, and their typical distance from it. `depths` is how
    near and how far the scene typically is, if that is known."""
    near, far = (0.0, np.inf) if depths is None else depths.tolist()
    centroid = positions.mean(0)
    offsets = positions - centroid
    spread = float(np.sqrt((offsets**2).sum(1).mean()))
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None, :]
    # The smallest eigenvalue is about the variance of the axes' angles.
    if np.linalg.eigvalsh(across.mean(0))[0] > 0.005 and spread > 0:
        point = np.linalg.solve(across.mean(0), (across @ offsets[:, :, None]).mean(0))[:, 0]
        distance = statistics.median(np.linalg.norm(point - offsets, axis=1).tolist())
        # Cameras that all face one way may converge by chance, well off the scene.
        is_plausible = near / 2 < distance < 2 * far or not _face_one_way(forwards)
        is_ahead = (((point - offsets) * forwards).sum(1) > 0).mean() >= 0.75
        if is_ahead and is_plausible and distance > 0:
            return centroid + point, distance
    # Parallel or diverging axes say nothing of depth, but people move in proportion to it. Known
    # depths give the one that is half way in parallax.
    distance = (5 * spread or 1.0) if depths is None else 2 / (1 / near + 1 / far)
    return centroid + forwards.mean(0) * distance, distance


@one_thread()
def _hull_box(photos: PhotoSet, centre: Floats, distance: float) -> Floats | None:
    """A box around all that the photos show, if their transparency gives one."""
    count = min(len(photos), _HULL_CAMERAS)
    chosen = [index * len(photos) // count for index in range(count)]
    masks = [_Silhouette(photos.cameras[i], photos[i][..., 3]) for i in chosen]
    if all(mask.is_full for mask in masks):
        return None
    search = np.stack([centre - 1.5 * distance, centre + 1.5 * distance])
    # Space behind the object is cleared only by cameras that look past it, so points that few
    # cameras see are taken in only if the photos cannot be explained without them.
    for share in (0.75, 0.5, 0.25):
        box = _carve(masks, search, share * len(masks))
        if box is not None and all(mask.is_covered_by(box) for mask in masks):
            return box if (box[0] > search[0]).all() and (box[1] < search[1]).all() else None
    return None


def _carve(masks: list["_Silhouette"], box: Floats, min_views: float) -> Floats | None:
    """Bounds the points of `box` that enough cameras see, and that none shows to be clear."""
    for _ in range(3):
        cell = (box[1] - box[0]) / _HULL_CELLS
        points = box[0] + (np.indices((_HULL_CELLS,) * 3).reshape(3, -1).T + 0.5) * cell
        spare_views = np.full(len(points), len(masks) - min_views)
        for mask in masks:
            seen, clear = mask.classify(points, float(np.linalg.norm(cell)) / 2)
            spare_views -= ~seen
            possible = ~clear & (spare_views >= 0)
            points, spare_views = points[possible], spare_views[possible]
        if len(points) == 0:
            return None
        box = np.stack([points.min(0) - cell / 2, points.max(0) + cell / 2])
    return box


class _Silhouette:
    """Answers, coarsely and on the safe side, whether a ball is in a photo's transparent part."""

    def __init__(self, camera: Camera, alpha: Tensor) -> None:
        self._camera = camera
        self._block = block = max(max(alpha.shape) // _MASK_CELLS, 1)
        solid = np.pad(alpha.numpy(), [(0, -side % block) for side in alpha.shape], "edge")
        for _ in range(2):
            solid = solid.reshape(-1, block, solid.shape[1]).max(1).T.copy()
        self.is_full = bool(solid.all())
        self._solid_pixels = torch.from_numpy((np.argwhere(solid > 127)[:, ::-1] + 0.5) * block)
        self._solid_before = np.pad((solid > 0).cumsum(0).cumsum(1), ((1, 0), (1, 0)))
        self._to_camera = torch.linalg.inv(camera.camera_to_world).numpy()[:3]
        self._planes = camera.frustum().numpy()

    def is_covered_by(self, box: Floats) -> bool:
        """Whether the box could hold what this photo shows, but for a few stray pixels."""
        rays = self._camera.rays_through(self._solid_pixels)
        misses = intersect_box(*rays, box.flatten().tolist())[0].isinf()
        return int(misses.sum()) <= len(misses) // 200

    def classify(
        self, points: Floats, radius: float
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Whether each centre is in view, and whether its ball covers only transparent pixels."""
        seen = (self._planes[:, :3] @ points.T + self._planes[:, 3:] > 0).all(0)
        local = self._to_camera[:, :3] @ points[seen].T + self._to_camera[:, 3:]
        camera, size = self._camera, radius * np.linalg.norm(self._to_camera[:, 0])
        column, row = camera.project(torch.from_numpy(points[seen])).nan_to_num().numpy().T
        distance = np.linalg.norm(local, axis=0)
        if camera.fisheye:
            # Its planes are loose. Within half a sphere, it stretches a ball by less than 2.
            inside = (column > 0) & (column < camera.width) & (row > 0) & (row < camera.height)
            seen[seen], column, row = inside, column[inside], row[inside]
            spread = 2 * size / np.maximum(distance[inside] - size, 1e-9)
        else:
            spread = size * distance / -local[2] / np.maximum(-local[2] - size, 1e-9)
        reach = max(camera.fx, camera.fy) * spread
        sums = self._solid_before
        (top, bottom), (left, right) = (
            ((at + np.stack([-reach, reach + self._block])) / self._block)
            .clip(0, n - 1)
            .astype(int)
            for at, n in zip((row, column), sums.shape, strict=True)
        )
        clear = np.zeros_like(seen)
        clear[seen] = sums[bottom, right] - sums[top, right] == sums[bottom, left] - sums[top, left]
        return seen, clear
