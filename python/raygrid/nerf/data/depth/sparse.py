"""Turns a capture's sparse points into a sparse map of distances for each training view."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.ndimage import minimum_filter
from scipy.spatial import KDTree

from raygrid.nerf.data.depth.views import (
    Doubles,
    Floats,
    Indices,
    Neighbours,
    grid_shape,
    offsets_of,
    project,
    spread,
    spread_indices,
    thumbnail,
)
from raygrid.nerf.data.photos import Frame
from raygrid.nerf.data.points import PointCloud
from raygrid.nerf.runtime.errors import CaptureWarning
from raygrid.rendering.camera import Camera

_MOST_POINTS = 2**17
_MOST_ERROR = 3.0
"""A tracked point's reprojection error, over the median of the points'."""
_LEAST_ANGLE = np.radians(2.0)
_ISOLATED = 4.0
_OCCLUDERS = (2, 0.04), (5, 0.08), (12, 0.2)
"""A reach in cells, and how much nearer the points within it must be to hide one."""
_PROBES = 9
_LEAST_SAMPLES = 50
_LEAST_GAIN = 1.3
_TELLING_CORRELATION = 0.4


def sparse_mapper(cloud: PointCloud, train: Sequence[Frame]) -> Callable[[Frame], Floats] | None:
    """What gives a training view its map, or None if the points do not fit the photos.

    Args:
        cloud: the capture's points.
        train: all the training views.
    """
    model = cloud.reconstruction
    if model is not None and model.compute_num_observations() > 0:
        points, seen = _tracked_points(model, train)
        return lambda frame: _nearest(frame.camera, points[seen[frame.image_id]])[0]
    if len(cloud.positions) < _LEAST_SAMPLES:
        return None
    kept = spread_indices(len(cloud.positions), _MOST_POINTS)
    kept = kept[~_is_isolated(cloud.positions[kept], train)]
    points, colours = cloud.positions[kept], None if cloud.colours is None else cloud.colours[kept]
    choices = [points]
    if (moved := cloud.applied_transform) is not None:
        choices.append(points @ moved[:, :3].T + moved[:, 3])
    fits = [_fit(choice, colours, train) for choice in choices]
    if max(fits) < 1:
        message = f"{cloud.source}: ignoring these points, which do not fit the photos and poses"
        warnings.warn(f"{message}; are they in the poses' frame?", CaptureWarning, stacklevel=3)
        return None
    best = choices[int(np.argmax(fits))]
    return lambda frame: _visible(frame.camera, best)[0]


def _tracked_points(model: Any, train: Sequence[Frame]) -> tuple[Doubles, dict[Any, list[int]]]:
    """A COLMAP model's points, and those that each training view observed and can rely on."""
    centres = {frame.image_id: frame.camera.position.numpy() for frame in train}
    numbers = spread(sorted(model.point3D_ids()), 2 * _MOST_POINTS)
    points = [model.point3D(number) for number in numbers]
    tracks = [{seen.image_id for seen in p.track.elements} & centres.keys() for p in points]
    positions = np.array([point.xyz for point in points])
    owners = np.repeat(np.arange(len(points)), [len(track) for track in tracks])
    views = [view for track in tracks for view in track]
    with np.errstate(all="ignore"):
        rays = positions[owners] - np.array([centres[view] for view in views]).reshape(-1, 3)
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        total = np.stack([np.bincount(owners, axis, len(points)) for axis in rays.T], 1)
        # The mean of two unit rays has the length of the cosine of half their angle. One ray has
        # no angle, so a point needs two training views.
        mean = np.linalg.norm(total, axis=1) / np.bincount(owners, minlength=len(points))
    errors = np.array([point.error for point in points])
    reliable = mean < np.cos(_LEAST_ANGLE / 2)
    reliable &= ~(errors > max(_MOST_ERROR * np.median(errors), 1))
    seen = defaultdict(list)
    for owner, view, is_kept in zip(owners.tolist(), views, reliable[owners].tolist(), strict=True):
        if is_kept:
            seen[view].append(owner)
    return positions, seen


