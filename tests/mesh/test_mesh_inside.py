"""`contains` on the kinds of mesh that exporters write, against the solids that they stand for."""

import itertools

import pytest
import torch
import trimesh
from helpers import assert_near
from mesh_helpers import as_tensors, box, moved, placement, soup, sphere, square


def cuboid(low, high):
    """Triangles [12, 3, 3], wound outward."""
    (vertices, faces), low, high = box(1, 1, 1, dtype=torch.float64), *map(point, (low, high))
    return (low + (vertices + 0.5) * (high - low))[faces]


def point(values):
    return torch.as_tensor(values, dtype=torch.float64).expand(3)


def within(points, low, high):
    return ((points > point(low)) & (points < point(high))).all(1)


def split(triangles):
    a, b, c = triangles.unbind(1)
    ab, bc, ca = (a + b) / 2, (b + c) / 2, (c + a) / 2
    quarters = (a, ab, ca), (ab, b, bc), (ca, bc, c), (ab, bc, ca)
    return torch.cat([torch.stack(corners, 1) for corners in quarters])


def blocks(cells, walls):
    """Unit cubes, with 0, 1 or 2 layers of faces where they touch."""
    kept = []
    for cell in map(point, cells):
        for triangle in cuboid(cell, cell + 1):
            outward = torch.linalg.cross(*(triangle[1:] - triangle[0]))
            touches = tuple((cell + outward).int().tolist()) in cells
            if not touches or walls == 2 or (walls == 1 and outward.sum() > 0):
                kept.append(triangle)
    return torch.stack(kept), lambda p: torch.stack(
        [within(p, point(cell), point(cell) + 1) for cell in cells]
    ).any(0)


def shells(*sides):
    """Nested about one centre, and wound outward and inward in turn."""
    each = [cuboid(-side, side) for side in sides]
    triangles = torch.cat([own.flip(1) if i % 2 else own for i, own in enumerate(each)])
    return triangles, lambda p: sum(within(p, -side, side).int() for side in sides) % 2 == 1


def union(*boxes):
    triangles = torch.cat([cuboid(*corners) for corners in boxes])
    return triangles, lambda p: torch.stack([within(p, *corners) for corners in boxes]).any(0)


ROW = [(x, 0, 0) for x in range(3)]
CUBE = list(itertools.product(range(3), repeat=3))
CUP = [cell for cell in CUBE if cell not in ((1, 1, 1), (1, 1, 2))]
SOLIDS = {
    "box": lambda: shells(1),
    "cup": lambda: blocks(CUP, 0),
    "cavity": lambda: shells(1, 0.7),
    "island in a cavity": lambda: shells(1, 0.8, 0.5),
    "touching row": lambda: blocks(ROW, 2),
    "touching cube": lambda: blocks(CUBE, 2),
    "touching cup": lambda: blocks(CUP, 2),
    "row with single walls": lambda: blocks(ROW, 1),
    "cube with single walls": lambda: blocks(CUBE, 1),
    "cup with single walls": lambda: blocks(CUP, 1),
}
# Only their winding tells these from cavities.
UNIONS = {
    "overlap": lambda: union((-1, 1), (-0.4, 1.6), ((0, -2, 0.1), (0.5, 2, 0.7))),
    "overlap with common planes": lambda: union((0, (2, 1, 1)), ((1, 0, 0), (3, 1, 1))),
    "solid in a solid": lambda: union((-1, 1), (-0.7, 0.7)),
}


def some(triangles, share=0.4):
    return triangles[torch.rand(len(triangles)) < share]


def with_t_junctions(triangles):
    return torch.cat([triangles[::2], split(triangles[1::2])])


def with_degenerate_faces(triangles):
    a, b, _ = triangles.unbind(1)
    flat = (a, a, b), (a, a, a), (a, (a + b) / 2, b)
    return torch.cat([triangles, *(torch.stack(corners, 1) for corners in flat)])


def with_mixed_winding(triangles):
    triangles = split(triangles)
    return triangles.where(torch.rand(len(triangles), 1, 1) < 0.5, triangles.flip(1))


KEEP_WINDING = {
    "tidy": lambda t: t,
    "inside out": lambda t: t.flip(1),
    "doubled": lambda t: torch.cat([t, t]),
    "tripled": lambda t: torch.cat([t, t.roll(1, 1), t.roll(2, 1)]),
    "T-junctions": with_t_junctions,
    "degenerate faces": with_degenerate_faces,
}
FLAWS = KEEP_WINDING | {
    "mixed winding": with_mixed_winding,
    "double-sided": lambda t: torch.cat([t, t.flip(1)]),
    "doubled by other triangles": lambda t: torch.cat([t, split(t).flip(1)]),
    "some doubled": lambda t: torch.cat([t, some(t)]),
    "some double-sided": lambda t: torch.cat([t, some(t).flip(1)]),
}


def points_around(triangles, count=300):
    low, high = triangles.amin((0, 1)), triangles.amax((0, 1))
    return low.lerp(high, torch.rand(count, 3).double() * 1.2 - 0.1)


