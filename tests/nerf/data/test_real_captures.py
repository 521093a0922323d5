import math

import pytest

from raygrid import nerf
from raygrid.nerf.data.bounds import fit_space


def test_fox(captures):
    with pytest.warns(nerf.CaptureWarning, match="missing") as caught:
        capture = nerf.load_capture(captures / "fox", downscale=8)
    assert len(caught) == 1
    assert (len(capture.train), len(capture.test)) == (43, 7)
    present = sorted((captures / "fox/images").glob("*.jpg"))
    assert [frame.path for frame in capture.test] == present[::8]
    camera = capture.frames[0].camera
    assert (camera.width, camera.height) == (135, 240)
    assert [8 * v for v in camera.lens()[:4]] == pytest.approx([1375.52, 1374.49, 554.558, 965.268])
    assert camera.distortion == (0.0578421, -0.0805099, -0.000980296, 0.00015575, 0)
    space = fit_space(nerf.PhotoSet(capture.train[::3]))
    assert space.contracted
    assert math.hypot(*space.centre) < 1


def test_lego(captures):
    capture = nerf.load_capture(captures / "lego")
    assert (len(capture.train), len(capture.test), capture.held_out) == (100, 25, True)
    assert all(frame.has_alpha for frame in capture.frames)
    assert capture.test[0].camera.lens()[:4] == pytest.approx([1111.111, 1111.111, 400, 400])
    space = fit_space(nerf.PhotoSet(capture.train[::3]))
    assert space.levels == 1
    model = (-0.6, 0.6), (-1.1, 1.1), (-0.3, 0.95)
    for centre, half, (low, high) in zip(space.centre, space.half_size, model, strict=True):
        assert -1.5 < centre - half * space.scale < low
        assert high < centre + half * space.scale < 1.5


def test_nerfstudio_capture_with_most_photos_missing(captures):
    with pytest.warns(nerf.CaptureWarning) as caught:
        capture = nerf.load_capture(captures / "nerfstudio_partial")
    points, photos = sorted((str(w.message) for w in caught), key=lambda text: "skipping" in text)
    assert "skipping 114 " in photos
    assert "sparse_pc.ply, which is missing" in points
    assert (len(capture.train), len(capture.test)) == (5, 1)
    camera = capture.frames[0].camera
    assert (camera.width, camera.height) == (1080, 1920)
    assert camera.lens()[:5] == pytest.approx(
        [1827.4656, 1835.8262, 530.5747, 736.9843, -0.0719089]
    )


def test_fern(captures):
    capture = nerf.load_capture(captures / "fern")
    assert (capture.format, len(capture.train), len(capture.test)) == ("LLFF", 17, 3)
    camera = capture.frames[0].camera
    assert (camera.width, camera.height) == (504, 378)
    assert camera.lens()[:4] == pytest.approx([407.566, 407.566, 252, 189], abs=1e-3)
    space = fit_space(nerf.PhotoSet(capture.train))
    assert space.contracted
    for frame in capture.frames:
        centre = frame.camera.position.new_tensor(space.centre)
        near, far = frame.depth_range
        assert near < (centre - frame.camera.position) @ frame.camera.forward < far
        assert frame.camera.project(centre).tolist() == pytest.approx([252, 189], abs=40)