def _is_isolated(points: Doubles, train: Sequence[Frame]) -> np.ndarray[Any, np.dtype[np.bool_]]:
    """Spacing is judged as an angle from the nearest camera, since far surfaces have few points."""
    spacing = KDTree(points).query(points, [4])[0][:, 0]
    reach = KDTree([frame.camera.position.numpy() for frame in train]).query(points)[0]
    angle = spacing / np.maximum(reach, 1e-30)
    return np.asarray(angle > max(_ISOLATED * np.median(angle), 0.01))


def _nearest(camera: Camera, points: Doubles) -> tuple[Floats, Indices, Indices, Floats]:
    """The distance to each cell's nearest point, or 0; and the result of `project`."""
    shape = grid_shape(camera)
    which, cells, distances = project(camera, points, shape)
    nearest = np.full(shape[0] * shape[1], np.inf, np.float32)
    np.minimum.at(nearest, cells, distances)
    nearest[nearest == np.inf] = 0
    return nearest.reshape(shape), which, cells, distances


def _visible(camera: Camera, points: Doubles) -> tuple[Floats, Indices, Indices]:
    """The map of the points that are probably in sight; those points, and their cells.

    A point is taken for hidden if nearer ones lie on opposite sides of it. On a slanted surface,
    they lie on one side only.
    """
    nearest, which, cells, distances = _nearest(camera, points)
    in_front = distances == nearest.flat[cells]
    which, cells, distances = which[in_front], cells[in_front], distances[in_front]
    rows, columns = np.divmod(cells, nearest.shape[1])
    hidden = np.zeros(len(cells), bool)
    for reach, margin in _OCCLUDERS:
        half = (reach + 1) // 2
        padded = np.pad(np.where(nearest > 0, nearest, np.inf), half, constant_values=np.inf)
        least = minimum_filter(padded, 2 * half + 1)
        a, b, c, d = (least[rows + y, columns + x] for y in (0, 2 * half) for x in (0, 2 * half))
        hidden |= np.minimum(np.maximum(a, d), np.maximum(b, c)) * (1 + margin) < distances
    nearest.flat[cells[hidden]] = 0
    return nearest, which[~hidden], cells[~hidden]


def _fit(points: Doubles, colours: Floats | None, train: Sequence[Frame]) -> float:
    """At least 1 for a cloud in the poses' frame. Matching colours lower the parallax that it must
    show, but are not needed, since many clouds have none or false ones."""
    correlation = 0.0 if colours is None else _colour_correlation(points, colours, train)
    return _parallax_gain(points, train) / _LEAST_GAIN * max(correlation / _TELLING_CORRELATION, 1)


def _colour_correlation(points: Doubles, colours: Floats, train: Sequence[Frame]) -> float:
    """Of the points' colours with the photos' colours at their projections."""
    correlations = []
    for frame in spread(train, _PROBES):
        _, which, cells = _visible(frame.camera, points)
        if len(which) >= _LEAST_SAMPLES:
            own, seen = (c - c.mean(0) for c in (colours[which], thumbnail(frame)[cells]))
            lengths = np.linalg.norm(own) * np.linalg.norm(seen)
            correlations.append(np.vdot(own, seen) / (lengths + 1e-9))
    return float(np.median(correlations)) if correlations else 0.0


def _parallax_gain(points: Doubles, train: Sequence[Frame]) -> float:
    """How much more two photos differ at points a little nearer or further than at these."""
    neighbours, gains = Neighbours([frame.camera for frame in train]), []
    for index in spread(range(len(train)), _PROBES):
        frame = train[index]
        distances = _visible(frame.camera, points)[0]
        cells, offsets = offsets_of(frame.camera, distances, 1000)
        if len(cells) < _LEAST_SAMPLES or len(train) < 2:
            continue
        baseline = 0.1 * float(np.median(distances.flat[cells]))
        other = train[neighbours.of(index, baseline)[0]]
        own, seen, differences = thumbnail(frame)[cells], thumbnail(other), []
        for zoom in (1, 0.8, 1.25):
            moved = neighbours.positions[index] + zoom * offsets
            which, landed, _ = project(other.camera, moved, grid_shape(other.camera))
            if len(which) >= _LEAST_SAMPLES:
                differences.append(abs(own[which] - seen[landed]).mean() + 1e-3)
        if len(differences) == 3:
            gains.append(min(differences[1:]) / differences[0])
    return float(np.median(gains)) if gains else 1.0
