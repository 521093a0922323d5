"""Runs COLMAP's stages on photos: features, matches, and incremental mapping.

Schönberger and Frahm, "Structure-from-Motion Revisited", CVPR 2016.
"""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from raygrid.nerf.data.formats.colmap_model import import_pycolmap, silenced
from raygrid.nerf.data.frames import fit_mask
from raygrid.nerf.data.photos import Frame, Mask, read_mask, read_photo
from raygrid.nerf.data.pictures import open_photo, read_exif, read_header
from raygrid.nerf.data.sfm.pairs import choose_pairs
from raygrid.nerf.data.sfm.stages import stage
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.rendering.camera import Camera

_LONGEST_SIDE = 2400
_DOUBLED_BELOW = 1400
"""SIFT doubles the size of a photo whose longer side is below this."""
_FEATURES = 4096
_FULL_LENS_PHOTOS = 10
"""Fewer photos than this cannot tell a camera's principal point or more than one coefficient."""
_FILM_DIAGONAL = math.hypot(36, 24)


class _Lens(NamedTuple):
    """Photos that agree in all this share a camera."""

    size: tuple[int, int]
    staged_size: tuple[int, int]
    orientation: int
    device: str
    focal_length: float | None
    """In staged pixels, if EXIF gives it."""


def solve(
    folder: Path, masks: Mapping[str, Mask | None], scratch: Path
) -> tuple[Any | None, list[str]]:
    """The largest `pycolmap.Reconstruction` of the photos named in `masks`, turned upright, if
    there is any; and the names of those that could not be read.

    Args:
        folder: the folder to which the names are relative.
        masks: each photo's name, and its mask if it has one.
        scratch: an empty folder for COLMAP's working files.
    """
    pycolmap = import_pycolmap(f"finding the poses of {folder}")
    names = list(masks)
    threads = min(torch.get_num_threads(), 16)
    lenses = _stage_photos(folder, masks, scratch, threads)
    unreadable = [name for index, name in enumerate(names) if _staged_name(index) not in lenses]
    if len(lenses) < 3:
        return None, unreadable
    with silenced(pycolmap):
        pycolmap.set_random_seed(0)
        _find_features(pycolmap, lenses, scratch, threads)
        _match(pycolmap, scratch, threads)
        model = _place(pycolmap, len(lenses), scratch, threads)
    for image in model.images.values() if model else ():
        image.camera.rescale(*lenses[image.name].size)
        image.name = os.fsencode(names[int(Path(image.name).stem)])
    return model, unreadable


def _staged_name(index: int) -> str:
    return f"{index:06d}.pgm"


def _stage_photos(
    folder: Path, masks: Mapping[str, Mask | None], scratch: Path, threads: int
) -> dict[str, _Lens]:
    """COLMAP gets upright grey copies with plain names, so it sees just what training will."""
    for name in ("images", "masks"):
        (scratch / name).mkdir()
    has_masks = any(masks.values())

    def copy(index: int, name: str) -> _Lens | None:
        try:
            header, lens = read_header(folder / name), _read_lens(folder / name)
            camera = Camera(torch.eye(4), *lens.staged_size, 1, 1, 0, 0)
            frame = Frame(folder / name, camera, header.has_alpha, lens.orientation)
            photo = Image.fromarray(read_photo(frame).numpy())
        except CaptureError:
            return None
        grey = Image.new("L", photo.size)
        grey.paste(photo.convert("L"), mask=photo if header.has_alpha else None)
        grey.save(scratch / "images" / _staged_name(index))
        if has_masks:  # COLMAP then passes over any photo that has none.
            mask = (own := masks[name]) and fit_mask(own, header, lens.orientation)
            kept = read_mask(Frame(frame.path, camera, False, mask=mask))
            white = np.ones(photo.size[::-1], bool) if kept is None else kept.numpy()
            picture = Image.fromarray(white).convert("L")
            picture.save(scratch / "masks" / f"{_staged_name(index)}.png", compress_level=1)
        return lens

    lenses, pool = {}, ThreadPoolExecutor(threads)
    try:
        with stage("reading photos", len(masks)) as show:
            for index, lens in enumerate(pool.map(copy, range(len(masks)), masks)):
                if lens is not None:
                    lenses[_staged_name(index)] = lens
                show(index + 1)
    finally:
        pool.shutdown(cancel_futures=True)
    return lenses


def _read_lens(path: Path) -> _Lens:
    header = read_header(path)
    with open_photo(path) as image:
        exif = read_exif(image)
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    size = header.size(header.orientation)
    zoom = min(_LONGEST_SIDE / max(size), 1)
    staged = max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)
    on_film = tags.get(ExifTags.Base.FocalLengthIn35mmFilm)
    known = isinstance(on_film, int) and 5 < on_film < 2000
    focal_length = math.hypot(*staged) * int(on_film or 0) / _FILM_DIAGONAL if known else None
    device = [str(tags.get(ExifTags.Base[key])) for key in ("Make", "Model", "FocalLength")]
    return _Lens(size, staged, header.orientation, " ".join(device), focal_length)


