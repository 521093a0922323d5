"""Opens a COLMAP model through pycolmap, by way of a checked and trimmed copy.

Given the files themselves, pycolmap cuts a text model's names at a space, and on a truncated binary
one invents numbers or never returns. The copy also leaves out the keypoints, which are most of a
large model.
"""

import signal
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from raygrid._core.extras import import_extra
from raygrid.nerf.data.formats.listing import check_photo_count
from raygrid.nerf.data.formats.lookup import Finder
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.nerf.runtime.text import as_number, read_text

MAX_TEXT_BYTES = 2**32
_KEPT_POINTS = 5000
_MAX_NAME_BYTES = 4096
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class ModelFiles:
    cameras: Path
    images: Path
    points: Path | None

    @property
    def is_binary(self) -> bool:
        return self.images.suffix.lower() == ".bin"


@dataclass(frozen=True)
class Model:
    images: list[tuple[str, Any]]
    """Each photo's name and its `pycolmap.Image`."""
    reconstruction: Any
    points: NDArray[np.float64]
    """[N, 3]: an even sample."""


def import_pycolmap(purpose: str) -> Any:
    handler = signal.getsignal(signal.SIGTERM)
    pycolmap = import_extra("pycolmap", "colmap", purpose)
    # Importing it takes SIGTERM over, to print a C++ stack.
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
    return pycolmap


@contextmanager
def silenced(pycolmap: Any) -> Iterator[None]:
    """Its failures also arrive as exceptions, and its log has a line for every photo."""
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, 3
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = level


def find_model_files(folder: Path, finder: Finder) -> ModelFiles | None:
    for suffix in (".bin", ".txt"):
        cameras, images = (finder.find(folder, name + suffix) for name in ("cameras", "images"))
        if cameras and images:
            return ModelFiles(cameras, images, finder.find(folder, "points3D" + suffix))
    return None


