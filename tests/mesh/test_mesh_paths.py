import itertools
import math

import pytest
import torch
from helpers import assert_near
from mesh_helpers import box, load, moved, on_cpu, placement, soup, square

from raygrid.mesh import paths
from raygrid.reference import mesh as oracle


def shoebox_lengths(sides, source, target, order):
    """A box's images lie on a regular grid, and each is seen."""
    lengths = []
    for cells in itertools.product(range(-order, order + 1), repeat=3):
        if sum(map(abs, cells)) <= order:
            image = [
                n * side + x * (-1) ** n for n, side, x in zip(cells, sides, source, strict=True)
            ]
            lengths.append(math.dist(image, target))
    return torch.tensor(sorted(lengths), dtype=torch.float64)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ((0.31, -0.72, 0.43), (-1.13, 0.94, -1.55)),
        ((0, 0, 0), (0, 0, 0.5)),
        ((1, 1, 0), (-1, -1, 0)),
    ],
    ids=["anywhere", "through diagonals", "through corners"],
)
@pytest.mark.parametrize("turned", [False, True])
def test_every_path_in_a_room_is_found_once(on, source, target, turned):
    sides = (4, 4, 5)
    vertices, faces = box(*sides, dtype=torch.float64)
    matrix = placement((3, 2, 1), turn=turned)
    ends = moved(torch.tensor([source, target], dtype=torch.float64), matrix)
    found = on.scene(moved(vertices, matrix), faces).specular_paths(*on(ends), 4)
    assert_near(found.length.sort().values, shoebox_lengths(sides, source, target, 4), 1e-9)
    assert torch.equal(found.order, found.order.sort().values)


@pytest.fixture
def clutter():
    triangles = 2 * torch.randn(40, 1, 3).double() + 2 * torch.randn(40, 3, 3).double()
    return triangles, torch.randn(6, 3).double(), torch.randn(6, 3).double()


@pytest.mark.parametrize("instanced", [False, True])
def test_paths_equal_brute_force(on, clutter, instanced, monkeypatch):
    monkeypatch.setattr(paths, "_CHUNK", 200)
    triangles, sources, targets = clutter
    scene = on.scene(*soup(triangles[: 20 if instanced else 40]))
    if instanced:
        matrix = placement((1, 0, 0), (1, 0.5, -1))
        scene.add_instance(0, on(matrix))
        triangles = torch.cat([triangles[:20], moved(triangles[:20], matrix)])
    found = on_cpu(scene.specular_paths(on(sources), on(targets), 3))
    assert found.order.unique().tolist() == [0, 1, 2, 3]
    for pair, order in itertools.product(range(6), range(4)):
        faces, points = oracle.specular_paths(sources[pair], targets[pair], triangles, order)
        own = (found.pair == pair) & (found.order == order)
        assert torch.equal(found.face[own, :order], faces)
        assert (found.face[own, order:] == -1).all()
        assert_near(found.position[own, :order], points[:, 1:-1], 1e-9)
        assert_near(found.normal[own, :order], oracle.face_normals(triangles[faces]), 1e-9)
        assert_near(found.length[own], points.diff(dim=1).norm(dim=2).sum(1), 1e-9)


def test_a_fixed_capacity(on, clutter):
    triangles, *ends = clutter
    scene, ends = on.scene(*soup(triangles)), [on(t) for t in ends]
    whole, roomy = scene.specular_paths(*ends, 2), scene.specular_paths(*ends, 2, capacity=5000)
    count = len(whole.pair)
    assert not roomy.overflowed
    assert all(torch.equal(a[:count], b) for a, b in zip(roomy[:-1], whole[:-1], strict=True))
    assert (roomy.pair[count:] == -1).all()
    assert (roomy.length[count:] == math.inf).all()
    tight = scene.specular_paths(*ends, 2, capacity=10)
    assert tight.overflowed
    assert tight.face.shape == (10, 2)


def test_a_wall_that_stands_where_the_path_bends(on):
    floor, faces = square()
    scene = on.scene((floor - torch.tensor([0.5, 0.5, 0])) * 8, faces)
    ends = on([-1.0, 0.3, 1]), on([1.0, 0.3, 1])
    assert scene.specular_paths(*ends, 2).order.tolist() == [0, 1]
    scene.add_mesh(on((floor[:, [2, 0, 1]] - torch.tensor([0, 0.5, 0])) * 8), on(faces))
    assert len(scene.specular_paths(*ends, 2).order) == 0


@pytest.mark.parametrize("distance", [10, 1e5, 1e8])
def test_paths_from_a_satellite(on, distance):
    floor, faces = square(torch.float64)
    scene = on.scene((floor - torch.tensor([0.5, 0.5, 0])) * 8, faces)
    ends = on([[-distance, 0.3, distance], [1, 0.3, 1]], torch.float64)
    for pair in (ends, ends.flip(0)):
        assert scene.specular_paths(*pair, 1).order.tolist() == [0, 1]
    # A small screen, just after the bend.
    scene.add_mesh(on(floor[:, [2, 0, 1]] * 0.1 + torch.tensor([0.05, 0.25, 0])), on(faces))
    for pair in (ends, ends.flip(0)):
        assert scene.specular_paths(*pair, 1).order.tolist() == [0]


def test_bad_ends_have_no_path(on):
    found = on.scene(*box()).specular_paths(
        on([[math.nan, 0, 0], [0.1, 0.2, 0.3]]), on([0.5, 0, 0]), 2
    )
    assert found.pair.tolist() == [1] * 25


def test_rays_find_the_wide_paths_of_a_street(meshes, on):
    scene = on.scene(*load(meshes / "sionna_simple_street_canyon_with_cars.ply"))
    ends = on([-30.0, 1, 10]), on([[25.0, -3, 1.5], [-10, 4, 2], [5, 0, 3], [50, 2, 4]])
    whole, sampled = scene.specular_paths(*ends, 3), scene.specular_paths(*ends, 3, rays=100_000)
    assert whole.order.unique().tolist() == [0, 1, 2, 3]
    assert torch.equal(sampled.face, whole.face)
    assert 0 < len(scene.specular_paths(*ends, 3, rays=10).face) < len(whole.face)
