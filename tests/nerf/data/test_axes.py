"""Poses in another convention are refused where the photos show it."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from camera_rigs import rewrite

from raygrid import nerf
from raygrid.nerf.data import matching

OPENCV = np.array([1, -1, -1, 1])
MIX_UPS = {
    "OpenCV": (lambda m: m * OPENCV, "camera-to-world matrices in OpenCV's.*second and third"),
    "inverse": (np.linalg.inv, "world-to-camera matrices in OpenGL's.*invert it$"),
    "COLMAP": (lambda m: np.linalg.inv(m * OPENCV), "world-to-camera .* OpenCV's.*invert it, then"),
    "LLFF": (
        lambda m: m[:, [1, 0, 2, 3]] * [-1, 1, 1, 1],
        r"LLFF's axes \(x down, y right, z back\).*with b, -a, c$",
    ),
}


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    scene = runpy.run_path(Path(__file__).parents[3] / "benchmarks/room_scene.py")
    room, folder = scene["Room"](torch.device("cpu")), tmp_path_factory.mktemp("rooms")
    for walk in ("outward", "sideways"):
        cameras = [scene["camera_on"](walk, index / 120, 192) for index in range(40)]
        scene["photograph"](room, cameras, folder / walk)
    return folder


@pytest.mark.parametrize(
    ("name", "mix_up"),
    [
        *((name, "OpenCV") for name in ("fox", "kitchen", "plush", "castle", "lego")),
        ("fox", "inverse"),
        ("kitchen", "COLMAP"),
        ("plush", "LLFF"),
    ],
)
def test_a_real_capture_in_another_convention_is_refused(captures, tmp_path, name, mix_up):
    change, message = MIX_UPS[mix_up]
    with pytest.raises(nerf.CaptureError, match=message):
        nerf.load_capture(rewrite(captures / name, tmp_path, lambda _, m: change(m)))


@pytest.mark.parametrize("mix_up", ["OpenCV", "inverse", "COLMAP"])
def test_cut_outs_need_no_features(small_capture, tmp_path, mix_up):
    change, message = MIX_UPS[mix_up]
    with pytest.raises(nerf.CaptureError, match=message):
        nerf.load_capture(rewrite(small_capture, tmp_path, lambda _, m: change(m)))


@pytest.mark.parametrize("walk", ["outward", "sideways"])
def test_a_room_seen_from_inside_is_sound_unless_its_axes_are_wrong(rooms, tmp_path, walk):
    assert len(nerf.load_capture(rooms / walk).frames) == 40
    with pytest.raises(nerf.CaptureError, match="OpenCV"):
        nerf.load_capture(rewrite(rooms / walk, tmp_path, lambda _, m: m * OPENCV))


@pytest.mark.parametrize("noise", [0.01, 0.05])
def test_rough_poses_are_not_taken_for_another_convention(rooms, tmp_path, noise):
    random = np.random.default_rng(0)
    rewrite(rooms / "outward", tmp_path, lambda _, m: m[:3] + random.normal(0, noise, (3, 4)))
    assert len(nerf.load_capture(tmp_path).frames) == 40


def test_a_sound_capture_has_few_photos_read(captures, monkeypatch):
    read, original = [], matching.read_thumbnail
    monkeypatch.setattr(matching, "read_thumbnail", lambda f: read.append(f) or original(f))
    nerf.load_capture(captures / "lego")
    assert 2 <= len(read) <= 6