def _find_features(pycolmap: Any, lenses: dict[str, _Lens], scratch: Path, threads: int) -> None:
    groups = defaultdict(list)
    for name, lens in lenses.items():
        groups[lens].append(name)
    files = scratch / "database.db", scratch / "images"
    pycolmap.Database.open(files[0]).close()
    done, batch = 0, 4 * threads
    with stage("finding features", len(lenses)) as show:
        for lens, names in groups.items():
            reader = _reader_options(pycolmap, lens, len(names))
            if any((scratch / "masks").iterdir()):
                reader.mask_path = scratch / "masks"
            pycolmap.import_images(*files, pycolmap.CameraMode.SINGLE, names, reader)
            options = pycolmap.FeatureExtractionOptions(num_threads=threads)
            options.sift.max_num_features = _FEATURES
            options.sift.first_octave = -1 if max(lens.staged_size) < _DOUBLED_BELOW else 0
            for first in range(0, len(names), batch):
                part = names[first : first + batch]
                pycolmap.extract_features(*files, part, pycolmap.CameraMode.SINGLE, reader, options)
                done += len(part)
                show(done)


def _reader_options(pycolmap: Any, lens: _Lens, photos: int) -> Any:
    full = photos >= _FULL_LENS_PHOTOS
    reader = pycolmap.ImageReaderOptions(camera_model="OPENCV" if full else "SIMPLE_RADIAL")
    if lens.focal_length is not None:
        middle = [side / 2 for side in lens.staged_size]
        numbers = [lens.focal_length] * (1 + full) + middle + [0] * (4 if full else 1)
        reader.camera_params = ",".join(map(str, numbers))
    return reader


def _match(pycolmap: Any, scratch: Path, threads: int) -> None:
    with pycolmap.Database.open(scratch / "database.db") as database:
        images = sorted(database.read_all_images(), key=lambda image: image.name)

        def descriptors(index: int) -> torch.Tensor:
            rows = np.array(database.read_descriptors(images[index].image_id).data)
            return torch.from_numpy(rows).reshape(-1, 128)

        pairs = choose_pairs(len(images), descriptors)
    matching = pycolmap.FeatureMatchingOptions(num_threads=threads)
    pairing = pycolmap.ImportedPairingOptions(match_list_path=scratch / "pairs.txt")
    checking = pycolmap.TwoViewGeometryOptions()
    checking.ransac.random_seed = 0
    batch = 32 * threads
    with stage("matching photos", len(pairs)) as show:
        for first in range(0, len(pairs), batch):
            lines = (
                f"{images[i].name} {images[j].name}\n" for i, j in pairs[first : first + batch]
            )
            (scratch / "pairs.txt").write_text("".join(lines))
            pycolmap.match_image_pairs(scratch / "database.db", matching, pairing, checking)
            show(first + batch)


def _place(pycolmap: Any, count: int, scratch: Path, threads: int) -> Any | None:
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=threads, random_seed=0, min_model_size=3, extract_colors=False
    )
    # Fewer adjustments of the whole model along the way; the last one makes up for them.
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.4
    options.ba_global_max_refinements = 2
    options.ba_global_function_tolerance = options.ba_local_function_tolerance = 1e-6
    placed = 0
    with stage("placing photos", count) as show:

        def advance(photos: int) -> None:
            nonlocal placed
            placed += photos
            show(placed)

        (scratch / "models").mkdir()
        paths = (scratch / name for name in ("database.db", "images", "models"))
        models = pycolmap.incremental_mapping(
            *paths,
            options,
            initial_image_pair_callback=lambda: advance(2),
            next_image_callback=lambda: advance(1),
        )
        model = max(models.values(), key=lambda model: model.num_reg_images(), default=None)
        if model is None or model.num_reg_images() < 3:
            return None
        adjustment = pycolmap.BundleAdjustmentOptions(print_summary=False)
        lenses = {camera.model.name for camera in model.cameras.values()}
        adjustment.refine_principal_point = lenses == {"OPENCV"}
        adjustment.ceres.solver_options.num_threads = threads
        adjustment.ceres.solver_options.function_tolerance = 1e-7
        # pycolmap.bundle_adjustment would turn the log back on.
        config = pycolmap.BundleAdjustmentConfig()
        for number in model.reg_image_ids():
            config.add_image(number)
        config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
        pycolmap.create_default_bundle_adjuster(adjustment, config, model).solve()
        model.update_point_3d_errors()
    return model
