"""`raygrid render`: its cameras, its videos, and depth and normals."""

import json
import math
import random
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from commands import invoke, pixels, refusal, succeed
from helpers import read_video
from known_fields import (
    COLOUR,
    TRAINED,
    camera_at,
    cameras_all_around,
    in_ball,
    point,
    save_run,
    uniform_field,
)

from raygrid import Camera, nerf
from raygrid.nerf.cameras.camera_file import format_cameras
from raygrid.nerf.cameras.paths import flight_around
from raygrid.nerf.render.video import video_writer
from raygrid.nerf.runtime.files import replacing
from raygrid.nerf.runtime.outputs import Output, claim_file


@pytest.fixture(scope="module")
def ball(tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("ball"), uniform_field(in_ball), cameras_all_around())


def ring(degrees):
    return [camera_at(6 * math.cos(a), 6 * math.sin(a), 2) for a in map(math.radians, degrees)]


def moves(cameras):
    return torch.stack([(b.position - a.position).norm() for a, b in pairwise(cameras)])


def turns(cameras):
    return torch.stack(
        [(b.camera_to_world - a.camera_to_world)[:3, :3].norm() for a, b in pairwise(cameras)]
    )


def test_a_video_has_the_views_in_order_with_their_colours(tmp_path):
    out = tmp_path / "-new folder: é" / "Orbit.MP4"
    flags = "--frames", 6, "--width", 97, "--height", 63, "--fps", 12, "--background", "#3060c0"
    printed = succeed("render", TRAINED, "--out", out, *flags, "--depth", "--normals").stdout
    succeed("render", TRAINED, "--out", tmp_path, *flags, "--depth", "--normals")
    assert len(list(out.parent.iterdir())) == 3
    for ending in ("", "_depth", "_normals"):
        path = out.with_stem(f"Orbit{ending}")
        assert str(path) in printed
        frames, facts = read_video(path)
        assert (len(frames), facts["size"], facts["fps"], facts["codec"]) == (
            6,
            (98, 64),
            12,
            "h264",
        )
        assert facts["pix_fmt"].startswith("yuv420p")
        for index in range(6):
            picture = np.atleast_3d(pixels(tmp_path / f"orbit_{index:04d}{ending}.png"))
            errors = [np.abs(frame[:63, :97] / 255 - picture).mean() for frame in frames]
            assert np.argmin(errors) == index
            assert errors[index] < 0.04
    assert np.abs(read_video(out)[0][0][0, 0].astype(int) - [0x30, 0x60, 0xC0]).max() <= 4


def test_a_video_of_an_orbit_lasts_six_seconds(tmp_path):
    succeed("render", TRAINED, "--out", tmp_path / "a.mp4", "--fps", 2, "--width", 16)
    assert len(read_video(tmp_path / "a.mp4")[0]) == 12


def test_a_video_replaces_nothing_unasked(tmp_path):
    words = "render", TRAINED, "--out", tmp_path / "a.mp4", "--frames", 1, "--depth"
    mine = tmp_path / "a_depth.mp4"
    mine.write_text("mine")
    assert f"{mine}: already exists; pass --overwrite" in refusal(*words)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    succeed(*words, "--overwrite")
    assert len(read_video(mine)[0]) == 1


def test_an_interrupted_video_leaves_the_old_file(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    out, checkpoint = tmp_path / "a.mp4", nerf.load_checkpoint(TRAINED)
    out.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        nerf.render_views(
            checkpoint.field, checkpoint.train_cameras, out, overwrite=True, on_progress=interrupt
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("frames", [1, 50])
def test_an_encoder_that_fails_is_quoted(tmp_path, monkeypatch, frames):
    with replacing(tmp_path / "ffmpeg") as script:
        script.write_text("#!/bin/sh\necho No space left >&2\nexit 1\n")
    (tmp_path / "ffmpeg").chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "ffmpeg"))

    def write():
        with claim_file(tmp_path / "a.mp4", False) as out, video_writer(out, 64, 64, 30) as add:
            for _ in range(frames):
                add(np.zeros((64, 64), np.uint8))

    with pytest.raises(nerf.RaygridError, match=r"a\.mp4: cannot write the video: No space left"):
        write()
    assert [path.name for path in tmp_path.iterdir()] == ["ffmpeg"]