def check(on, triangles, truth):
    """Welded and upright in float64, and as a turned soup in float32, away from the origin."""
    points = points_around(triangles)
    expected, matrix = truth(points), placement((30, -20, 10))
    vertices, faces = triangles.flatten(0, 1).unique(dim=0, return_inverse=True)
    assert torch.equal(on.scene(vertices, faces.view(-1, 3)).contains(on(points)).cpu(), expected)
    turned = on.scene(*soup(moved(triangles, matrix).float()))
    distances = turned.signed_distance(on(moved(points, matrix))).cpu()
    assert ((distances < 0) == expected)[distances.abs() > 1e-4].all()


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("solid", SOLIDS)
def test_untidy_meshes(on, solid, flaw):
    triangles, truth = SOLIDS[solid]()
    check(on, FLAWS[flaw](triangles), truth)


@pytest.mark.parametrize("solid", ["box", "cup", "cavity", "touching row", "touching cube"])
def test_a_ground_plane_changes_nothing_above_it(on, solid):
    (triangles, truth), (vertices, faces) = SOLIDS[solid](), square(torch.float64)
    ground, points = (vertices * 200 - point((100, 100, 2)))[faces], points_around(triangles)
    scene = on.scene(*soup(torch.cat([triangles, ground])))
    assert torch.equal(scene.contains(on(points)).cpu(), truth(points))


@pytest.mark.parametrize("flaw", KEEP_WINDING)
@pytest.mark.parametrize("solid", UNIONS)
def test_overlapping_solids_are_their_union(on, solid, flaw):
    triangles, truth = UNIONS[solid]()
    check(on, FLAWS[flaw](triangles), truth)


@pytest.mark.parametrize("flaw", ["tidy", "mixed winding", "doubled", "double-sided"])
@pytest.mark.parametrize("hollow", [False, True])
def test_small_holes(on, hollow, flaw):
    vertices, faces = sphere(3, dtype=torch.float64)
    shell = vertices[faces]
    triangles = torch.cat([shell, shell.flip(1) * 0.6]) if hollow else shell
    points = points_around(triangles, 1000)
    radii = points.norm(dim=1)
    expected = (radii < 1) & (radii > 0.6 * hollow)
    found = on.scene(*soup(FLAWS[flaw](some(triangles, 0.99)))).contains(on(points)).cpu()
    assert (found == expected)[((radii - 1).abs() > 0.1) & ((radii - 0.6).abs() > 0.1)].all()


def test_a_pipe_without_caps(on):
    vertices, faces = as_tensors(trimesh.creation.cylinder(0.2, 4))
    sides = faces[vertices[faces][..., 2].std(1) > 0]
    points = (torch.rand(300, 3).double() - 0.5) * point((0.25, 0.25, 3))
    for axis in range(3):
        assert on.scene(vertices.roll(axis, 1), sides).contains(on(points.roll(axis, 1))).all()


@pytest.mark.parametrize("up", range(3))
@pytest.mark.parametrize("ground", [False, True])
def test_buildings_need_no_floor(on, up, ground):
    lots = [((x, y, 0), (x + 2, y + 2, 3)) for x in (0, 3, 6) for y in (0, 3, 6)]
    triangles, truth = union(*lots)
    points = points_around(triangles, 1000)
    points = points[points[:, 2] > 0.02]
    triangles = triangles[triangles[..., 2].amax(1) > 0]
    if ground:
        vertices, faces = square(torch.float64)
        triangles = torch.cat([triangles, (vertices * 40 - point((16, 16, 0)))[faces]])
    found = on.scene(*soup(triangles.roll(up, 2))).contains(on(points.roll(up, 1)))
    assert torch.equal(found.cpu(), truth(points))


@pytest.mark.parametrize("shift", [0, 0.7, 2], ids=["duplicated", "overlapping", "touching"])
@pytest.mark.parametrize("scale", [(1, 1, 1), (-1, 1, 1), (-1, -1, -1)], ids=str)
def test_instances(on, scale, shift):
    scene, matrix = on.scene(), placement((1, 2, 3))
    scene.add_mesh(*map(on, box()), on(matrix))
    scene.add_instance(0, on(matrix @ placement((shift, 0, 0), scale, turn=False)))
    points = torch.rand(500, 3).double() * point((5, 3, 3)) - 1.5
    expected = within(points, -1, (1 + shift, 1, 1))
    assert torch.equal(scene.contains(on(moved(points, matrix))).cpu(), expected)


def test_points_on_an_internal_wall_are_inside(on):
    for walls in (1, 2):
        scene = on.scene(*soup(blocks(ROW, walls)[0]))
        assert scene.contains(on([[1, 0.5, 0.5], [2, 0.25, 0.5]])).all()


def test_more_faces_on_a_ray_than_are_sorted_at_once(on):
    triangles, truth = shells(*torch.linspace(1, 0.1, 15).tolist())
    check(on, triangles.repeat(6, 1, 1), truth)
    check(on, cuboid(-1, 1).repeat(40, 1, 1), shells(1)[1])


def test_the_signed_distance_of_a_double_sided_box(on):
    vertices, faces = box(dtype=torch.float64)
    points = torch.rand(300, 3).double() * 3 - 1.5
    beyond = points.abs() - 1
    expected = beyond.clamp(min=0).norm(dim=1) + beyond.amax(1).clamp(max=0)
    scene = on.scene(vertices, torch.cat([faces, faces.flip(1)]))
    assert_near(scene.signed_distance(on(points)), expected, 1e-6)
