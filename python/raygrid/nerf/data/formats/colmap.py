"""Reads COLMAP models, binary or text, in the layouts that COLMAP and its users' scripts leave."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raygrid.nerf.data.formats.colmap_files import (
    Model,
    ModelFiles,
    find_model_files,
    import_pycolmap,
    read_model,
    silenced,
)
from raygrid.nerf.data.formats.colmap_lenses import convert_lens
from raygrid.nerf.data.formats.listing import MISSING, UNLISTED, Listing, Shot, Skipped
from raygrid.nerf.data.formats.lookup import Finder, fold, list_files
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.rendering.camera import Camera

_MODEL_FOLDERS = (".", "sparse", "colmap/sparse", "colmap", "colmap_text", "dense/sparse")
_FILE_NAMES = [f"{n}.{s}" for n in ("cameras", "images", "points3d") for s in ("bin", "txt")]
_WRAPPERS = ("sparse", "colmap", "distorted")
_MIN_POINTS_IN_VIEW = 20


def read(path: Path, finder: Finder) -> Listing | None:
    if not path.is_dir() and fold(path.name) not in _FILE_NAMES:
        return None
    candidates = _find_models(path if path.is_dir() else path.parent, finder)
    if not candidates:
        return None
    # COLMAP leaves a model for each group of photos that it could not join to the rest.
    models = [(files, read_model(files)) for files in candidates]
    files, model = max(models, key=lambda pair: len(pair[1].images))
    folder = _find_photo_folder(files.images.parent, [name for name, _ in model.images], finder)
    kind = "COLMAP binary" if files.is_binary else "COLMAP text"
    listing = Listing(kind, files.images, upright=False, points=model.points)
    add_shots(listing, model, folder, finder)
    used = {shot.photo for shot in listing.shots}
    for parent in sorted({photo.parent for photo in used}):
        unused = (photo for photo in list_files(parent) if photo not in used)
        listing.skipped.extend(Skipped(photo.name, UNLISTED) for photo in unused)
    return listing


def add_shots(listing: Listing, model: Model, folder: Path, finder: Finder) -> None:
    """Lists a model's photos, whose names are relative to `folder`."""
    masks = mask_folders(folder, finder)
    lenses: dict[int, Camera] = {}
    for name, image in model.images:
        photo = finder.find_photo(folder, name)
        if photo is None:
            listing.skipped.append(Skipped(name, MISSING))
            continue
        place = f"{listing.source}: {name} (camera {image.camera_id})"
        try:
            if image.camera_id not in lenses:
                with silenced(import_pycolmap("reading a COLMAP model")):
                    lenses[image.camera_id] = convert_lens(image.camera)
        except ValueError as error:
            raise CaptureError(f"{place}: {error}") from None
        lens = lenses[image.camera_id]
        with np.errstate(all="ignore"):  # Building the camera reports what is not finite.
            to_camera = _world_to_camera(image)
            depths = _depth_range(model.points, to_camera, lens)
        camera, mask = partial(_camera, to_camera, lens), finder.find_mask(masks, name)
        size = lens.width, lens.height
        listing.shots.append(Shot(photo, place, camera, size, "train", mask, depths))


def mask_folders(photo_folder: Path, finder: Finder) -> list[Path]:
    is_subfolder = fold(photo_folder.name).partition("_")[0] in ("images", "input")
    return finder.versions(photo_folder.parent if is_subfolder else photo_folder, "masks")


def _find_models(folder: Path, finder: Finder) -> list[ModelFiles]:
    for name in _MODEL_FOLDERS:
        parent = finder.find(folder, name)
        if parent is None or not parent.is_dir():
            continue
        if files := find_model_files(parent, finder):
            return [files]
        numbered = sorted(path for path in parent.iterdir() if path.name.isdecimal())
        if found := [files for path in numbered if (files := find_model_files(path, finder))]:
            return found
    return []


def _find_photo_folder(model_folder: Path, names: list[str], finder: Finder) -> Path:
    """The folder, at or above the model's, that has the most of its photos."""
    best, most = model_folder, 0
    for root in (model_folder, *model_folder.parents):
        for folder in (*finder.versions(root, "images"), *finder.versions(root, "input"), root):
            count = sum(finder.find_photo(folder, name) is not None for name in names)
            if count == len(names):
                return folder
            if count > most:
                best, most = folder, count
        # Further up, photos of the same names may be another capture's, or not yet undistorted.
        is_part = root == model_folder or root.name.isdecimal() or fold(root.name) in _WRAPPERS
        if most or not is_part:
            break
    return best


def _world_to_camera(image: Any) -> NDArray[np.float64]:
    pose = image.cam_from_world()
    pose.rotation.normalize()
    return np.asarray(pose.matrix())


def _camera(to_camera: NDArray[np.float64], lens: Camera, width: int, height: int) -> Camera:
    """COLMAP's cameras look along +z with +y down."""
    matrix = torch.from_numpy(to_camera)
    rotation = matrix[:, :3].T
    pose = torch.cat([rotation * rotation.new_tensor([1, -1, -1]), -rotation @ matrix[:, 3:]], 1)
    return replace(lens, camera_to_world=pose).resized(width, height)


def _depth_range(
    points: NDArray[np.float64], to_camera: NDArray[np.float64], lens: Camera
) -> tuple[float, float] | None:
    x, y, z = to_camera[:, :3] @ points.T + to_camera[:, 3:]
    in_view = (abs(x) * lens.fx < z * lens.width / 2) & (abs(y) * lens.fy < z * lens.height / 2)
    if in_view.sum() < _MIN_POINTS_IN_VIEW:
        return None
    near, far = np.quantile(z[in_view], [0.01, 0.99]).tolist()
    return near, far
