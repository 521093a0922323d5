"""Reads transforms.json files, as Blender scripts, instant-ngp and nerfstudio write them."""

import math
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raygrid.camera import Camera
from raygrid.nerf.errors import CaptureError
from raygrid.nerf.formats.listing import MISSING, Listing, Shot, Skipped, check_photo_count
from raygrid.nerf.formats.lookup import Finder, fold, list_files
from raygrid.nerf.formats.text import as_number, read_json
from raygrid.nerf.photos import Mask

_SPLITS = "train", "val", "test"
_PINHOLES = (
    "OPENCV",
    "FULL_OPENCV",
    "PINHOLE",
    "SIMPLE_PINHOLE",
    "SIMPLE_RADIAL",
    "RADIAL",
    "PERSPECTIVE",
)
_FISHEYES = ("OPENCV_FISHEYE", "RADIAL_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "FISHEYE")
_LISTED_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")
_OTHER_LENS_FLAGS = ("latlong", "equirectangular", "orthographic", "ftheta_p0")


def read(path: Path, finder: Finder) -> Listing | None:
    files = _find_files(path, finder)
    return read_files(files, finder) if files else None


def read_files(files: dict[str, Path], finder: Finder) -> Listing:
    """`files` has the file of the split "train", and perhaps those of "val" and "test"."""
    documents = {split: read_json(file) for split, file in files.items()}
    listing = Listing(_dialect(documents["train"], len(files) > 1), files["train"])
    for split, file in files.items():
        document = documents[split]
        entries = document.get("frames") if isinstance(document, dict) else None
        if not isinstance(entries, list):
            raise CaptureError(f'{file}: expected an object with a list of "frames"')
        check_photo_count(file, len(listing.shots) + len(entries))
        _add_frames(listing, file, document, split, finder)
    return listing


def _find_files(path: Path, finder: Finder) -> dict[str, Path]:
    if not path.is_dir() and fold(path.name) != "transforms_train.json":
        return {"train": path}
    folder = path if path.is_dir() else path.parent
    found = {split: finder.find(folder, f"transforms_{split}.json") for split in _SPLITS}
    if found["train"]:
        return {split: file for split, file in found.items() if file}
    if file := finder.find(folder, "transforms.json"):
        return {"train": file}
    others = [f for f in list_files(folder, [".json"]) if fold(f.name).startswith("transforms")]
    if len(others) > 1:
        raise CaptureError(f"{folder}: has {others[0].name} and {others[1].name}; name one of them")
    return {"train": others[0]} if others else {}


def _dialect(document: Any, has_splits: bool) -> str:
    keys = set(document) if isinstance(document, dict) else set()
    if keys & {"camera_model", "applied_transform"}:
        return "nerfstudio"
    if "aabb_scale" in keys:
        return "instant-ngp"
    is_blender = has_splits or keys == {"camera_angle_x", "frames"}
    return "Blender" if is_blender else "transforms"


def _add_frames(
    listing: Listing, file: Path, document: dict[str, Any], split: str, finder: Finder
) -> None:
    named_splits = _named_splits(file, document, finder)
    for index, entry in enumerate(document["frames"]):
        name = entry.get("file_path") if isinstance(entry, dict) else None
        if not isinstance(name, str) or not name.strip():
            raise CaptureError(f'{file}: frame {index} has no "file_path"')
        photo = _find_picture(file.parent, name, finder)
        if photo is None:
            listing.skipped.append(Skipped(name, MISSING))
            continue
        own_splits = [key for key, photos in named_splits.items() if photo in photos]
        if not own_splits and "train" in named_splits:
            listing.skipped.append(Skipped(name, "in none of the lists of filenames"))
            continue
        place, values = f"{file}: frame {index} ({name})", _frame_values(entry, document)
        try:
            size, mask = _stated_size(values), _find_mask(file.parent, entry, photo, finder)
        except ValueError as error:
            raise CaptureError(f"{place}: {error}") from None
        camera = partial(read_camera, entry, document)
        listing.shots.extend(
            Shot(photo, place, camera, size, own, mask) for own in own_splits or [split]
        )


def _named_splits(file: Path, document: dict[str, Any], finder: Finder) -> dict[str, set[Path]]:
    """nerfstudio's `train_filenames` and the like."""
    splits = {}
    for split in _SPLITS:
        if not (names := document.get(f"{split}_filenames")):
            continue
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise CaptureError(f'{file}: "{split}_filenames" must be a list of paths')
        check_photo_count(file, len(names))
        photos = (_find_picture(file.parent, name, finder) for name in names)
        splits[split] = {photo for photo in photos if photo}
    return splits


def _find_picture(folder: Path, name: str, finder: Finder) -> Path | None:
    """People often keep only nerfstudio's reduced copies, in `images_2` and so on."""
    if picture := finder.find_photo(folder, name):
        return picture
    top, _, rest = name.strip().replace("\\", "/").removeprefix("./").partition("/")
    copies = (finder.find_photo(copy, rest) for copy in finder.versions(folder, top))
    return next(filter(None, copies), None)


def _find_mask(folder: Path, entry: dict[str, Any], photo: Path, finder: Finder) -> Mask | None:
    if not (name := entry.get("mask_path")):
        moving = finder.find(photo.parent, f"dynamic_mask_{photo.stem}.png")  # instant-ngp's
        return Mask(moving, inverted=True) if moving else None
    path = _find_picture(folder, name, finder) if isinstance(name, str) else None
    if path is None:
        raise ValueError(f'its "mask_path", {str(name)[:200]}, is missing')
    return Mask(path)


def _frame_values(entry: dict[str, Any], document: dict[str, Any]) -> Mapping[str, Any]:
    """A frame's own values override the file's, in whichever form each gives the lens."""
    own = {key: value for key, value in entry.items() if value is not None}
    overridden = {f"fl_{axis}": None for axis in "xy" if f"camera_angle_{axis}" in own}
    if not own.keys().isdisjoint(_LISTED_COEFFICIENTS):
        overridden["distortion_params"] = None
    return ChainMap(own, overridden, document)


def _number(values: Mapping[str, Any], key: str, default: float = 0.0) -> float:
    return default if values.get(key) is None else as_number(f'"{key}"', values[key])


def _is_set(values: Mapping[str, Any], key: str) -> bool:
    value = values.get(key)
    return (
        value.strip().lower() not in ("", "0", "false") if isinstance(value, str) else bool(value)
    )


def _stated_size(values: Mapping[str, Any]) -> tuple[float, float] | None:
    size = _number(values, "w", math.inf), _number(values, "h", math.inf)
    if min(size) < 1:
        raise ValueError('"w" and "h" must be at least 1')
    return size if max(size) < math.inf else None


def _pose(values: Mapping[str, Any]) -> torch.Tensor:
    rows = values.get("transform_matrix")
    is_matrix = isinstance(rows, list) and all(isinstance(r, list) and len(r) == 4 for r in rows)
    if rows is None or not is_matrix or len(rows) not in (3, 4):
        raise ValueError('"transform_matrix" must be 3 or 4 rows of 4 numbers')
    numbers = [[as_number('the pose, "transform_matrix",', v) for v in row] for row in rows]
    if any(abs(number) > 1e-4 for row in numbers[3:] for number in row[:3]):
        raise ValueError('the last row of "transform_matrix" is not 0 0 0 1; is it transposed?')
    return torch.tensor(numbers, dtype=torch.float64)


def _distortion(values: Mapping[str, Any]) -> tuple[tuple[float, ...], bool]:
    """The coefficients, and whether they are a fisheye's."""
    model = str(values.get("camera_model") or "OPENCV").strip().upper()
    fisheye = model in _FISHEYES or _is_set(values, "is_fisheye")
    others = [key for key in _OTHER_LENS_FLAGS if _is_set(values, key)]
    if model in _PINHOLES + _FISHEYES and (listed := values.get("distortion_params")) is not None:
        if not isinstance(listed, list) or len(listed) != len(_LISTED_COEFFICIENTS):
            raise ValueError(f'"distortion_params" must list {", ".join(_LISTED_COEFFICIENTS)}')
        values = dict(zip(_LISTED_COEFFICIENTS, listed, strict=True))
    # Tools disagree on whether a pinhole's k4 multiplies or divides.
    others += [key for key in ("k4", "k5", "k6")[fisheye:] if _number(values, key) != 0]
    if model not in _PINHOLES + _FISHEYES or others:
        lens = others[0] if others else model[:40]
        raise ValueError(
            f"the lens ({lens}) is not supported; pinhole, OpenCV and fisheye ones are"
        )
    keys = ("k1", "k2", "p1", "p2", "k3", "k4")[: 5 + fisheye]
    return tuple(_number(values, key) for key in keys), fisheye


def _focal_length(values: Mapping[str, Any], axis: str, side: float) -> float | None:
    if values.get(f"fl_{axis}") is not None:
        return _number(values, f"fl_{axis}")
    if values.get(f"camera_angle_{axis}") is None:
        return None
    angle = _number(values, f"camera_angle_{axis}")
    if not 1e-30 < angle < math.pi:
        raise ValueError(f'"camera_angle_{axis}" is in radians, from 0 to pi, not {angle}')
    return side / 2 / math.tan(angle / 2)


def read_camera(entry: dict[str, Any], document: dict[str, Any], width: int, height: int) -> Camera:
    """A frame's camera, scaled from the stated size to this one. May raise `ValueError`."""
    values = _frame_values(entry, document)
    distortion, fisheye = _distortion(values)
    y = height / _number(values, "h", height)
    x = width / _number(values, "w", width / y)
    y = y if values.get("h") is not None else x
    stated_width, stated_height = _number(values, "w", width / x), _number(values, "h", height / y)
    fx, fy = _focal_length(values, "x", stated_width), _focal_length(values, "y", stated_height)
    fx, fy = fy if fx is None else fx, fx if fy is None else fy
    if fx is None or fy is None:
        raise ValueError('there is no focal length: give "fl_x" or "camera_angle_x"')
    cx, cy = _number(values, "cx", stated_width / 2), _number(values, "cy", stated_height / 2)
    return Camera(_pose(values), width, height, fx * x, fy * y, cx * x, cy * y, distortion, fisheye)
