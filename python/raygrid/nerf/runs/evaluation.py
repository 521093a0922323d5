"""Opens a finished run: its field, and its scores on the test views."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raygrid.nerf.data.capture import Capture, load_capture
from raygrid.nerf.data.photos import Frame
from raygrid.nerf.model.field import WHITE, RadianceField
from raygrid.nerf.runs.checkpoint import load_checkpoint
from raygrid.nerf.runs.scoring import PICTURE_NAMES, picture_bytes, score_field
from raygrid.nerf.runtime.devices import choose_device, explaining_memory
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.nerf.runtime.outputs import claim_files
from raygrid.nerf.runtime.ranks import join_ranks
from raygrid.rendering.camera import Camera

# A relative tolerance would be metres wide in map coordinates.
_POSE_TOLERANCE = 1e-6


def load_field(run: str | Path, device: torch.device | str | None = None) -> RadianceField:
    """A run's field. The capture is not needed.

    Args:
        run: a run's folder, or its checkpoint.
        device: by default, the best one present.
    """
    with explaining_memory(run, "the field", "try another `device`"):
        return load_checkpoint(run, choose_device(device)).field


def evaluate(
    run: str | Path,
    capture: str | Path | None = None,
    *,
    background: Sequence[float] = WHITE,
    device: torch.device | str | None = None,
    pictures: str | Path | None = None,
    overwrite: bool = False,
    distributed: bool = False,
) -> dict[str, Any]:
    """Scores a run on its test views.

    Args:
        run: a run's folder, or its checkpoint.
        capture: the run's capture, if it has moved.
        background: the colour behind both photo and render.
        device: by default, the best one present.
        pictures: a folder for each view's render, photo and depth.
        overwrite: replaces such pictures that are there.
        distributed: all ranks call this, and share the views.
    """
    ranks = join_ranks(device, distributed)
    folder = None if pictures is None else Path(pictures)
    with (
        claim_files(folder, PICTURE_NAMES, overwrite, ranks) if folder else nullcontext() as output
    ):
        with explaining_memory(run, "the field", "try another `device`"):
            checkpoint = load_checkpoint(run, ranks.device)
        record = checkpoint.record
        if capture is None and not Path(record.capture).exists():
            raise CaptureError(f"{record.capture}: the run's capture is gone; pass `capture`")
        source = capture or record.capture, record.downscale, record.test_every
        loaded = ranks.from_rank(0, lambda: load_capture(*source))
        frames = _find_views(loaded, checkpoint.test_cameras)
        if output is not None:
            ranks.from_rank(0, lambda: output.require_room(picture_bytes(frames)))
        with explaining_memory(run, "test views of this size", "try another `device`"):
            scores = score_field(checkpoint.field, frames, background, output, ranks)
    return {"steps": record.steps, "held_out": record.held_out, **scores}


def _find_views(capture: Capture, cameras: Sequence[Camera]) -> list[Frame]:
    """The frames at these cameras. Splitting afresh would let training photos into the score
    once a photo has been added or lost."""
    from scipy.spatial import KDTree  # noqa: PLC0415  Slow to import.

    tested = {frame.path for frame in capture.test}
    candidates = [*capture.test, *(frame for frame in capture.frames if frame.path not in tested)]
    # Photos from a tripod share a pose, and are taken in turn.
    queues: dict[tuple[float, ...], deque[int]] = {}
    for place, frame in enumerate(candidates):
        queues.setdefault(_pose_numbers(frame.camera), deque()).append(place)
    tree, waiting, frames = KDTree(list(queues)), list(queues.values()), []
    for index, camera in enumerate(cameras):
        near = tree.query_ball_point(_pose_numbers(camera), _POSE_TOLERANCE, p=np.inf)
        queue = min((waiting[n] for n in near if waiting[n]), key=lambda q: q[0], default=None)
        if queue is None:
            raise CaptureError(
                f"{capture.path}: no photo has the pose of the run's test view {index}"
            )
        frames.append(candidates[queue.popleft()])
    return frames


def _pose_numbers(camera: Camera) -> tuple[float, ...]:
    return tuple(camera.camera_to_world[:3].flatten().tolist())


def same_pose(first: Camera, second: Camera) -> bool:
    return bool((first.camera_to_world - second.camera_to_world).abs().max() <= _POSE_TOLERANCE)
