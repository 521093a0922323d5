"""Reads transforms.json files, as Blender scripts, instant-ngp and nerfstudio write them."""

from functools import partial
from pathlib import Path
from typing import Any

from raygrid.nerf.cameras.transforms_keys import frame_values, read_camera, stated_size
from raygrid.nerf.data.formats.listing import MISSING, Listing, Shot, Skipped, check_photo_count
from raygrid.nerf.data.formats.lookup import Finder, fold, list_files
from raygrid.nerf.data.photos import Mask
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.nerf.runtime.text import read_json

_SPLITS = "train", "val", "test"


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
        place, values = f"{file}: frame {index} ({name})", frame_values(entry, document)
        try:
            size, mask = stated_size(values), _find_mask(file.parent, entry, photo, finder)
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
