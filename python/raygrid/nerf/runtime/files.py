"""Writing files so that a crash leaves the old one or the new one, whole."""

import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from raygrid.nerf.runtime.errors import RaygridError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` once it is complete."""
    with _scratch_folder(path) as folder:
        partial = folder / path.name
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask.
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    # Makes the new name outlast a power cut, where the file system can.
    with suppress(OSError), _opened(path.parent) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, which also catches a library's own temporary files. It is
    locked while in use, so one that is not was left by a killed process, and is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:48]}."
    for stale in path.parent.glob(f"{glob.escape(prefix)}*.partial"):
        with suppress(OSError), _opened(stale) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(stale)
    folder = Path(tempfile.mkdtemp(".partial", prefix, path.parent))
    try:
        with _opened(folder) as descriptor:
            with suppress(OSError):  # Where nobody can lock it, nobody removes it.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file and the cause when a write fails."""
    try:
        yield
    except OSError as error:
        place = path if ".partial" in str(error.filename) else error.filename or path
        raise RaygridError(f"{place}: cannot write there: {error.strerror or error}") from error


def claim_file(path: Path, overwrite: bool) -> None:
    """Raises before the work, rather than after it, if `path` may not or cannot be written."""
    if path.is_dir():
        raise RaygridError(f"{path}: cannot write there: it is a folder")
    if path.exists() and not overwrite:
        raise RaygridError(f"{path}: already exists; pass --overwrite or another --out")
    with writing(path), _scratch_folder(path):
        pass


def as_bytes(values: Tensor) -> Tensor:
    """Values in [0, 1] as uint8, on the CPU."""
    return values.clamp(0, 1).mul_(255).round_().to("cpu", torch.uint8)


def save_picture(path: Path, values: Tensor) -> None:
    """Writes [height, width] or [height, width, 3], in [0, 1], with 8 bits."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(as_bytes(values).numpy()).save(path, compress_level=1)
