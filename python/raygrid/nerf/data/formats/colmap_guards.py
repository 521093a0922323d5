"""Puts a COLMAP model's files in a folder from which pycolmap can safely read them.

pycolmap 4.2 reads past the end of a truncated binary file, and then invents numbers, never returns
or runs out of memory. In text it cuts a name at a space, reads 0,5 as 0, loses the last photo if no
line follows it, and refuses a byte-order mark or a pose of NaN.
"""

import mmap
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from raygrid.nerf.data.formats.listing import check_photo_count
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.nerf.runtime.text import read_text

MAX_TEXT_BYTES = 2**32
_POINT_BYTES = 43  # Before its track.
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_NOT_FINITE = r"[-+]?(?:nan(?:\(\w*\))?|inf(?:inity)?|none|null)"
_WHOLE = r"(\d+)(?:\.0*)?"
_CAMERA = re.compile(rf"{_WHOLE}\s+(\w+)\s+{_WHOLE}\s+{_WHOLE}((?:\s+{_NUMBER})+)", re.I)
_IMAGE = re.compile(rf"{_WHOLE}((?:\s+(?:{_NUMBER}|{_NOT_FINITE})){{7}})\s+{_WHOLE}\s+(.+)", re.I)


def link_binary(cameras: Path, images: Path, folder: Path, pycolmap: Any) -> None:
    """Links to a binary model's cameras and images, if they are whole.

    Args:
        cameras: the file of cameras.
        images: the file of poses.
        folder: gets the links.
        pycolmap: the module, which knows how many parameters each camera model has.
    """
    sizes = {
        int(model): len(pycolmap.Camera.create_from_model_id(1, model, 1, 1, 1).params)
        for name, model in pycolmap.CameraModelId.__members__.items()
        if name != "INVALID"
    }

    def camera_end(data: mmap.mmap, start: int) -> int:
        if (model := struct.unpack_from("<i", data, start + 4)[0]) not in sizes:
            raise ValueError(f"this pycolmap knows no camera model number {model}")
        return start + 24 + 8 * sizes[model]

    def image_end(data: mmap.mmap, start: int) -> int:
        return _list_end(data, data.find(b"\0", start + 64) + 1 or len(data), 24)

    _record_starts(cameras, camera_end)
    check_photo_count(images, len(_record_starts(images, image_end)))
    (folder / "cameras.bin").symlink_to(cameras.absolute())
    (folder / "images.bin").symlink_to(images.absolute())


def copy_text(cameras: Path, images: Path, folder: Path) -> None:
    """Copies a text model's cameras and images, with names in URL quoting and lost poses as zeros.

    Args:
        cameras: the file of cameras.
        images: the file of poses.
        folder: gets the copies.
    """
    lenses = []
    photos: list[list[str]] = []
    for place, line in _lines(cameras):
        if not (camera := _CAMERA.fullmatch(line)):
            raise CaptureError(f"{place}: expected CAMERA_ID MODEL WIDTH HEIGHT and plain numbers")
        lenses.append(" ".join(camera.groups()).upper())
    for place, line in _lines(images):
        # Keypoints are told by their form, since an empty line of them is easily lost.
        if photos and not line.strip("0123456789+-.eE \t") and len(line.split()) % 3 == 0:
            photos[-1][1] = line
        elif image := _IMAGE.fullmatch(line):
            number, pose, lens, name = image.groups()
            pose = "0 " * 7 if "n" in pose.lower() else pose
            photos.append([f"{number} {pose} {lens} {quote(name)}", ""])
        else:
            raise CaptureError(f"{place}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
    check_photo_count(images, len(photos))
    (folder / "cameras.txt").write_text("\n".join(lenses), "utf-8")
    (folder / "images.txt").write_text("".join(f"{a}\n{b}\n" for a, b in photos), "utf-8")


def copy_points(points: Path | None, folder: Path, binary: bool, with_tracks: bool) -> None:
    """Copies a model's points, or writes a file of none, since pycolmap needs one.

    Args:
        points: the file of points, if there is one.
        folder: gets the copy.
        binary: whether the model is binary.
        with_tracks: whether to keep which keypoints see each point.
    """
    if not binary:
        lines = [line for _, line in _lines(points)] if points else []
        lines = lines if with_tracks else [" ".join([*line.split(), "0"][:8]) for line in lines]
        (folder / "points3D.txt").write_text("\n".join(lines), "utf-8")
        return
    content = bytes(8)
    if points:
        starts = _record_starts(points, lambda data, at: _list_end(data, at + _POINT_BYTES, 8))
        content = points.read_bytes()
        if not with_tracks:
            bare = (content[start : start + _POINT_BYTES] + bytes(8) for start in starts)
            content = content[:8] + b"".join(bare)
    (folder / "points3D.bin").write_bytes(content)


def _list_end(data: mmap.mmap, start: int, item_bytes: int) -> int:
    return start + 8 + item_bytes * int(struct.unpack_from("<Q", data, start)[0])


def _record_starts(path: Path, record_end: Callable[[mmap.mmap, int], int]) -> list[int]:
    """Steps over a binary file's records, and raises unless the last ends where the file does."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            starts = [8]
            for _ in range(struct.unpack_from("<Q", data)[0]):
                starts.append(record_end(data, starts[-1]))
            if starts.pop() != len(data):
                raise ValueError("its length does not match its counts")
            return starts
    except (struct.error, ValueError, OverflowError) as error:
        cause = error if isinstance(error, ValueError) else "it ends too soon"
        raise CaptureError(f"{path}: truncated, damaged or not COLMAP's: {cause}") from None
    except OSError as error:
        raise CaptureError(f"{path}: cannot read it: {error.strerror}") from error


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that holds data, after its place for messages."""
    for number, line in enumerate(read_text(path, MAX_TEXT_BYTES).splitlines(), 1):
        if (line := line.strip()) and not line.startswith("#"):
            yield f"{path}: line {number}", line