@pytest.mark.parametrize(
    ("module", "extra", "words"),
    [
        ("imageio_ffmpeg", "view", ["render", "--out", "a.mp4"]),
        ("viser", "view", ["view"]),
        ("viser", "view", ["train", "--view", "--out", "run"]),
    ],
)
def test_a_missing_extra_gets_its_install_command(tmp_path, monkeypatch, module, extra, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    line = refusal(*words, TRAINED)
    assert f"needs {module}, which is not installed" in line
    assert line.endswith(f"{sys.executable} -m pip install 'raygrid[{extra}]'")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out a.gif", "end the name with .mp4"),
        ("--out a.mp4 --fps nan", "fps must be"),
        ("--fps 0", "fps must be"),
        ("--views path --cameras a.json", "choose one of"),
        ("--cameras a.json", "a.json: No such file"),
        ("--mesh a.ply", "a.ply: no such file"),
        ("--mesh-size 2", "exactly one --mesh"),
    ],
)
def test_a_bad_flag_is_named(ball, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal("render", ball, *flags.split())
    assert not list(tmp_path.iterdir())
    assert not (ball / "renders").exists()


def test_normals_of_a_step_are_its_faces_even_at_its_edges(device):
    """A near wall in front of half of a far one, seen from an angle."""

    def walls(offsets):
        return (offsets[:, 0] < -1) | ((offsets[:, 0].abs() < 0.5) & (offsets[:, 1] < 0))

    camera = replace(camera_at(6, -1, 1), fx=150, fy=150, distortion=(0.1, 0, 0, 0, 0))
    view = uniform_field(walls, device=device).render(camera)
    # The marching step makes stairs of a slope, so this takes the planes' own distances.
    directions = camera.rays(device)[1]
    planes = torch.where(view.depth < 6.5, -5.5, -7.0)
    assert planes.unique().numel() == 2
    exact = view._replace(depth=planes / directions[..., 0])
    assert (exact.depth - view.depth).abs().max() < 0.03
    normals = nerf.surface_normals(exact, camera)
    torch.testing.assert_close(
        normals.cpu(), torch.tensor([1.0, 0, 0]).expand(48, 48, 3), atol=2e-3, rtol=0
    )


def test_normals_are_written_in_the_captures_world(ball, tmp_path):
    succeed("render", ball, "--views", "test", "--normals", "--width", 20, "--out", tmp_path)
    camera = cameras_all_around()[1].framed(20)
    with np.load(tmp_path / "test_0001.npz") as arrays:
        normals, solid = torch.from_numpy(arrays["normals"]), arrays["opacity"] > 0.5
    origins, directions = camera.rays(dtype=torch.float64)
    depth = nerf.load_field(ball, "cpu").render(camera).depth
    outward = torch.nn.functional.normalize(
        origins + directions * depth[..., None] - point(0, 0, 0), dim=-1
    )
    assert (normals * outward).sum(-1)[solid].median() > 0.98
    assert not normals[~solid].any()
    expected = (normals.numpy() + 1) / 2 * solid[..., None]
    assert np.allclose(pixels(tmp_path / "test_0001_normals.png"), expected, atol=1 / 255)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1)])
def test_normals_of_a_sliver_are_of_unit_length(size):
    camera = camera_at(6, 0, 0).framed(*size)
    view = uniform_field(in_ball).render(camera)
    lengths = nerf.surface_normals(view, camera).norm(dim=-1)
    torch.testing.assert_close(lengths, (view.opacity > 0.5).float())


def test_one_distance_has_one_grey_in_every_view(tmp_path):
    cameras = [camera_at(4, 0, 0), camera_at(8, 0, 0)]
    nerf.render_views(uniform_field(in_ball), cameras, tmp_path, depth=True)
    near, far = (pixels(tmp_path / f"view_000{index}_depth.png")[24, 24] for index in range(2))
    assert near > 0.9
    assert far < 0.3


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_path_goes_once_along_the_cameras_at_an_even_pace(shuffled):
    cameras = ring(range(0, 271, 5))
    given = random.Random(0).sample(cameras, len(cameras)) if shuffled else cameras
    path = nerf.path_through(given, 6.0)
    ends = sorted(tuple(camera.position.tolist()) for camera in (path[0], path[-1]))
    wanted = sorted(tuple(camera.position.tolist()) for camera in (cameras[0], cameras[-1]))
    assert np.allclose(ends, wanted, rtol=0, atol=1e-6)
    assert shuffled or path[0].position.equal(cameras[0].position)
    assert moves(path).sum() == pytest.approx(6 * 1.5 * math.pi, rel=0.01)
    assert moves(path).max() < 1.05 * moves(path).min()
    assert turns(path).max() < 0.03
    for camera in path:
        assert (
            camera.forward @ torch.nn.functional.normalize(point(0, 0, 0) - camera.position, dim=0)
            > 0.999
        )


def test_a_path_through_one_place_stands_still_or_turns():
    first = camera_at(6, 0, 0)
    for cameras in ([first], [first] * 3):
        path = nerf.path_through(cameras, 6.0, 4)
        assert [view.camera_to_world.tolist() for view in path] == [
            first.camera_to_world.tolist()
        ] * 4
    pose = first.camera_to_world * torch.tensor([-1, 1, -1, 1])
    path = nerf.path_through([first, replace(first, camera_to_world=pose)], 6.0, 50)
    assert (moves(path).max(), turns(path).max() < 0.15) == (0, True)
    assert path[-1].forward @ first.forward == pytest.approx(-1)


def test_interpolation_meets_each_key_and_its_zoom():
    keys = ring([0, 120, 240])
    keys[1] = replace(keys[1], fx=200, fy=200).resized(96, 96)
    views = nerf.interpolate(keys, 6.0, 21)
    for key, view in zip(keys, views[::10], strict=True):
        torch.testing.assert_close(view.camera_to_world, key.camera_to_world, rtol=0, atol=1e-6)
        assert (view.width, view.fx) == (48, pytest.approx(key.resized(48, 48).fx))