def read_model(files: ModelFiles) -> Model:
    pycolmap = import_pycolmap(f"reading the COLMAP model in {files.images.parent}")
    models = pycolmap.CameraModelId.__members__
    with silenced(pycolmap), tempfile.TemporaryDirectory() as copy:
        sizes = {
            name: len(pycolmap.Camera.create_from_model_id(1, model, 1, 1, 1).params)
            for name, model in models.items()
            if name != "INVALID"
        }
        if files.is_binary:
            by_id = {int(models[name]): size for name, size in sizes.items()}
            cameras = _binary_records(files.cameras, lambda file: _binary_camera(file, by_id))
            images = _binary_records(files.images, _binary_image)
            points = _binary_records(files.points, _binary_point)
        else:
            cameras = _text_records(files.cameras, lambda line: _text_camera(line, sizes))
            images = _text_records(files.images, _text_image)
            points = _text_records(files.points, _text_point)
        check_photo_count(files.images, len(images))
        _check_references(files, cameras, images)
        _write_copy(Path(copy), files.is_binary, cameras, images)
        try:
            reconstruction = pycolmap.Reconstruction(copy)
        except (ValueError, RuntimeError, LookupError) as error:
            raise CaptureError(f"{files.images.parent}: COLMAP cannot read it: {error}") from None
    sample = np.array(points[:: len(points) // _KEPT_POINTS + 1], np.float64).reshape(-1, 3)
    named = [(image.name, reconstruction.image(index + 1)) for index, image in enumerate(images)]
    return Model(named, reconstruction, sample[(np.abs(sample) < 1e18).all(1)])


@dataclass(frozen=True)
class _CameraRecord:
    id: int
    content: bytes


@dataclass(frozen=True)
class _ImageRecord:
    pose: tuple[float, ...]
    camera_id: int
    name: str


def _check_references(
    files: ModelFiles, cameras: list[_CameraRecord], images: list[_ImageRecord]
) -> None:
    known = {camera.id for camera in cameras}
    if len(known) < len(cameras):
        raise CaptureError(f"{files.cameras}: two cameras have the same number")
    for image in images:
        if image.camera_id not in known:
            cause = f"has camera {image.camera_id}, which is not in {files.cameras.name}"
            raise CaptureError(f"{files.images}: {image.name} {cause}")
        if not abs(np.hypot.reduce(image.pose[:4]) - 1) < 0.01:
            raise CaptureError(f"{files.images}: {image.name}: its quaternion's length is not 1")


def _write_copy(
    folder: Path, binary: bool, cameras: list[_CameraRecord], images: list[_ImageRecord]
) -> None:
    def entry(number: int, image: _ImageRecord) -> bytes:
        values = number, *image.pose, image.camera_id
        if binary:
            return struct.pack("<I7dI", *values) + b"%d\0" % number + bytes(8)
        return f"{' '.join(map(repr, values))} {number}\n\n".encode()

    entries = [entry(index + 1, image) for index, image in enumerate(images)]
    contents = {"cameras": [c.content for c in cameras], "images": entries, "points3D": []}
    for name, records in contents.items():
        count = struct.pack("<Q", len(records)) if binary else b""
        (folder / f"{name}.{'bin' if binary else 'txt'}").write_bytes(count + b"".join(records))


def _binary_records(path: Path | None, read: Callable[[IO[bytes]], _Record]) -> list[_Record]:
    if path is None:
        return []
    try:
        with path.open("rb") as file:
            records = [read(file) for _ in range(_unpack(file, "<Q")[0])]
            if file.tell() != path.stat().st_size:
                raise ValueError("its length does not match its counts")
            return records
    except (struct.error, ValueError, OverflowError) as error:
        cause = "it ends too soon" if isinstance(error, struct.error) else error
        raise CaptureError(f"{path}: truncated, damaged or not COLMAP's: {cause}") from None
    except OSError as error:
        raise CaptureError(f"{path}: cannot read it: {error.strerror}") from error


def _unpack(file: IO[bytes], layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _binary_camera(file: IO[bytes], sizes: dict[int, int]) -> _CameraRecord:
    header = _unpack(file, "<IiQQ")
    if header[1] not in sizes:
        raise ValueError(f"this pycolmap knows no camera model number {header[1]}")
    parameters = _unpack(file, f"<{sizes[header[1]]}d")
    return _CameraRecord(header[0], struct.pack(f"<IiQQ{len(parameters)}d", *header, *parameters))


def _binary_image(file: IO[bytes]) -> _ImageRecord:
    _, *pose, camera_id = _unpack(file, "<I7dI")
    ahead = file.read(_MAX_NAME_BYTES)
    name = ahead.partition(b"\0")[0]
    file.seek(len(name) + 1 - len(ahead), 1)
    file.seek(24 * _unpack(file, "<Q")[0], 1)
    try:
        return _ImageRecord(tuple(pose), camera_id, name.decode())
    except UnicodeDecodeError:
        return _ImageRecord(tuple(pose), camera_id, name.decode("cp1252", "replace"))


def _binary_point(file: IO[bytes]) -> tuple[float, ...]:
    *position, track_length = _unpack(file, "<8x3d11xQ")
    file.seek(8 * track_length, 1)
    return tuple(position)


def _text_records(path: Path | None, read: Callable[[str], _Record | None]) -> list[_Record]:
    records = []
    for index, line in enumerate(read_text(path, MAX_TEXT_BYTES).splitlines() if path else ()):
        line = line.strip().strip("\x1a")  # Old Windows tools end a file with Ctrl-Z.
        try:
            if line and not line.startswith("#") and (record := read(line)) is not None:
                records.append(record)
        except ValueError as error:
            raise CaptureError(f"{path}: line {index + 1}: {error}") from None
    return records


def _whole(what: str, word: str) -> int:
    number = as_number(what, word)
    if not (number.is_integer() and 0 <= number < 2**32 - 1):
        raise ValueError(f"{what} has {word[:40]}, which is not a whole number below 2^32")
    return int(number)


def _text_camera(line: str, sizes: dict[str, int]) -> _CameraRecord:
    words = line.split()
    if len(words) < 4:
        raise ValueError("expected CAMERA_ID MODEL WIDTH HEIGHT and the model's parameters")
    number, width, height = (_whole("the camera", words[index]) for index in (0, 2, 3))
    model, parameters = words[1].upper(), [as_number("the lens", word) for word in words[4:]]
    if model not in sizes:
        raise ValueError(f"this pycolmap knows no camera model named {model[:40]}")
    if len(parameters) != sizes[model]:
        raise ValueError(f"{model} has {sizes[model]} parameters, not {len(parameters)}")
    content = f"{number} {model} {width} {height} {' '.join(map(repr, parameters))}\n"
    return _CameraRecord(number, content.encode())


def _text_image(line: str) -> _ImageRecord | None:
    """A line of keypoints gives nothing. It is told by its form, since empty ones get lost."""
    words = line.split(None, 9)
    if not line.strip("0123456789+-.eE \t") and len(line.split()) % 3 == 0:
        return None
    if len(words) < 10:
        raise ValueError("expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, or keypoints")
    _whole("IMAGE_ID", words[0])
    pose = tuple(as_number("the pose", word) for word in words[1:8])
    return _ImageRecord(pose, _whole("CAMERA_ID", words[8]), words[9])


def _text_point(line: str) -> tuple[float, ...]:
    words = line.split(None, 4)
    if len(words) < 4:
        raise ValueError("expected POINT3D_ID X Y Z and more")
    return tuple(as_number("the point", word) for word in words[1:4])
