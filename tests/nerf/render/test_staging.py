"""Fields and meshes together."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from commands import pixels, refusal, succeed
from known_fields import (
    COLOUR,
    RADIUS,
    TRAINED,
    camera_at,
    cameras_all_around,
    in_ball,
    point,
    save_run,
    uniform_field,
)

import raygrid
from raygrid import nerf

BLUE, GREEN = (0.0, 0.0, 1.0), (0.0, 1.0, 0.0)


def wall(x, half_side=1.5, colour=BLUE):
    """A square that faces +x, around the axis of a camera there."""
    corners = [
        point(x, y * half_side, z * half_side) for y, z in ((-1, -1), (1, -1), (1, 1), (-1, 1))
    ]
    return nerf.Mesh(torch.stack(corners), [[0, 1, 2], [0, 2, 3]], colour and [colour] * 4)


def test_a_wall_through_a_ball_hides_it_and_is_hidden_by_it(device):
    field, camera = uniform_field(in_ball, device=device), camera_at(6, 0, 0)
    alone = field.render(camera, GREEN, out_device="cpu")
    view = nerf.Stage(field, [wall(0.8)]).render(camera, GREEN, out_device="cpu")
    directions = camera.rays()[1]
    to_wall = -5.2 / directions[..., 0]
    on_wall = directions[..., 1:] * to_wall[..., None]
    ball, outside = on_wall.norm(dim=-1) < 0.8, on_wall.abs().amax(-1) > 1.5
    blue = (on_wall.norm(dim=-1) > 1.0) & ~outside
    assert (alone.opacity[blue] == 1).sum() > 50, "the wall hides none of the ball"
    for where, colour in ((ball, COLOUR), (blue, BLUE), (outside, GREEN)):
        assert where.sum() > 200
        assert (view.colour[where] - torch.tensor(colour)).abs().max() < 2e-3
    torch.testing.assert_close(view.depth[ball], alone.depth[ball])
    torch.testing.assert_close(view.depth[blue], to_wall[blue])
    assert view.opacity.equal((~outside).float())
    assert not view.depth[outside].any()


@pytest.mark.parametrize("x", [-3, -1, 0.31, 1.9, 3])
def test_haze_counts_only_as_far_as_the_mesh(device, x):
    haze = uniform_field(lambda offsets: offsets[:, 0] < 9, density=0.4, device=device)
    view = nerf.Stage(haze, [wall(x)]).render(camera_at(6, 0, 0, size=1), out_device="cpu")
    light = math.exp(-0.4 * min(max(2 - x, 0), 4))
    expected = torch.tensor(COLOUR) * (1 - light) + torch.tensor(BLUE) * light
    torch.testing.assert_close(view.colour[0, 0], expected, atol=2e-3, rtol=0)
    assert view.opacity.item() == 1


def test_several_meshes_in_bands_with_one_lit_from_the_camera(monkeypatch):
    stage = nerf.Stage(uniform_field(in_ball), [wall(2, colour=None), wall(3, 0.3)])
    camera = camera_at(6, 0, 0)
    whole = stage.render(camera)
    grey = 0.8 * (0.35 - 0.65 * camera.rays()[1][10, 10, 0])
    assert whole.colour[24, 24].tolist() == pytest.approx(BLUE, abs=1e-5)
    assert whole.colour[10, 10].tolist() == pytest.approx([float(grey)] * 3, abs=1e-5)
    monkeypatch.setattr("raygrid.nerf.render.staging._BAND_PIXELS", 7 * camera.width)
    for banded, part in zip(stage.render(camera), whole, strict=True):
        torch.testing.assert_close(banded, part)


def test_the_command_places_a_mesh_from_a_file(tmp_path):
    save_run(tmp_path, uniform_field(in_ball), [camera_at(6, 0, 0)])
    nerf.save_mesh(wall(0).placed((0, 0, 0), 100), tmp_path / "wall.obj")
    words = "render", tmp_path, "--views", "test", "--depth", "--mesh", tmp_path / "wall.obj"
    succeed(*words, "--mesh-at", *point(2, 0.5, 0).tolist(), "--mesh-size", 1)
    picture = pixels(tmp_path / "renders/test_0000.png")
    rows, columns = np.nonzero((picture == BLUE).all(-1))
    # A unit at a distance of 4 is 16.8 pixels, from the middle to the right.
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == (24, 40, 16, 31)
    with np.load(tmp_path / "renders/test_0000.npz") as arrays:
        assert arrays["depth"][24, 22:27:4] == pytest.approx([6 - RADIUS, 4], abs=0.05)
    assert "size must be positive" in refusal(*words, "--mesh-size", 0)
    assert "three finite numbers" in refusal(*words, "--mesh-at", 0, "nan", 0)


@pytest.mark.parametrize("up", [(0, 0, 1), (0, -3, 0), (1, 0, 0), (1, -2, 2)], ids=str)
def test_a_turned_mesh_keeps_its_shape_and_its_hand(up):
    corners = torch.cat([torch.eye(3), -torch.eye(3)]).double()
    mesh = nerf.Mesh(corners + 7, [[0, 1, 2], [3, 4, 5]])
    axes = mesh.turned((0, 1, 0), up).vertices[:3] - 7
    assert axes[1].tolist() == pytest.approx((np.array(up) / np.linalg.norm(up)).tolist())
    torch.testing.assert_close(axes @ axes.T, corners[:3])
    assert float(axes.det()) == pytest.approx(1)
    with pytest.raises(ValueError, match="axis must be three finite numbers"):
        mesh.turned((0, 0, 0), up)


def test_the_command_stands_a_mesh_up(tmp_path):
    save_run(tmp_path, uniform_field(in_ball), [camera_at(6, 0, 0)])
    box = trimesh.creation.box((0.2, 2, 0.2))
    nerf.save_mesh(nerf.Mesh(box.vertices, box.faces, [BLUE] * 8), tmp_path / "post.ply")
    words = "render", tmp_path, "--views", "test", "--mesh-at", *point(2, 0, 0).tolist()

    def height_over_width(*flags):
        succeed(*words, "--mesh", tmp_path / "post.ply", *flags, "--overwrite")
        picture = pixels(tmp_path / "renders/test_0000.png")
        rows, columns = np.nonzero((picture == BLUE).all(-1))
        return np.ptp(rows) / np.ptp(columns)

    assert height_over_width() < 0.2
    assert height_over_width("--mesh-up", "y") > 5
    assert "exactly one --mesh" in refusal("render", tmp_path, "--mesh-up", "y")


def test_an_exported_mesh_answers_queries_as_the_field_renders(tmp_path, device):
    field = uniform_field(in_ball, device=device)
    save_run(tmp_path, field, cameras_all_around(40)[22:])
    succeed("export", tmp_path, "--closed", "--resolution", 48, "--device", device)
    mesh = nerf.load_mesh(tmp_path / "mesh.ply")
    scene = raygrid.Scene(mesh.vertices.to(device), mesh.faces.to(device))
    camera = camera_at(3, 2, 4)
    origins, directions = camera.rays(device, torch.float64)
    hits, view = scene.intersect(origins, directions), field.render(camera)
    hit, solid = hits.face >= 0, view.opacity > 0.5
    assert (hit != solid).float().mean() < 0.03
    assert (hits.t - view.depth)[hit & solid].abs().median() < 0.03
    assert ((hits.normal * directions).sum(-1)[hit] < 0).all()
    points = torch.stack([point(0, 0, 0), point(0, 0, 1), point(0, 0, 2)]).to(device)
    assert scene.contains(points).tolist() == [True, True, False]
    distances = scene.signed_distance(points).tolist()
    assert distances == pytest.approx([-RADIUS, 1 - RADIUS, 2 - RADIUS], abs=0.13)  # 1.5 cells


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/results.md").read_text("utf-8")
    (example,) = re.findall(r"^```python\n(.*?)^```$", manual, re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    Path("runs/first").mkdir(parents=True)
    Path("runs/first/checkpoint.safetensors").write_bytes(TRAINED.read_bytes())
    names = {}
    exec(example, names)
    assert names["hits"].t.isfinite().any()
    assert names["opacity"].sum() > names["field"].render(names["views"][0]).opacity.sum()
