"""What every format's reader gives: the photos that a capture lists, before any is opened."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from raygrid.nerf.data.photos import Cutout, DepthFile, Mask
from raygrid.nerf.data.points import PlyFile, PointCloud
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.rendering.camera import Camera

MAX_PHOTOS = 100_000
MAX_COORDINATE = 1e18  # Its square still fits float32.
STORE_NAME = "raygrid-poses"
"""The folder that keeps the poses found for bare photos or a video."""

MISSING = "listed but missing"
UNLISTED = "not in the model"
UNNAMED = "not in the transforms file"
UNSPLIT = "in none of the lists of filenames"
UNPLACED = "not placed by structure from motion"
UNREADABLE = "unreadable"
REPEATED = "listed again with another pose"
UNTRACKED = "without a finite pose"


class Skipped(NamedTuple):
    """A photo that is listed or present but is not used, and why."""

    name: str
    reason: str


@dataclass(frozen=True)
class Shot:
    """A photo that a capture lists, with what the capture says of it."""

    photo: Path
    place: str
    """The file and the entry that list it, for messages."""
    camera: Callable[[int, int], Camera]
    """Its camera, given the photo's real width and height. May raise `ValueError`."""
    stated_size: tuple[float, float] | None = None
    split: str = "train"
    mask: Mask | None = None
    depth_range: tuple[float, float] | None = None
    cutout: Cutout | None = None
    crop_radius: float | None = None
    """The radius of a fisheye's image circle, in pixels of the stated size."""
    image_id: int | None = None
    """Its number in the COLMAP model of the listing's `points`."""
    depth: DepthFile | None = None


@dataclass(frozen=True)
class Listing:
    """A capture's shots, and the photos that it leaves out."""

    format: str
    source: Path
    shots: list[Shot] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    upright: bool = False
    """Whether the poses belong to photos turned by their EXIF tags, or to the stored pixels."""
    points: PointCloud | PlyFile | None = None


def splits_of(photo: Path, lists: Mapping[str, Container[Path]], default: str) -> list[str]:
    """The splits that a photo belongs to. One that a list of training photos omits has none.

    Args:
        photo: its file.
        lists: the photos of each split that has a list.
        default: its split if no list names it, and none is of training photos.
    """
    named = [split for split, photos in lists.items() if photo in photos]
    return named if named or "train" in lists else [default]


def check_photo_count(source: Path, count: int) -> None:
    """Raises if a capture lists too many photos.

    Args:
        source: the file that lists them.
        count: how many it lists.
    """
    if count > MAX_PHOTOS:
        raise CaptureError(f"{source}: {count:,} photos are beyond the limit of {MAX_PHOTOS:,}")
