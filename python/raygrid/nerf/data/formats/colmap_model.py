"""Opens a COLMAP model with pycolmap."""

import os
import re
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from raygrid._core.extras import import_extra
from raygrid.nerf.data.formats import colmap_guards
from raygrid.nerf.data.formats.listing import MAX_COORDINATE
from raygrid.nerf.data.formats.lookup import Finder
from raygrid.nerf.data.points import PointCloud
from raygrid.nerf.runtime.errors import CaptureError

_KEPT_POINTS = 5000
_FAILURES = ValueError, RuntimeError, LookupError
# pycolmap's errors quote the C++ check that failed.
_CAUSES = {
    "Rig with ID": "a photo's camera is not among its cameras",
    "cameras_.emplace": "two cameras have the same number",
    "Check failed: inserted": "two photos have the same number",
    "points3D_.emplace": "two points have the same number",
    "VerifyParams": "a camera has the wrong number of parameters for its model",
    "Camera model does not exist": "a camera has a model that this pycolmap does not know",
    ">> point3D_id_signed": "a line of keypoints is cut short",
    ">> point3D": "a line of points3D.txt is not POINT3D_ID X Y Z R G B ERROR and a track",
}


@dataclass(frozen=True)
class ModelFiles:
    """A model's files. Its rigs and frames add nothing to the poses in `images`."""

    cameras: Path
    images: Path
    points: Path | None

    @property
    def is_binary(self) -> bool:
        """Whether the files are binary rather than text."""
        return self.images.suffix.lower() == ".bin"


def import_pycolmap(purpose: str) -> Any:
    """The module, or an error with the command that installs it.

    Args:
        purpose: what needs it, for that error.
    """
    handler = signal.getsignal(signal.SIGTERM)
    pycolmap = import_extra("pycolmap", "colmap", purpose)
    # Importing it takes SIGTERM over, to print a C++ stack.
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
    return pycolmap


@contextmanager
def silenced(pycolmap: Any) -> Iterator[None]:
    """Turns off a log that has a line for every photo. Failures still arrive as exceptions.

    Args:
        pycolmap: the module.
    """
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, 3
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = level


def find_model_files(folder: Path, finder: Finder, suffix: str = "") -> ModelFiles | None:
    """The model in a folder, if it has one.

    Args:
        folder: where to look.
        finder: finds names in any letter case.
        suffix: ".bin" or ".txt". By default the binary model is preferred.
    """
    for ending in [suffix] if suffix else [".bin", ".txt"]:
        cameras, images = (finder.find(folder, name + ending) for name in ("cameras", "images"))
        if cameras and images:
            return ModelFiles(cameras, images, finder.find(folder, "points3D" + ending))
    return None


def read_model(files: ModelFiles) -> Any:
    """The `pycolmap.Reconstruction`, with its keypoints, points, colours and tracks.

    Tracks are dropped if they do not fit the photos, as after a script removed some of those or
    their keypoints.

    Args:
        files: the model's files.
    """
    pycolmap = import_pycolmap(f"reading the COLMAP model in {files.images.parent}")
    with silenced(pycolmap), tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if files.is_binary:
            colmap_guards.link_binary(files.cameras, files.images, folder, pycolmap)
        else:
            colmap_guards.copy_text(files.cameras, files.images, folder)
        for with_tracks in (True, False):
            colmap_guards.copy_points(files.points, folder, files.is_binary, with_tracks)
            try:
                model = pycolmap.Reconstruction(folder)
                break
            except _FAILURES as error:
                failure = str(error)
        else:
            known = (cause for check, cause in _CAUSES.items() if check in failure)
            cause = next(known, re.sub(r"^\[.*?\] ", "", failure))
            raise CaptureError(f"{files.images.parent}: COLMAP cannot read this model: {cause}")
    for image in () if files.is_binary else model.images.values():
        image.name = unquote(image.name)
    return model


def image_name(image: Any) -> str:
    """A photo's name, which may be any bytes, as a file's may.

    Args:
        image: a `pycolmap.Image`.
    """
    try:
        return str(image.name)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)


def cloud_of(model: Any, files: ModelFiles) -> PointCloud:
    """A model's points: an even sample of them, and the model itself for the rest.

    Args:
        model: a `pycolmap.Reconstruction`.
        files: its files.
    """
    numbers = sorted(model.point3D_ids())
    kept = [model.point3D(number).xyz for number in numbers[:: len(numbers) // _KEPT_POINTS + 1]]
    sample: NDArray[np.float64] = np.array(kept, np.float64).reshape(-1, 3)
    finite = sample[(np.abs(sample) < MAX_COORDINATE).all(1)]
    return PointCloud(files.points or files.images, finite, reconstruction=model)
