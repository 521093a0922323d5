"""Finds the points and depth images that a transforms file names. Training can do without them."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raygrid.nerf.cameras.transforms_keys import number
from raygrid.nerf.data.formats.lookup import Finder
from raygrid.nerf.data.photos import DepthFile
from raygrid.nerf.data.points import PlyFile
from raygrid.nerf.runtime.errors import CaptureWarning

DEPTH_KEYS = "depth_file_path", "depth_path"
_UNIT_KEYS = "depth_unit_scale_factor", "integer_depth_scale"


def find_ply(file: Path, document: Mapping[str, Any], finder: Finder) -> PlyFile | None:
    """The file that `ply_file_path` names. A missing one gets a warning.

    Args:
        file: the transforms file.
        document: its content.
        finder: finds names in any spelling.
    """
    if not (name := document.get("ply_file_path")):
        return None
    if path := finder.find_photo(file.parent, str(name)):
        return PlyFile(path, _applied_transform(document))
    message = f'{file}: going on without its "ply_file_path", {str(name)[:200]}, which is missing'
    warnings.warn(message, CaptureWarning, stacklevel=2)
    return None


def find_depths(
    file: Path, document: Mapping[str, Any], find: Callable[[str], Path | None]
) -> list[DepthFile | None]:
    """Each frame's depth image. Those that are missing share a warning.

    Args:
        file: the transforms file.
        document: its content.
        find: gives the file that a name means, if it exists.
    """
    depths, missing = [], []
    is_off = document.get("enable_depth_loading") is False
    for entry in document["frames"]:
        name = None if is_off else next(filter(None, map(entry.get, DEPTH_KEYS)), None)
        path = find(str(name)) if name else None
        depths.append(DepthFile(path, _unit(entry) or _unit(document)) if path else None)
        if name and not path:
            missing.append(str(name)[:200])
    if missing:
        count = f"{len(missing)} missing depth image{'s' * (len(missing) > 1)}"
        examples = ", ".join(missing[:3]) + ", ..." * (len(missing) > 3)
        warnings.warn(f"{file}: going on without {count}: {examples}", CaptureWarning, stacklevel=2)
    return depths


def _unit(values: Mapping[str, Any]) -> float | None:
    """A unit that makes no sense is passed over, since the scale is measured anyway."""
    try:
        units = [number(values, key) for key in _UNIT_KEYS]
    except ValueError:
        return None
    return next((unit for unit in units if 1e-12 < unit < 1e12), None)


def _applied_transform(document: Mapping[str, Any]) -> NDArray[np.float64] | None:
    try:
        matrix = np.array(document["applied_transform"], np.float64)[:3].reshape(3, 4)
    except (LookupError, ValueError, TypeError):
        return None
    return matrix if np.isfinite(matrix).all() else None
