"""Writes one small capture in each format, as the format's own tools would."""

import json
import math
import subprocess

import imageio_ffmpeg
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
        model.add_point3D(point, pycolmap.Track(seen_in), np.uint8([index, 20, 30]))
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


# Linear sRGB in other primaries, from Report ITU-R BT.2087 and SMPTE EG 432-1.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
LUMA = {"smpte170m": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020nc": (0.2627, 0.0593)}
# Each kind's matrix, primaries, transfer curve and range, in ffmpeg's words.
VIDEO_KINDS = {
    "HLG": ("bt2020nc", "bt2020", "arib-std-b67", "tv"),
    "PQ": ("bt2020nc", "bt2020", "smpte2084", "tv"),
    "BT.2020": ("bt2020nc", "bt2020", "bt2020-10", "tv"),
    "P3": ("bt709", "smpte432", "bt709", "pc"),
    "709": ("bt709", "bt709", "bt709", "tv"),
    "709, full range": ("bt709", "bt709", "bt709", "pc"),
    "601": ("smpte170m", "smpte170m", "smpte170m", "tv"),
}


def light_of(colour):
    value = np.array(colour) / 255
    return np.where(value > 0.04045, ((value + 0.055) / 1.055) ** 2.4, value / 12.92)


def signal_of(light, primaries, transfer):
    """Linear sRGB as a signal from 0 to 1, by the formulas of BT.2100. White is 203 nits."""
    light = {"bt2020": TO_BT2020, "smpte432": TO_P3}.get(primaries, np.eye(3)) @ light
    if transfer == "smpte2084":
        power = (light * 203 / 10000) ** (2610 / 16384)
        return ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)
    if transfer == "arib-std-b67":
        scene = light * 0.203 * (light @ (0.2627, 0.678, 0.0593) * 0.203) ** (-1 / 6)
        high = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        return np.where(scene > 1 / 12, high, np.sqrt(3 * scene))
    return np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)


def write_tagged_video(path, colours, kind, size=(64, 48), with_tags=True):
    """A lossless 10-bit video with one plain frame of each sRGB colour."""
    matrix, primaries, transfer, span = VIDEO_KINDS[kind]
    (red, blue), content = LUMA[matrix], b""
    for colour in colours:
        signal = signal_of(light_of(colour), primaries, transfer)
        luma = signal @ (red, 1 - red - blue, blue)
        values = np.array(
            [luma, (signal[2] - luma) / (2 - 2 * blue), (signal[0] - luma) / (2 - 2 * red)]
        )
        codes = values * (876, 896, 896) + (64, 512, 512)
        codes = values * 1023 + (0, 512, 512) if span == "pc" else codes
        content += codes.round().astype("<u2").repeat(size[0] * size[1]).tobytes()
    tags = f"colorspace={matrix}:color_primaries={primaries}:color_trc={transfer}:range={span}"
    source = "-f", "rawvideo", "-pix_fmt", "yuv444p10le", "-s", "{}x{}".format(*size), "-i", "-"
    output = "-vf", f"setparams={tags}" if with_tags else "null", "-c:v", "ffv1", path
    command = imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *source, *output
    subprocess.run(command, input=content, check=True)
    return path
