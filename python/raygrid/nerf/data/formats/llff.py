"""Reads LLFF's poses_bounds.npy: a row for each photo, in the order of their names."""

from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from numpy.typing import NDArray

from raygrid.nerf.cameras.tracking import is_lost
from raygrid.nerf.data.formats.listing import UNTRACKED, Listing, Shot, Skipped, check_photo_count
from raygrid.nerf.data.formats.lookup import Finder
from raygrid.nerf.data.formats.sidecars import find_mask, list_photos
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.rendering.camera import Camera


def read(path: Path, finder: Finder) -> Listing | None:
    """The LLFF capture at `path`, if it is one.

    Args:
        path: a capture's folder or file.
        finder: finds names in any spelling.
    """
    file = finder.find(path, "poses_bounds.npy") if path.is_dir() else path
    if file is None or file.suffix.lower() != ".npy":
        return None
    rows = _read_rows(file)
    listing = Listing("LLFF", file)
    masks = finder.versions(file.parent, "masks")
    photos = _find_photos(file, len(rows), finder)
    for index, (row, photo) in enumerate(zip(rows, photos, strict=True)):
        matrix = row[:15].reshape(3, 5)
        if is_lost(matrix[:, :3], matrix[:, 3]):
            listing.skipped.append(Skipped(photo.name, UNTRACKED))
            continue
        place = f"{file}: row {index} ({photo.name})"
        height, width, _, near, far = row[[4, 9, 14, 15, 16]].tolist()
        if not np.isfinite(row[:15]).all() or min(width, height) < 1:
            raise CaptureError(f"{place}: it has a number that is not finite, or a size below 1")
        depths = (near, far) if 0 < near <= far < np.inf else None
        camera, mask = partial(_camera, row), find_mask(photo, finder, masks, photo.name)
        listing.shots.append(Shot(photo, place, camera, (width, height), "train", mask, depths))
    return listing


def _read_rows(file: Path) -> NDArray[np.float64]:
    try:
        # Mapped, so that a header cannot ask for more memory than the file has.
        rows = np.lib.format.open_memmap(file, "r")
    except OSError as error:
        raise CaptureError(f"{file}: {error.strerror}") from error
    except (ValueError, EOFError, SyntaxError, TokenError, TypeError, OverflowError) as error:
        raise CaptureError(f"{file}: not a whole NumPy array of numbers: {error}") from None
    if rows.ndim != 2 or rows.shape[1] != 17 or rows.dtype.kind not in "fiu":
        found = f"{rows.dtype} of shape {list(rows.shape)}"
        raise CaptureError(f"{file}: expected 17 numbers for each photo, not {found}")
    check_photo_count(file, len(rows))
    return np.array(rows, np.float64)


def _find_photos(file: Path, count: int, finder: Finder) -> list[Path]:
    """The largest whole set. Rows have no names, so a set with one photo lost is of no use."""
    counts = []
    for folder in (*finder.versions(file.parent, "images"), file.parent):
        photos = list_photos(folder)
        if len(photos) == count:
            return photos
        counts += [f"{folder.name} has {len(photos)} photos"] if photos else []
    found = " and ".join(counts) or "there are no photos in a folder named images"
    raise CaptureError(f"{file}: it has {count} poses, one for each photo by name, but {found}")


def _camera(row: NDArray[np.float64], width: int, height: int) -> Camera:
    down, right, back, position, (stated_height, stated_width, focal) = row[:15].reshape(3, 5).T
    pose = torch.from_numpy(np.stack([right, -down, back, position], 1))
    fx, fy = (
        float(focal) * width / float(stated_width),
        float(focal) * height / float(stated_height),
    )
    return Camera(pose, width, height, fx, fy, width / 2, height / 2)
