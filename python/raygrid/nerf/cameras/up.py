"""Finds which way is up from how the cameras were held, and from where they moved."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raygrid.nerf.cameras.consensus import Floats, far_away, poses_of, stand_out, unit
from raygrid.rendering.camera import Camera

_MOST_CAMERAS = 1024
_SEEDS = 24
# The sine of the roll within which a camera counts as level.
_LEVEL = 0.12
# Headings that vary by less than this, in square radians, say no more of up than a shaky hand does.
_ROLL_VARIANCE = 0.01
_STEEP = math.cos(math.radians(65))


def up_direction(cameras: Sequence[Camera]) -> Tensor:
    """The world's upward direction [3], as a unit vector.

    People tilt a camera freely but keep it level, so up is across the level axes of the pictures.
    Where all have one heading, it is also across the line or the plane in which they move.

    Args:
        cameras: a capture's cameras. They may mix portrait and landscape, and a few may be wrong.
    """
    poses = poses_of(cameras)
    poses = poses[np.unique(np.linspace(0, len(poses) - 1, _MOST_CAMERAS).round().astype(int))]
    poses = poses[~far_away(poses[..., 3])]
    rough = _vote(poses)
    rights, ups = _stand_upright(poses, rough)
    level = ~stand_out(np.abs(rights @ rough), 2, _LEVEL)
    level &= np.abs(rights @ rough) <= max(4 * np.median(np.abs(rights @ rough)), 2 * _LEVEL)
    rights, ups, poses = rights[level], ups[level], poses[level]
    spread = rights.T @ rights / len(rights)
    variances, axes = np.linalg.eigh(spread)
    # Pictures taken straight down have no upper side, and then up is behind the cameras.
    upward = ups.mean(0) + 0.15 * poses[..., 2].mean(0)
    if variances[1] > max(5 * _ROLL_VARIANCE, 4 * variances[0]):
        up = axes[:, 0] * math.copysign(1, axes[:, 0] @ upward)
    else:
        held = unit(ups.mean(0)) if np.linalg.norm(ups.mean(0)) > 0.05 else rough
        ground = _ground_normal(poses[..., 3], axes[:, 2], held)
        up = held if ground is None else ground * math.copysign(1, ground @ upward)
        up = np.linalg.solve(spread + _ROLL_VARIANCE * np.eye(3), up)
    return torch.from_numpy(unit(up))


def _vote(poses: Floats) -> Floats:
    """The direction for which the most cameras are level, by sample consensus."""
    rights, ups, backs = np.moveaxis(poses[..., :3], 2, 0)
    # The golden ratio's steps do not fall in with a pattern in the cameras' order.
    seeds = (np.arange(_SEEDS) * 0.618034 % 1 * len(poses)).astype(int)
    crossed = [np.cross(a[seeds, None], a[seeds]).reshape(-1, 3) for a in (rights, ups)]
    candidates = np.concatenate([[ups.mean(0)], ups[seeds], *crossed])
    candidates = unit(candidates[np.linalg.norm(candidates, axis=1) > 0.05])
    x, y, z = (candidates @ axis.T for axis in (rights, ups, backs))
    x_level, y_level = (np.exp(-((axis / _LEVEL) ** 2)) for axis in (x, y))
    # A camera on its side, or one that looks straight down, is the less likely reading.
    votes = np.maximum(x_level * np.clip(0.4 + 2 * y, 0, 1), 0.45 * y_level)
    scores = votes.mean(1) + 0.01 * (y + z).mean(1)
    best: Floats = candidates[scores.argmax()]
    return best


def _stand_upright(poses: Floats, up: Floats) -> tuple[Floats, Floats]:
    """Each picture's rightward and upward axes, after the quarter turns that suit `up` best."""
    rights, ups = poses[..., 0], poses[..., 1]
    x, y = (rights @ up)[:, None], (ups @ up)[:, None]
    on_its_side = np.abs(x) > np.maximum(np.abs(y), _LEVEL)
    rights, ups = np.where(on_its_side, ups, rights), np.where(on_its_side, rights, ups)
    return rights, np.where((ups @ up)[:, None] < -_LEVEL, -ups, ups)


def _ground_normal(positions: Floats, right: Floats, held: Floats) -> Floats | None:
    """Up or down, if cameras with one heading move along level ground.

    Args:
        positions: the cameras'.
        right: their common level axis.
        held: the upward axis of their pictures.
    """
    if len(positions) < 3:
        return None
    offsets = positions - positions.mean(0)
    # Seen along the level axis, both a walk and a flight's grid are a line.
    side_view = offsets - np.outer(offsets @ right, right)
    _, (length, thickness, _), axes = np.linalg.svd(side_view, full_matrices=False)
    if length <= 0.2 * np.linalg.norm(offsets) or thickness > 0.2 * length:
        return None
    normal = unit(np.cross(axes[0], right))
    if abs(normal @ held) > _STEEP:
        return normal
    # Looking down at the ground is much like facing a wall. But an aircraft keeps its height far
    # better than a hand keeps to a plane, and a wall's pictures have +z up if the world has.
    is_flight = thickness < 0.06 * length and held[2] < math.cos(math.radians(10))
    return normal if is_flight else None
