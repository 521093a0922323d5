"""Which way is up in new views and exports, however the photos were stored."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from capture_files import UP, cameras, pattern, save_turned, write_transforms
from commands import succeed
from known_fields import camera_at, cameras_all_around, point, save_run, uniform_field
from PIL import Image

from raygrid import nerf
from raygrid.nerf.cameras.views import rolled


def test_up_is_found_from_cameras_that_look_down_from_one_side():
    arc = [camera_at(4 * math.cos(a), 4 * math.sin(a), 4) for a in np.linspace(-1, 1, 9)]
    assert nerf.up_direction(arc) @ UP > math.cos(math.radians(2))
    torch.testing.assert_close(nerf.up_direction(arc[:1]), arc[0].camera_to_world[:3, 1])


@pytest.mark.parametrize("turns", [1, 2, 3])
@pytest.mark.parametrize("fisheye", [False, True])
def test_a_rolled_camera_has_the_same_rays(turns, fisheye):
    lens = {"fy": 23, "cx": 7, "cy": 5.5, "distortion": (0.1, -0.05, 0.01, -0.02, 0.01)}
    camera = replace(cameras()[1], **lens, fisheye=fisheye)
    before, after = (c.rays(dtype=torch.float64)[1] for c in (camera, rolled(camera, turns)))
    torch.testing.assert_close(after, before.rot90(-turns))


@pytest.mark.parametrize(("orientation", "turns_back"), [(6, 3), (8, 1)])
def test_portrait_photos_posed_as_stored_give_upright_views(tmp_path, orientation, turns_back):
    """As COLMAP poses the photos of a phone."""
    names, shown = [f"{index:02d}.png" for index in range(8)], cameras(8)
    (tmp_path / "images").mkdir()
    own = {}
    for name, camera in zip(names, shown, strict=True):
        save_turned(pattern(), tmp_path / "images" / name, orientation)
        own[name] = {"transform_matrix": rolled(camera, turns_back).camera_to_world.tolist()}
    write_transforms(tmp_path, names, own, w=12, h=16)
    settings, run = nerf.Settings(sample_budget=2048), tmp_path / "run"
    nerf.train(tmp_path, run, steps=1, test_every=0, device="cpu", settings=settings)
    for found, camera in zip(nerf.load_checkpoint(run).upright_cameras, shown, strict=True):
        torch.testing.assert_close(found.camera_to_world, camera.camera_to_world)
    for views, size in (("orbit", (16, 12)), ("path", (16, 12)), ("test", (12, 16))):
        printed = succeed("render", run, "--views", views, "--frames", 1).stderr
        assert ("--frames does not apply" in printed) == (views == "test")
        with Image.open(run / f"renders/{views}_0000.png") as picture:
            assert picture.size == size


@pytest.mark.parametrize("up", [(0, 0, 2), (0, -1, 0), (-1, 0, 0), (0.3, 0.5, -0.8)])
@pytest.mark.parametrize(("suffix", "axis"), [(".ply", 2), (".obj", 1), (".glb", 1)])
def test_a_mesh_is_stood_up_along_its_formats_axis_and_not_mirrored(tmp_path, up, suffix, axis):
    vertices = point(0, 0, 0) + torch.cat([torch.zeros(1, 3), torch.eye(3)])
    mesh = nerf.Mesh(vertices, [[0, 1, 2], [0, 1, 3]])
    nerf.save_mesh(mesh, tmp_path / f"a{suffix}", up=up)
    stood = nerf.load_mesh(tmp_path / f"a{suffix}").vertices
    heights = vertices.numpy() @ up / np.linalg.norm(up)
    assert np.allclose(stood[:, axis], heights - heights.min(), atol=1e-5)
    assert np.allclose(np.delete((stood.amin(0) + stood.amax(0)).numpy(), axis), 0, atol=1e-5)
    assert float(torch.linalg.det(stood[1:] - stood[0])) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("up", [(0, 0, 0), (0, 1), (math.nan, 0, 1)])
def test_an_up_that_is_no_direction_is_refused(tmp_path, up):
    with pytest.raises(ValueError, match="up must be"):
        nerf.save_mesh(nerf.Mesh(torch.eye(3), [[0, 1, 2]]), tmp_path / "a.ply", up=up)


def test_the_command_stands_a_pillar_on_the_origin(tmp_path):
    pillar = uniform_field(lambda offsets: (offsets.abs() < torch.tensor([0.5, 0.5, 1.25])).all(1))
    save_run(tmp_path, pillar, cameras_all_around())
    succeed("export", tmp_path, "--out", tmp_path / "a.glb", "--upright", "--resolution", 32)
    box = torch.stack(nerf.load_mesh(tmp_path / "a.glb").vertices.aminmax(dim=0))
    assert np.allclose(box, [[-0.5, 0, -0.5], [0.5, 2.5, 0.5]], atol=0.15)
