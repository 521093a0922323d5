"""Whatever is done to a capture's files, it loads as sound cameras or is refused by name."""

import io
import json
import warnings
from contextlib import contextmanager

import pytest
from capture_files import FORMATS, assert_cameras, pattern, write_capture, write_transforms
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from raygrid import nerf
from raygrid.nerf.data.bounds import fit_space

FILES = [
    ("transforms", "transforms.json"),
    ("LLFF", "poses_bounds.npy"),
    *[("COLMAP binary", f"sparse/0/{name}.bin") for name in ("cameras", "images", "points3D")],
    *[("COLMAP text", f"sparse/0/{name}.txt") for name in ("cameras", "images", "points3D")],
]
INSERTS = st.binary(max_size=4) | st.sampled_from(
    [
        b"\xff" * 8,
        bytes(8),
        b"nan",
        b"1e999",
        b"1e-320",
        b"-",
        b"9" * 30,
        b"\n",
        b" ",
        b"\\",
        b"\xe9",
    ]
)
SPLICES = st.lists(
    st.tuples(st.integers(0, 10**6), st.sampled_from([None, None, 0, 1, 7, 10**6]), INSERTS),
    min_size=1,
    max_size=3,
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)
KEYS = st.sampled_from(
    [
        *("file_path", "mask_path", "transform_matrix", "train_filenames", "test_filenames"),
        *("w", "h", "fl_x", "fl_y", "cx", "cy", "camera_angle_x"),
        *("k1", "k4", "p2", "camera_model", "is_fisheye", "x_fov", "fisheye_crop_radius"),
        *("transform_matrix_start", "n_frames", "sharpness_discard_threshold", "sharpness"),
    ]
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_capture(tmp_path_factory.mktemp("mutated"), kind) for kind in FORMATS}


@contextmanager
def restoring(file):
    content = file.read_bytes()
    try:
        yield content
    finally:
        file.write_bytes(content)


def spliced(content, splices):
    """Each splice removes some bytes, or with None as many as it inserts."""
    for place, removed, inserted in splices:
        start = place * 7919 % (len(content) + 1)
        content = (
            content[:start]
            + inserted
            + content[start + (len(inserted) if removed is None else removed) :]
        )
    return content


def check_loads_or_is_refused(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("ignore", UserWarning)
        try:
            capture = nerf.load_capture(folder)
            space = fit_space(nerf.PhotoSet(capture.frames))
        except nerf.CaptureError as error:
            refusal = str(error)
        else:
            refusal = None
    if refusal is not None:
        assert refusal.startswith(str(folder))
        return
    assert capture.train
    assert capture.test
    assert 0 < space.scale < 1e30


@pytest.mark.parametrize(("kind", "name"), FILES)
@settings(max_examples=40)
@given(splices=SPLICES)
def test_changed_bytes_in_the_poses(folders, kind, name, splices):
    file = folders[kind] / name
    with restoring(file) as content:
        file.write_bytes(spliced(content, splices))
        check_loads_or_is_refused(folders[kind])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@settings(max_examples=40)
@given(splices=SPLICES)
def test_changed_bytes_in_a_photo(folders, kind, splices):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    pattern(12, 16).save(buffer, kind, exif=exif)
    file = folders["transforms"] / "images/b.png"
    with restoring(file):
        file.write_bytes(spliced(buffer.getvalue(), splices))
        check_loads_or_is_refused(folders["transforms"])


@settings(max_examples=50)
@given(
    shared=st.dictionaries(KEYS, VALUES, max_size=2), own=st.dictionaries(KEYS, VALUES, max_size=2)
)
def test_changed_values(folders, shared, own):
    folder = folders["transforms"]
    with restoring(folder / "transforms.json"):
        write_transforms(folder, own={"b.png": own}, **shared)
        check_loads_or_is_refused(folder)


@settings(max_examples=40)
@given(
    random=st.randoms(use_true_random=True),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", " // a note\n"]),
)
def test_other_spellings_of_the_same_capture(folders, random, encoding, line_end):
    def respelled(value):
        if isinstance(value, dict):
            return {k: respelled(v) for k, v in random.sample(list(value.items()), len(value))}
        if isinstance(value, list):
            return [respelled(item) for item in value]
        if isinstance(value, str):
            path = random.choice([value, value.upper(), value.removesuffix(".png"), f"./{value}"])
            return path.replace("/", random.choice(["/", "//", "\\"]))
        return random.choice([value, float(value), str(value), f" {value:.17E}"])

    file = folders["transforms"] / "transforms.json"
    with restoring(file) as content:
        document = respelled(json.loads(content))
        random.shuffle(document["frames"])
        file.write_bytes(json.dumps(document, indent=1).replace("\n", line_end).encode(encoding))
        assert_cameras(nerf.load_capture(folders["transforms"]))
