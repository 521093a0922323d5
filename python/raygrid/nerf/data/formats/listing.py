"""What every format's reader gives: the photos that a capture lists, before any is opened."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raygrid.nerf.data.photos import Mask
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.rendering.camera import Camera

MAX_PHOTOS = 100_000
MAX_COORDINATE = 1e18  # Its square still fits float32.

MISSING = "listed but missing"
UNLISTED = "not in the model"
UNPLACED = "not placed by structure from motion"
UNREADABLE = "unreadable"
REPEATED = "listed again with another pose"
UNTRACKED = "without a finite pose"


class Skipped(NamedTuple):
    name: str
    reason: str


@dataclass(frozen=True)
class Shot:
    photo: Path
    place: str
    """The file and the entry that list it, for messages."""
    camera: Callable[[int, int], Camera]
    """Its camera, given the photo's real width and height. May raise `ValueError`."""
    stated_size: tuple[float, float] | None = None
    split: str = "train"
    mask: Mask | None = None
    depth_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Listing:
    format: str
    source: Path
    shots: list[Shot] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    upright: bool | None = None
    """Whether the poses are those of photos turned by their EXIF tags, if the format says."""
    points: NDArray[np.float64] | None = None
    """[N, 3]: some points of the scene."""


def check_photo_count(source: Path, count: int) -> None:
    if count > MAX_PHOTOS:
        raise CaptureError(f"{source}: {count:,} photos are beyond the limit of {MAX_PHOTOS:,}")
