"""A run has one upright frame, which all its exports and crops share."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from commands import succeed
from known_fields import cameras_all_around, point, save_run, uniform_field
from scipy.spatial.transform import Rotation

from raygrid import nerf
from raygrid.nerf.geometry import marching_cubes

TILT = torch.from_numpy(Rotation.from_euler("xy", (25, -15), degrees=True).as_matrix())


def tilted(camera):
    pose = camera.camera_to_world.clone()
    pose[:3, 3] -= point(0, 0, 0)
    pose[:3] = TILT @ pose[:3]
    pose[:3, 3] += point(0, 0, 0)
    return replace(camera, camera_to_world=pose)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A pillar 2.5 high and 1 across, in a capture whose z is not up."""

    def in_pillar(offsets):
        upright = offsets @ TILT.float()
        return (upright[:, :2].norm(dim=1) < 0.5) & (upright[:, 2].abs() < 1.25)

    cameras = list(map(tilted, cameras_all_around()))
    return save_run(tmp_path_factory.mktemp("run"), uniform_field(in_pillar), cameras)


def export(run, path, *flags):
    """The vertices with z up, and the box that is printed."""
    printed = succeed("export", run, "--upright", "--out", path, *flags).stdout
    box = re.search(r"In the upright frame, they reach from (.*) to (.*)", printed).groups()
    loaded = trimesh.load(path, process=False)
    vertices = np.array((loaded.to_geometry() if path.suffix == ".glb" else loaded).vertices)
    if path.suffix != ".ply":
        vertices = vertices[:, [0, 2, 1]] * [1, -1, 1]
    return vertices, " ".join(box).split()


def box_of(vertices):
    return np.concatenate([vertices.min(0), vertices.max(0)])


def test_exports_and_crops_share_the_frame(run, tmp_path):
    whole, printed = export(run, tmp_path / "a.glb", "--resolution", 48)
    assert np.allclose(box_of(whole), [-0.5, -0.5, 0, 0.5, 0.5, 2.5], atol=0.15)
    assert np.allclose(box_of(whole), np.float64(printed), atol=1e-5)
    again, _ = export(run, tmp_path / "b.ply", "--points", "--resolution", 32, "--bounds", *printed)
    assert np.allclose(box_of(again), box_of(whole), atol=0.1)

    top, _ = export(run, tmp_path / "c.obj", "--resolution", 32, "--bounds", -1, -1, 1.5, 1, 1, 3.5)
    assert np.allclose(box_of(top), [-0.5, -0.5, 1.5, 0.5, 0.5, 2.5], atol=0.15)
    sides = [top[sign * top[:, axis] > 0.4, 2].min() for axis in (0, 1) for sign in (1, -1)]
    assert np.allclose(sides, 1.5, atol=0.02)


def test_python_gets_the_same_frame(run, tmp_path):
    checkpoint = nerf.load_checkpoint(run)
    field, cameras = checkpoint.field, checkpoint.upright_cameras
    frame = nerf.upright_frame(field, cameras)
    assert np.allclose(frame.axes[:, 2], TILT[:, 2], atol=0.01)
    mesh = nerf.extract_mesh(field, cameras, resolution=16, frame=frame)
    nerf.save_mesh(mesh, tmp_path / "a.ply", frame=frame)
    export(run, tmp_path / "b.ply", "--resolution", 16, "--device", "cpu")
    assert (tmp_path / "a.ply").read_bytes() == (tmp_path / "b.ply").read_bytes()


@pytest.mark.parametrize("layers", [1, 4])
def test_marching_cubes_in_slabs_gives_the_surface_of_the_whole(monkeypatch, layers):
    noise = torch.randn(11, 8, 9)
    volume, known = noise.abs().clamp(0.01, 1).copysign(noise), torch.rand(11, 8, 9) < 0.97

    def surface():
        vertices, faces = marching_cubes.zero_surface(volume, known)
        return len(vertices), vertices[faces].flatten(1) @ torch.linspace(1, 2, 9).double()

    count, faces = surface()
    monkeypatch.setattr(marching_cubes, "_SLAB_VOXELS", layers * 8 * 9)
    assert surface()[0] == count
    torch.testing.assert_close(surface()[1].sort()[0], faces.sort()[0], atol=1e-4, rtol=0)
