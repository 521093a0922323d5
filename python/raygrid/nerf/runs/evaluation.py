"""Opens a finished run: its field, and its scores on the test views."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from raygrid.nerf.data.capture import Capture, load_capture
from raygrid.nerf.data.photos import Frame
from raygrid.nerf.model.field import WHITE, RadianceField
from raygrid.nerf.runs.checkpoint import (
    load_checkpoint,
)
from raygrid.nerf.runs.scoring import score_field
from raygrid.nerf.runtime.devices import choose_device, explaining_memory
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.nerf.runtime.ranks import join_ranks
from raygrid.rendering.camera import Camera


def load_field(run: str | Path, device: torch.device | str | None = None) -> RadianceField:
    """The field in a run's folder or checkpoint file. The capture is not needed."""
    with explaining_memory(run, "try another --device"):
        return load_checkpoint(run, choose_device(device)).field


def evaluate(
    run: str | Path,
    capture: str | Path | None = None,
    *,
    background: Sequence[float] = WHITE,
    device: torch.device | str | None = None,
    pictures: str | Path | None = None,
    distributed: bool = False,
) -> dict[str, Any]:
    """Scores a run on the test views of its own capture, or of `capture` if that has moved.

    With `distributed`, all ranks call this, and share the views.
    """
    ranks = join_ranks(device, distributed)
    with explaining_memory(run, "try another --device"):
        checkpoint = load_checkpoint(run, ranks.device)
        record = checkpoint.record
        if capture is None and not Path(record.capture).exists():
            raise CaptureError(f"{record.capture}: the run's capture is gone; pass --capture")
        source = capture or record.capture, record.downscale, record.test_every
        loaded = ranks.from_rank(0, lambda: load_capture(*source))
        folder = None if pictures is None else Path(pictures)
        frames = _find_views(loaded, checkpoint.test_cameras)
        scores = score_field(checkpoint.field, frames, background, folder, ranks)
    return {"steps": record.steps, "held_out": record.held_out, **scores}


def _find_views(capture: Capture, cameras: Sequence[Camera]) -> list[Frame]:
    """The frames at these cameras. Splitting afresh would let training photos into the score
    once a photo has been added or lost."""
    frames = []
    candidates = [*capture.test, *capture.frames]
    for index, camera in enumerate(cameras):
        frame = next((f for f in candidates if same_pose(f.camera, camera)), None)
        if frame is None:
            raise CaptureError(
                f"{capture.path}: no photo has the pose of the run's test view {index}"
            )
        frames.append(frame)
        candidates = [other for other in candidates if other.path != frame.path]
    return frames


def same_pose(first: Camera, second: Camera) -> bool:
    # A relative tolerance would be metres wide in map coordinates.
    return torch.allclose(first.camera_to_world, second.camera_to_world, rtol=1e-12, atol=1e-6)
