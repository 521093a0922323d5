"""The formats of capture. Each module's `read` gives a `Listing`, or None for another format."""

from pathlib import Path

from raygrid.nerf.data.formats import colmap, llff, transforms, unposed
from raygrid.nerf.data.formats.listing import UNTRACKED, Listing
from raygrid.nerf.data.formats.lookup import Finder
from raygrid.nerf.data.pictures import SUFFIXES
from raygrid.nerf.runtime.errors import CaptureError


def read_listing(path: Path) -> Listing:
    """What a capture lists, in whichever format it has.

    Args:
        path: its folder, its file of poses, or a video.
    """
    listing = _detect(path)
    lost = sum(skip.reason == UNTRACKED for skip in listing.skipped)
    if lost and not listing.shots:
        raise CaptureError(f"{listing.source}: none of its {lost} photos has a finite pose")
    return listing


def _detect(path: Path) -> Listing:
    if not path.exists():
        raise CaptureError(f"{path}: no such folder or file")
    finder = Finder()
    if not path.is_dir():
        if path.suffix.lower() in SUFFIXES:
            raise CaptureError(f"{path}: this is one photo; name the folder that holds them all")
        # A file of any other name is taken for JSON.
        readers = colmap.read, llff.read, unposed.read, transforms.read
        return next(filter(None, (read(path, finder) for read in readers)))
    without_photos = None
    for read in (transforms.read, colmap.read, llff.read):
        # A folder often has several formats, and only the reduced photos that one of them can use.
        listing = read(path, finder)
        if listing and listing.shots:
            return listing
        without_photos = without_photos or listing
    if listing := without_photos or unposed.read(path, finder):
        return listing
    others = "a COLMAP model, poses_bounds.npy, photos or a video"
    raise CaptureError(f"{path}: found no transforms.json, and none of {others}")
