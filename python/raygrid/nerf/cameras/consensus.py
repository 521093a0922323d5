"""What most of a capture's cameras agree on, found so that a few wrong ones cannot move it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from raygrid.rendering.camera import Camera

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

FAR_GAP = 3.0
"""A camera is far away if it is this many times as far out as the rest reach."""


def few(count: int) -> int:
    """How many of `count` views the others can outvote."""
    return math.ceil(count / 8) if count >= 5 else 0


def usual_limit(values: Floats) -> float:
    """The greatest of `values` once the few greatest are set aside."""
    return float(np.sort(values)[-1 - few(len(values))])


def stand_out(values: Floats, factor: float, floor: float = 0.0) -> Flags:
    """Which `values` exceed both `floor` and `factor` times the usual limit. They are few."""
    return values > max(factor * usual_limit(values), floor)


def unit(vectors: Floats) -> Floats:
    """`vectors` [..., 3] at unit length. Zero stays zero."""
    lengths: Floats = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.maximum(lengths, 1e-300)


def angles_between(first: Floats, second: Floats) -> Floats:
    """In radians, between the vectors [..., 3] of `first` and `second`."""
    sines = np.linalg.norm(np.cross(first, second), axis=-1)
    angles: Floats = np.arctan2(sines, (first * second).sum(-1))
    return angles


def poses_of(cameras: Sequence[Camera]) -> Floats:
    """The camera_to_world [N, 3, 4] of `cameras`, with axes of unit length."""
    poses: Floats = torch.stack([camera.camera_to_world for camera in cameras]).numpy()[:, :3]
    poses[..., :3] /= np.linalg.norm(poses[..., :3], axis=1, keepdims=True)
    return poses


def zooms_of(cameras: Sequence[Camera]) -> Floats:
    """[N, 2]: the focal lengths of `cameras` over their diagonals, relative to the median."""
    zooms = np.array([np.divide((c.fx, c.fy), math.hypot(c.width, c.height)) for c in cameras])
    relative: Floats = zooms / np.median(zooms, 0)
    return relative


def far_away(positions: Floats, reach: float = 0.0) -> Flags:
    """The few `positions` that a wide gap parts from the rest. A trail that leads away has none.

    Args:
        positions: [N, 3].
        reach: the least radius that the rest are taken to fill.
    """
    radii = np.linalg.norm(positions - np.median(positions, 0), axis=1)
    outermost = np.sort(radii)[-1 - few(len(radii)) :]
    gaps = outermost[1:] > FAR_GAP * np.maximum(outermost[:-1], reach)
    far = radii > (outermost[gaps.argmax()] if gaps.any() else np.inf)
    return _without_trails(positions, far)


def runs_of(flags: Flags) -> list[slice]:
    """The stretches in which `flags` is true."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _without_trails(positions: Floats, outside: Flags) -> Flags:
    """A video may linger in one place, and then walk off in even steps."""
    outside = outside.copy()
    for run in runs_of(outside):
        stretch = positions[max(run.start - 1, 0) : run.stop + 1]
        steps = np.linalg.norm(np.diff(stretch, axis=0), axis=1)
        is_trail = run.stop - run.start >= 4 and steps.max() < np.ptp(stretch, axis=0).max() / 2
        outside[run] = not is_trail
    return outside


def headings_off(forwards: Floats) -> Floats:
    """The angle of each of `forwards` [N, 3] from their median direction."""
    return angles_between(forwards, np.median(forwards, 0))


def face_one_way(forwards: Floats) -> bool:
    """Whether all but a few of `forwards` [N, 3] are nearly parallel."""
    usual = forwards[~stand_out(headings_off(forwards), 2, 0.2)]
    return bool(np.linalg.norm(usual.mean(0)) > 0.95)


@dataclass(frozen=True)
class Focus:
    """Where cameras look.

    Attributes:
        centre: the point [3] that they look at.
        distance: their typical distance from it.
        converges: whether their axes meet there. If not, it is an estimate along their mean.
        counted: which cameras it rests on.
    """

    centre: Floats
    distance: float
    converges: bool
    counted: Flags


def find_focus(poses: Floats, depths: Floats | None = None) -> Focus:
    """The point that all but a few cameras look at.

    Args:
        poses: [N, 3, 4], from `poses_of`.
        depths: how near and how far the scene typically is, if that is known.
    """
    near, far = (0.0, np.inf) if depths is None else depths.tolist()
    counted = ~far_away(poses[..., 3]) & ~stand_out(headings_off(-poses[..., 2]), 2, 0.2)
    positions, forwards = poses[counted, :, 3], -poses[counted, :, 2]
    centroid = positions.mean(0)
    offsets = positions - centroid
    # Cameras on one spot differ by rounding alone.
    moves = bool(np.abs(offsets).max() > 1e-12 * np.abs(centroid).max())
    if moves and (meeting := meeting_point(offsets, forwards)) is not None:
        point, aimed = meeting
        distance = float(np.median(np.linalg.norm(point - offsets[aimed], axis=1)))
        # Cameras that all face one way may converge by chance, well off the scene.
        is_plausible = near / 2 < distance < 2 * far or not face_one_way(forwards)
        is_ahead = (((point - offsets) * forwards).sum(1) > 0)[aimed].mean() >= 0.75
        if is_ahead and is_plausible and distance > 0:
            counted[counted] = aimed
            return Focus(centroid + point, distance, True, counted)
    # A camera that strays less than far counts as if it were at the edge of the rest.
    middle = np.median(offsets, 0)
    radii = np.linalg.norm(offsets - middle, axis=1)
    strays = _without_trails(offsets, stand_out(radii, 1.5))
    offsets[strays] = middle + unit(offsets[strays] - middle) * 1.5 * usual_limit(radii)
    centroid, spread = centroid + offsets.mean(0), float(np.sqrt(offsets.var(0).sum()))
    # Parallel or diverging axes say nothing of depth, but people move in proportion to it. Known
    # depths give the one that is half way in parallax.
    distance = (5 * spread * moves or 1.0) if depths is None else 2 / (1 / near + 1 / far)
    return Focus(centroid + forwards.mean(0) * distance, distance, False, counted)


def meeting_point(origins: Floats, directions: Floats) -> tuple[Floats, Flags] | None:
    """The least-squares meeting point of all but a few rays, and which rays those are.

    Args:
        origins: [N, 3].
        directions: [N, 3], of unit length. If they are nearly parallel, the result is None.
    """
    across = np.eye(3) - directions[:, :, None] * directions[:, None, :]
    targets = (across @ origins[:, :, None])[..., 0]
    weights = np.ones(len(origins))
    # Reweighting approaches the least sum of distances, which shows the rays that miss.
    for _ in range(8):
        point = np.linalg.lstsq(np.tensordot(weights, across, 1), weights @ targets, rcond=1e-9)[0]
        ahead = np.maximum(((point - origins) * directions).sum(1), 0)
        misses = np.linalg.norm(origins + ahead[:, None] * directions - point, axis=1)
        distance = float(np.median(np.linalg.norm(point - origins, axis=1))) or 1.0
        weights = 1 / np.maximum(misses / distance, 0.05)
    aimed = ~stand_out(misses, 2, 0.15 * distance)
    # The smallest eigenvalue is about the variance of the rays' angles.
    if np.linalg.eigvalsh(across[aimed].mean(0))[0] <= 0.005:
        return None
    point = np.linalg.solve(across[aimed].mean(0), targets[aimed].mean(0))
    return point.astype(np.float64), aimed
