"""Writes one small capture in each format, as the format's own tools would."""

import json
import math

import numpy as np
import pycolmap
import torch
from PIL import ExifTags, Image, ImageOps

from raygrid import Camera
from raygrid.nerf.cameras.views import look_at

WIDTH, HEIGHT, FOCAL = 16, 12, 20.0
NAMES = "a.png", "b.png", "c.png"
FORMATS = "transforms", "COLMAP binary", "COLMAP text", "LLFF"
UP = torch.tensor([0.0, 0, 1], dtype=torch.float64)


def cameras(count=3):
    angles = [0.3 * index for index in range(count)]
    positions = [UP.new_tensor([4 * math.cos(a), 4 * math.sin(a), 1 + a / count]) for a in angles]
    lens = WIDTH, HEIGHT, FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2
    return [Camera(look_at(position, 0 * UP, UP), *lens) for position in positions]


def pattern(width=WIDTH, height=HEIGHT):
    """No turn or flip leaves it the same."""
    rows, columns = np.indices((height, width), np.uint8)
    return Image.fromarray(np.stack([columns * 10, rows * 10, 0 * rows], -1))


def write_photos(folder, names=NAMES, size=(WIDTH, HEIGHT)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pattern(*size).save(folder / name, "PNG")


def write_colmap(folder, names=NAMES, binary=True, lenses=None):
    """`lenses` has each photo's model, width, height and parameters."""
    model = pycolmap.Reconstruction()
    lenses = lenses or [("SIMPLE_PINHOLE", WIDTH, HEIGHT, [FOCAL, 8, 6])] * len(names)
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (30, 3))
    for number, (name, camera, lens) in enumerate(
        zip(names, cameras(len(names)), lenses, strict=True), 1
    ):
        fields = dict(zip(("model", "width", "height", "params"), lens, strict=True))
        model.add_camera_with_trivial_rig(pycolmap.Camera(camera_id=number, **fields))
        pose = np.linalg.inv(camera.camera_to_world.numpy() * (1, -1, -1, 1))[:3]
        image = pycolmap.Image(name, np.ones((2, 2)), camera_id=number, image_id=number)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pose))
    for index, point in enumerate(points):
        seen_in = [pycolmap.TrackElement(1, index)] if index < 2 else []
        model.add_point3D(point, pycolmap.Track(seen_in))
    folder.mkdir(parents=True, exist_ok=True)
    (model.write_binary if binary else model.write_text)(folder)
    return model


def write_llff(folder, count=3):
    rows = []
    for camera in cameras(count):
        right, up, back, position = camera.camera_to_world[:3].numpy().T
        matrix = np.stack([-up, right, back, position, [HEIGHT, WIDTH, FOCAL]], 1)
        rows.append([*matrix.ravel(), 3, 6])
    np.save(folder / "poses_bounds.npy", rows)


def write_transforms(folder, names=NAMES, own=None, **shared):
    frames = [
        {"file_path": f"images/{name}", "transform_matrix": camera.camera_to_world.tolist()}
        | (own or {}).get(name, {})
        for name, camera in zip(names, cameras(len(names)), strict=True)
    ]
    document = {"fl_x": FOCAL, "w": WIDTH, "h": HEIGHT, **shared, "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(document, indent=1))


def write_capture(folder, kind, names=NAMES):
    write_photos(folder / "images", names)
    if kind == "transforms":
        write_transforms(folder, names)
    elif kind == "LLFF":
        write_llff(folder, len(names))
    else:
        write_colmap(folder / "sparse/0", names, binary=kind == "COLMAP binary")
    return folder


def assert_cameras(capture, count=3, zoom=1.0):
    assert len(capture.frames) == count
    for frame, camera in zip(capture.frames, cameras(count), strict=True):
        torch.testing.assert_close(frame.camera.camera_to_world, camera.camera_to_world)
        assert (frame.camera.width, frame.camera.height) == (WIDTH * zoom, HEIGHT * zoom)
        assert np.allclose(frame.camera.lens(), np.array(camera.lens()) * zoom)


def tagged(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def save_turned(image, path, orientation, **options):
    """As a phone would: the tag turns the stored pixels back to `image`."""
    undone = image.copy()
    undone.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(undone)))
    stored.save(path, exif=tagged(orientation).tobytes(), **options)
