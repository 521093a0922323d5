"""Finds a capture's frames and splits them into training and test views."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raygrid.nerf.data.formats import read_listing
from raygrid.nerf.data.formats.listing import (
    MISSING,
    REPEATED,
    UNPLACED,
    UNREADABLE,
    UNTRACKED,
    Skipped,
)
from raygrid.nerf.data.frames import make_frames
from raygrid.nerf.data.photos import Frame
from raygrid.nerf.runtime.errors import CaptureError, CaptureWarning

_WARNINGS = {
    MISSING: "listed {photos} missing",
    REPEATED: "{photos} listed again with another pose, and keeping the first",
    UNREADABLE: "{photos} unreadable",
    UNTRACKED: "{photos} without a finite pose, as where tracking was lost",
    UNPLACED: "{photos} not placed by structure from motion",
}


@dataclass(frozen=True)
class Capture:
    path: Path
    frames: list[Frame]
    """Every usable photo, sorted by path."""
    train: list[Frame]
    test: list[Frame]
    """Training views, if none were held out."""
    downscale: int = 1
    test_every: int = 8
    format: str = "transforms"
    source: Path | None = None
    """The file that holds the poses."""
    skipped: Sequence[Skipped] = ()
    points: NDArray[np.float64] | None = field(default=None, compare=False, repr=False)
    """[N, 3]: a sample of the scene's points, if the format has them."""

    @property
    def held_out(self) -> bool:
        return not {f.path for f in self.test} & {f.path for f in self.train}


def load_capture(path: str | Path, downscale: int = 1, test_every: int = 8) -> Capture:
    """Reads a capture's folder, its file of poses, or a video. The format is detected.

    If there are poses, only the photos' headers are read. If not, structure from motion finds them
    the first time. Skipped photos get one `CaptureWarning` for each reason.

    Args:
        downscale: divides each photo's width and height.
        test_every: if the capture names no test or validation views, every this-many-th photo by
            path, from the first, is held out. Zero holds out none.
    """
    if downscale < 1:
        raise ValueError(f"downscale must be at least 1, not {downscale}")
    if test_every < 0 or test_every == 1:
        raise ValueError(f"test_every must be 0 or at least 2, not {test_every}")
    path = Path(os.path.abspath(path))
    listing = read_listing(path)
    splits, skipped = make_frames(listing)
    if "train" not in splits:
        missing = [name for name, reason in skipped if reason == MISSING]
        cause = f"none of its photos exist, such as {missing[0]}" if missing else "it has no frames"
        raise CaptureError(f"{listing.source}: {cause}{' to train on' if splits else ''}")
    _warn_of(skipped, path)
    for frames in splits.values():
        frames[:] = [replace(frame, camera=frame.camera.downscaled(downscale)) for frame in frames]
    train, test = splits["train"], splits.get("test") or splits.get("val")
    if not test:
        test = train[:: test_every or 8]
        if test_every > 0 and len(train) > 1:
            train = [frame for index, frame in enumerate(train) if index % test_every != 0]
    by_path = {str(frame.path): frame for frames in splits.values() for frame in frames}
    frames = [by_path[name] for name in sorted(by_path)]
    found = listing.format, listing.source, tuple(skipped), listing.points
    return Capture(path, frames, train, test, downscale, test_every, *found)


def _warn_of(skipped: Sequence[Skipped], path: Path) -> None:
    for reason, wording in _WARNINGS.items():
        if names := [skip.name for skip in skipped if skip.reason == reason]:
            what = wording.format(photos="photo that is" if len(names) == 1 else "photos that are")
            examples = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            message = f"{path}: skipping {len(names)} {what}: {examples}"
            warnings.warn(message, CaptureWarning, stacklevel=3)