def test_the_command_renders_a_path(ball, tmp_path):
    flags = "--views", "path", "--frames", 7, "--width", 9, "--out", tmp_path
    assert "7 views" in succeed("render", ball, *flags).stdout
    assert np.allclose(pixels(tmp_path / "path_0006.png")[4, 4], COLOUR, atol=0.01)


def test_what_inspect_prints_and_a_transforms_file_render_the_captures_views(
    small_capture, tmp_path
):
    (tmp_path / "inspected.json").write_text(succeed("inspect", small_capture, "--json").stdout)
    (tmp_path / "bare.json").write_bytes((small_capture / "transforms.json").read_bytes())
    camera = nerf.load_capture(small_capture).frames[23].camera
    expected = nerf.load_field(TRAINED, "cpu").render(camera).colour.numpy()
    for name in ("inspected", "bare"):
        flags = "--cameras", tmp_path / f"{name}.json", "--out", tmp_path / name, "--device", "cpu"
        assert "24 views" in succeed("render", TRAINED, *flags).stdout
        assert np.allclose(pixels(tmp_path / name / "camera_0023.png"), expected, atol=1 / 255)


def test_a_camera_file_takes_what_it_lacks_from_the_run(tmp_path):
    like, path = camera_at(6, 0, 0).framed(96, 48), tmp_path / "cameras.json"
    pose = {"transform_matrix": camera_at(0, 5, 1).camera_to_world.tolist()}
    lens = {"fx": 30, "distortion": {"k1": 0.1, "k4": 0.01}, "fisheye": True}
    frames = [pose, pose | {"w": "20"}, pose | {"width": 10, "h": 24}, pose | lens]
    path.write_text("\ufeff// Mine\r\n" + json.dumps({"frames": frames}))
    cameras = nerf.read_cameras(path, like)
    assert [(c.width, c.height, c.fx, c.cx) for c in cameras] == [
        (96, 48, pytest.approx(like.fx), 48),
        (20, 10, pytest.approx(like.fx * 10 / 48), 10),
        (10, 24, pytest.approx(like.fx / 2), 5),
        (96, 48, 30, 48),
    ]
    assert (cameras[3].fisheye, cameras[3].distortion) == (True, (0.1, 0, 0, 0, 0, 0.01))
    path.write_text(format_cameras(cameras[:3]))
    for camera, again in zip(cameras, nerf.read_cameras(path, like), strict=False):
        assert (again.lens(), again.width) == (camera.lens(), camera.width)
        assert again.camera_to_world.equal(camera.camera_to_world)


def test_a_camera_file_of_mixed_sizes_makes_one_video(ball, tmp_path):
    keys = [camera_at(6, 0, 0, size=32), camera_at(0, 6, 0).framed(20, 50)]
    (tmp_path / "keys.json").write_text(format_cameras(keys))
    for name, flags, count in (("keys.mp4", [], 2), ("between.mp4", ["--frames", 5], 5)):
        succeed(
            "render", ball, "--cameras", tmp_path / "keys.json", "--out", tmp_path / name, *flags
        )
        frames, facts = read_video(tmp_path / name)
        assert (len(frames), facts["size"]) == (count, (32, 32))


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], '"frames"'),
        ({"frames": []}, '"frames"'),
        ({"frames": [3]}, "frame 0: it is not an object"),
        ({"frames": [{}]}, 'frame 0: "transform_matrix" must be'),
        ({"frames": [{"transform_matrix": [[0] * 4] * 3}]}, "singular"),
        ({"frames": [{"w": 1e9}]}, "from 1 to 65536"),
        ({"frames": [{"h": "tall"}]}, "not a finite number"),
    ],
)
def test_a_bad_camera_file_is_named(ball, tmp_path, document, cause):
    (tmp_path / "a.json").write_text(json.dumps(document))
    line = refusal("render", ball, "--cameras", tmp_path / "a.json")
    assert line.startswith(f"error: {tmp_path / 'a.json'}: ")
    assert cause in line


@pytest.mark.parametrize("views", ["orbit", "path"])
def test_a_million_frames_begin_without_a_million_cameras(ball, tmp_path, monkeypatch, views):
    made, check, write = [], Camera.__post_init__, Output.write

    def count(camera):
        made.append(None)
        assert len(made) < 2000
        check(camera)

    def write_one(output, name, content):
        write(output, name, content)
        raise KeyboardInterrupt

    monkeypatch.setattr(Camera, "__post_init__", count)
    monkeypatch.setattr(Output, "write", write_one)
    flags = "--views", views, "--frames", 10**6, "--width", 1, "--out", tmp_path
    assert invoke("render", ball, *flags).exit_code == 130
    assert [path.name for path in tmp_path.iterdir()] == [f"{views}_0000.png"]


def test_a_long_orbit_is_the_same_loop():
    job = ring(range(0, 90, 10)), point(0, 0, 0).tolist(), 1001
    for found, wanted in list(zip(flight_around(*job), nerf.orbit(*job), strict=True))[::50]:
        torch.testing.assert_close(found.camera_to_world, wanted.camera_to_world, rtol=0, atol=1e-4)
