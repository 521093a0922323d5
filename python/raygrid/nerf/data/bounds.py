"""Works out, from the cameras and the photos' alpha, where a scene is and how large."""

from collections.abc import Sequence

import numpy as np

from raygrid._core.threads import one_thread
from raygrid.nerf.cameras.consensus import Focus, face_one_way, find_focus, poses_of, stand_out
from raygrid.nerf.data.photos import Frame, PhotoSet
from raygrid.nerf.data.silhouette import Silhouette
from raygrid.nerf.data.visual_hull import VisualHull, choose_views
from raygrid.nerf.model.space import SceneSpace

# An unbounded scene's inner cube reaches this share of the way to the cameras, and each of the
# other levels doubles it.
_INNER_SHARE = 0.6
_UNBOUNDED_LEVELS = 5
_NEAR_MARGIN = 0.9


@one_thread()
def fit_space(photos: PhotoSet) -> SceneSpace:
    """A tight box where transparency shows an object alone; otherwise all of space, contracted.

    Args:
        photos: the training photos. A few with a wrong pose or matte do not move the result.
            Which photos are read depends on their count alone, so ranks ask for the same ones.
    """
    focus, box = focus_of(photos.frames), None
    if photos.channels == 4:
        views = [Silhouette(photos.cameras[i], photos[i]) for i in choose_views(len(photos))]
        box = VisualHull(views, focus).box
    if box is None:
        centre, levels = focus.centre, _UNBOUNDED_LEVELS
        half_size = np.full(3, _INNER_SHARE * focus.distance)
    else:
        centre, half_size, levels = box.mean(0), (box[1] - box[0]) / 2, 1
    scale = float(half_size.max())
    sides = tuple((half_size / scale).tolist())
    return SceneSpace(tuple(centre.tolist()), scale, sides, levels, focus.distance / scale)


def focus_of(frames: Sequence[Frame]) -> Focus:
    """Where the cameras of `frames` look, given the depths that the capture states."""
    ranges = [frame.depth_range for frame in frames if frame.depth_range]
    depths = np.median(ranges, 0) if ranges else None
    return find_focus(poses_of([frame.camera for frame in frames]), depths)


def clear_distance(frames: Sequence[Frame]) -> float:
    """How far ahead of the cameras a forward-facing capture says that there is nothing, or zero.
    Its views differ too little to keep that space free of floaters by themselves.

    Args:
        frames: the training views. A few that state a far shorter distance are outvoted.
    """
    nears = np.array([frame.depth_range[0] for frame in frames if frame.depth_range])
    forwards = -poses_of([frame.camera for frame in frames])[..., 2]
    if len(nears) < len(frames) or not face_one_way(forwards):
        return 0.0
    return _NEAR_MARGIN * float(nears[~stand_out(1 / np.maximum(nears, 1e-300), 2)].min())
