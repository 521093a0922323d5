"""Small scenes with known answers, most of which have gone wrong in other tools."""

import math

import pytest
import torch
from helpers import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_helpers import (
    DOWN,
    assert_first_hits,
    box,
    by_coordinate,
    lumpy,
    moved,
    on_cpu,
    placement,
    points_about,
    rays_about,
    soup,
    sphere,
    square,
)

from raygrid.reference import mesh as oracle


def test_rays_through_vertices_and_edges(on):
    vertices, faces = box(40, 40, 40)
    scene, origin = on.scene(vertices, faces), on([0.0, 0, 0])
    steps = torch.arange(-30.0, 31, 20)
    aims = torch.cartesian_prod(steps, steps, steps)
    aims = on(aims[aims.abs().amax(1) == 30])
    for t in (scene.intersect(origin, aims).t, scene.trace_reflections(origin, aims, 1).t[:, 0]):
        assert_near(t, torch.full_like(t, 2 / 3), 1e-6)
    assert scene.occluded(origin, aims).all()
    assert not scene.visible(origin, aims).any()
    assert not scene.visible_chain(torch.stack([aims * 0, aims], 1)).visible.any()


def test_rays_into_corners_never_leave_a_closed_room(on):
    vertices, faces = box(3, 4, 5)
    vertices = moved(vertices, placement((1, 2, 3), dtype=torch.float32))
    on_edges = vertices[faces[:, 0]].lerp(vertices[faces[:, 1]], torch.rand(50, len(faces), 1))
    aims = torch.cat([vertices, on_edges.flatten(0, 1)])
    origins = vertices.mean(0) + torch.rand(20, 1, 3) - 0.5
    assert (
        on.scene(vertices, faces).trace_reflections(on(origins), on(aims - origins), 12).valid.all()
    )


@pytest.mark.parametrize("sides", [(3, 0.04, 10), (100, 2, 2)], ids=str)
def test_rays_that_graze_a_wall_into_its_edge_stay_in_the_room(on, sides):
    (vertices, faces), matrix = box(*sides), placement((1, 2, 3), dtype=torch.float32)
    vertices = moved(vertices, matrix)
    shares = 0.1 + 0.8 * torch.rand(30, len(faces), 1)
    aims = vertices[faces[:, 0]].lerp(vertices[faces[:, 1]], shares).flatten(0, 1)
    origins = moved((torch.rand(20, 1, 3) - 0.5) * torch.tensor(sides) / 2, matrix)
    chain = on.scene(vertices, faces).trace_reflections(on(origins), on(aims - origins), 4)
    assert chain.valid.all()
    assert (chain.t >= 0).all()


@pytest.mark.parametrize(
    "sides", [(3, 0.04, 10), (100, 2, 2), (100, 0.3, 0.3), (9, 9, 0.01)], ids=str
)
def test_rays_into_the_tips_of_thin_faces_stay_in_the_room(on, sides):
    for _ in range(5):
        (vertices, faces), matrix = box(*sides), placement((1, 2, 3), dtype=torch.float32)
        vertices = moved(vertices, matrix)
        origins = moved((torch.rand(200, 1, 3) - 0.5) * torch.tensor(sides) / 2, matrix)
        chain = on.scene(vertices, faces).trace_reflections(on(origins), on(vertices - origins), 6)
        assert chain.valid.all()


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_ray_in_the_plane_of_a_face_meets_it_on_the_face(on, with_gradients):
    (vertices, faces), matrix = square(), placement(dtype=torch.float32)
    flat, vertices = torch.tensor([1, 1, 0]), moved(vertices, matrix)
    origins, aims = (moved(p * flat, matrix) for p in (torch.randn(3000, 3), torch.rand(3000, 3)))
    directions = on(aims - origins).requires_grad_(with_gradients)
    hits = on_cpu(on.scene(vertices, faces).intersect(on(origins), directions))
    hit = hits.face >= 0
    assert hit.sum() > 100
    triangles = vertices[faces][hits.face[hit]].double()
    on_ray = origins.double().lerp(aims.double(), hits.t[:, None])
    for points in (hits.position, on_ray):
        assert oracle.triangle_distance(points[hit], triangles).max() < 2e-3
    assert hits.barycentric.min() > -4e-3


def test_far_from_the_origin(on):
    vertices, faces = square(torch.float64)
    corner = torch.tensor([528980.85, 183526.1, 0], dtype=torch.float64)
    upright = vertices[:, [0, 2, 1]] * 10 + torch.tensor([0, 1.0, 0]) * vertices[:, :1] * 7
    scene = on.scene(upright + corner, faces)
    normal = oracle.face_normals(upright[faces[0]])
    share = torch.rand(200, 2, dtype=torch.float64) * 0.9 + 0.05
    origins = on(corner + share @ upright[[1, 3]] + 0.001 * normal)
    assert not scene.occluded(origins, on(normal)).any()
    assert_near(scene.intersect(origins, on(-normal)).t, torch.full((200,), 0.001), 1e-6)
    assert_near(scene.closest_point(origins).distance, torch.full((200,), 0.001), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("distance", [1e7, 1e14])
def test_the_sun_casts_shadows(on, dtype, distance):
    scene, up = on.scene(*box()), on([0, 0, 1.0], dtype)
    suns = on(1 + torch.rand(50, 1), dtype) * distance * up
    points = on([[0.1, 0.2, -1.01], [0.1, 0.2, -1], [0.1, 0.2, 1], [1.01, 0, -1]], dtype)[:, None]
    lit = on([False, False, True, True])[:, None]
    assert (scene.visible(points, suns) == lit).all()
    assert (scene.visible(suns, points) == lit).all()
    assert (scene.intersect(suns, -0.3 * up).normal == up).all()


def test_a_float64_ray_from_very_far_away(on):
    vertices, faces = lumpy(3)
    origins, directions = rays_about(vertices, faces, 200)
    scene, far = on.scene(vertices, faces), origins - 1e7 * directions
    near = scene.intersect(on(origins - 100 * directions), on(directions))
    assert torch.equal(scene.intersect(on(far), on(directions)).face, near.face)


def test_axis_parallel_rays_on_the_planes_of_boxes(on):
    scene = on.scene(*box())
    across = torch.cartesian_prod(*[torch.tensor([-1.0, -0.5, 0, 1])] * 2)
    for axis in range(3):
        for sign in (1.0, -1.0):
            origins = torch.cat([torch.full((16, 1), -3 * sign), across], 1).roll(axis, 1)
            direction = (torch.tensor([1.0, 0, 0]) * sign).roll(axis)
            assert scene.intersect(on(origins), on(direction)).t.tolist() == [2] * 16


def test_limits_are_excluded_and_t_counts_the_direction(on):
    scene, ray = on.scene(*box()), (on([0.1, 0.2, 5]), on([0, 0, -2.0]))
    assert scene.intersect(*ray).t == 2
    assert scene.intersect(*ray, t_min=2).t == 3
    assert scene.intersect(*ray, t_max=2).face == -1
    each = scene.intersect(*ray, t_min=on([0, 2.5, 3, 0, math.nan]), t_max=on([9, 9, 9, 1.0, 9]))
    assert each.t.tolist() == [2, 3, math.inf, math.inf, math.inf]
    for speed in (1e-30, 1e30):
        assert_near(scene.intersect(ray[0], ray[1] * speed).t, torch.tensor(2 / speed), 1e-6)


def test_a_miss_and_an_inactive_ray(on):
    hits = on.scene(*square()).intersect(
        on([[0.5, 0.2, 1], [5, 5, 1], [0.5, 0.2, 1]]), on(DOWN), active=on([True, True, False])
    )
    assert hits.t.tolist() == [1, math.inf, math.inf]
    assert hits.face.tolist() == hits.shape.tolist() == [0, -1, -1]
    assert hits.normal.tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert not hits.position[1:].any()
    assert not hits.barycentric[1:].any()


def test_only_the_fields_asked_for(on):
    scene, ray = on.scene(*square()), (on([0.5, 0.2, 1]), on(DOWN))
    assert scene.intersect(*ray, fields=())[2:] == (None,) * 4
    some, whole = scene.intersect(*ray, fields=["normal", "shape"]), scene.intersect(*ray)
    assert some.position is None
    assert torch.equal(some.normal, whole.normal)
    assert some.shape == 0


def test_shadow_rays_do_not_speckle(on):
    vertices, faces = sphere(3, 50.0)
    scene, light = on.scene(vertices + 20, faces), on([400.0, 300, 200])
    eye = on([300.0, -100, 100])
    hits = scene.intersect(eye, on(torch.randn(20000, 3)) * 15 + 20 - eye)
    lit = ((light - hits.position) * hits.normal).sum(1) > 5
    assert lit.sum() > 5000
    points = hits.position[lit]
    assert scene.visible(points, light).all()
    assert scene.visible(light, points).all()
    assert not scene.occluded(points, light - points, skip=hits.face[lit], t_min=1e-5).any()
    shaded = ((light - hits.position) * hits.normal).sum(1) < -100
    assert not scene.visible(hits.position[shaded], light).any()


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(("away", "thickness"), [(1000.0, 1), (0.0, 0.01)])
def test_points_on_an_instance_are_visible(on, away, thickness, with_gradients):
    (vertices, faces), centre = box(3, 4, 5), torch.tensor([away, 0, 0])
    for _ in range(4):
        scene, matrix = on.scene(), placement(scale=(1, thickness, 2), dtype=torch.float32)
        eyes = on(moved(torch.rand(10, 1, 3) - 0.5, matrix)).requires_grad_(with_gradients)
        matrix[:3, 3] = -matrix[:3, :3] @ centre
        scene.add_mesh(on(vertices + centre), on(faces), on(matrix))
        points = scene.intersect(eyes, on(torch.randn(300, 3))).position
        assert scene.visible(points, eyes).all()
        assert scene.visible(eyes, points).all()
        assert not scene.visible(eyes, points * 1.01).any()


def test_faces_to_skip(on):
    vertices, faces = square()
    scene = on.scene(
        *soup(torch.stack([vertices[faces[0]] + torch.tensor([0, 0, -z]) for z in range(3)]))
    )
    origins = on([0.6, 0.2, 1]).expand(3, 3)
    assert scene.intersect(origins, on(DOWN), skip=on([0, 1, -1])).face.tolist() == [1, 0, 0]
    assert scene.intersect(origins, on(DOWN), skip=on([[0, 1], [0, 2], [2, 1]])).face.tolist() == [
        2,
        1,
        0,
    ]
    assert scene.visible(origins, on([0.6, 0.2, -0.5]), skip=on([0, 1, -1]).int()).tolist() == [
        True,
        False,
        False,
    ]


def test_visibility_of_odd_segments(on):
    scene, point = on.scene(*square()), on([0.5, 0.2, 1])
    ends = on([[0.5, 0.2, 1], [0.5, 0.2, 0], [0.5, 0.2, -1e-3], [math.nan, 0, 0], [0, 0, 2]])
    assert scene.visible(point, ends).tolist() == [True, True, False, False, True]
    assert not scene.visible(point, ends, active=on(False)).any()


def test_chains(on):
    scene = on.scene(*square())
    line = on(
        [[0.2, 0.7, 1], [0.2, 0.7, 0], [0.7, 0.2, 1], [0.7, 0.2, -1], [0.2, 0.7, -1], [0.2, 0.7, 1]]
    )
    found = scene.visible_chain(line, on([5, 3, 2, 0, 2]), active=on([True] * 4 + [False]))
    assert found.visible.tolist() == [False, False, True, True, False]
    assert (found.segment.tolist(), found.face.tolist()) == ([2, 2, -1, -1, -1], [0, 0, -1, -1, -1])
    found = scene.visible_chain(line, skip=on([-1, -1, 0, -1, -1]))
    assert (found.segment, found.face) == (4, 1)


def test_the_visibility_of_an_edge(on):
    scene, source = on.scene(*square()), on([0.5, 0.5, 1])
    start, ends = on([0.4, 0.5, -1]), on([[0.6, 0.5, -1], [1.8, 0.5, -1]])
    assert scene.visible_edge(source, start, ends).tolist() == [False, True]
    assert scene.visible_edge(source, start, ends, (0, 0.5)).tolist() == [False, False]


def test_reflections_between_two_mirrors(on):
    chain = on.scene(*box(100, 100, 2)).trace_reflections(
        on([0.0, 0.5, 0]), on([20.0, 0, 1]), 2, t_max=1.5
    )
    assert_near(chain.t, torch.tensor([1, 1.5]))
    assert_near(chain.image_source, torch.tensor([[0, 0.5, 2], [100, 0.5, 2]]))
    lost = on.scene(*square()).trace_reflections(on([0.5, 0.2, 1]), on(DOWN), 3)
    assert (lost.t.tolist(), lost.face.tolist()) == ([1, math.inf, math.inf], [0, -1, -1])
    assert not lost.image_source[1:].any()


def test_inside_a_sphere(on):
    scene = on.scene(*sphere(2, 2.0))
    assert scene.contains(on(torch.eye(3))).all()
    assert scene.contains(on([[0.0, 0, 0], [3, 0, 0], [math.nan, 0, 0]])).tolist() == [
        True,
        False,
        False,
    ]
    assert_near(scene.signed_distance(on([[0.0, 0, 0], [0, 0, 5]])), torch.tensor([-2.0, 3]), 0.02)


def test_inside_whatever_the_winding_and_where_shapes_overlap(on):
    vertices, faces = box()
    points = on(torch.rand(3000, 3) * 5 - 2)
    first, second = (points.abs() < 1).all(1), ((points - 1).abs() < 1).all(1)
    flipped = torch.where(torch.rand(len(faces), 1) < 0.5, faces, faces.flip(1))
    for own in (faces.flip(1), flipped):
        assert torch.equal(on.scene(vertices, own).contains(points), first)
    both = on.scene(vertices, faces)
    both.add_mesh(on(vertices + 1), on(faces))
    assert torch.equal(both.contains(points), first | second)
    hollow = on.scene(vertices, faces)
    hollow.add_mesh(on(vertices / 2), on(faces.flip(1)))
    assert torch.equal(hollow.contains(points), first & ~(points.abs() < 0.5).all(1))


def test_a_crossing_through_a_vertex_counts_once(on):
    """The vertices lie exactly on the first lines that `contains` tries."""
    lines = torch.tensor([[1, 0.1373, 0.2191], [0.2191, 1, 0.1373], [0.001373, 0.002191, 1]])
    faces = [[x, y, z] for x in (0, 3) for y in (1, 4) for z in (2, 5)]
    assert on.scene(torch.cat([lines, -lines]), faces).contains(on([0.0, 0, 0]))


def test_edges_tie_by_id_and_run_out(on):
    scene = on.scene(*square())
    assert scene.edges.tolist() == [[0, 1], [0, 2], [0, 3], [1, 2], [2, 3]]
    found = scene.nearest_edges(on([1.3, 1.7, 0.9]), 7)
    assert found.edge.tolist() == [1, 3, 4, 2, 0, -1, -1]
    assert found.distance[0] == found.distance[2]
    assert found.boundary.tolist() == [False, True, True, True, True, False, False]
    assert found.distance[5:].tolist() == [math.inf] * 2
    assert not found.position[5:].any()
    assert scene.nearest_edge_to_ray(on([1.3, 1.7, 0.9]), on(DOWN)).edge == 1


def test_edges_are_found_at_any_distance_unless_it_is_limited(on):
    scene, point = on.scene(*square()), on([1000.0, 0.5, 0])
    assert scene.nearest_edges(point).distance == 999
    assert scene.nearest_edge_to_ray(point, on([0.0, 0, 1])).distance == 999
    assert scene.nearest_edges(point, max_distance=on([998.0, 999])).edge.tolist() == [[-1], [3]]
    assert scene.closest_point(point, max_distance=998).face == -1


def test_a_ray_parallel_to_an_edge_or_without_a_direction(on):
    scene = on.scene(*square())
    found = scene.nearest_edge_to_ray(on([-3, -0.25, 0]), on([[1.0, 0, 0], [0, 0, 0]]))
    assert_near(found.distance, torch.tensor([0.25, math.hypot(3, 0.25)]))


def test_the_edge_mask(on):
    scene, point = on.scene(*square()), on([0.6, 0.5, 0])
    assert scene.nearest_edges(point).edge == 1
    mask = scene.boundary
    scene.edge_mask = mask
    mask[:] = False
    assert scene.nearest_edges(point, 5).edge.tolist() == [3, 0, 4, 2, -1]
    assert scene.nearest_edge_to_ray(point, on(DOWN)).edge == 3
    assert scene.occluded(on([0.6, 0.5, 1]), on(DOWN))
    scene.add_instance(0, on(placement((0, 0, 0.01), turn=False)))
    assert scene.nearest_edges(point, 2).edge.tolist() == [6, 3]
    scene.edge_mask = torch.zeros_like(scene.edge_mask)
    assert scene.nearest_edges(point).edge == -1
    scene.edge_mask = None
    assert scene.nearest_edges(point).edge == 1


def test_an_edge_of_three_faces_is_listed_once(on):
    scene = on.scene(torch.randn(5, 3), [[0, 1, 2], [0, 1, 3], [1, 0, 4], [2, 2, 3]])
    assert scene.edges.tolist() == [[0, 1], [0, 2], [0, 3], [0, 4], [1, 2], [1, 3], [1, 4], [2, 3]]
    assert scene.boundary.tolist() == [False] + [True] * 7


def test_faces_without_area_and_doubled_ones(on):
    vertices = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [2, 2, 1], [1, 1, 1]])
    scene = on.scene(vertices, [[3, 4, 5], [3, 3, 3], [0, 1, 2], [0, 1, 2]])
    hits = scene.intersect(on([[0.25, 0.25, 2], [0, 0, 2]]), on(DOWN))
    assert hits.t.tolist() == [2, 2]
    assert hits.face[0] == 2
    assert scene.trace_reflections(on([0.25, 0.25, 2]), on(DOWN), 2).valid.tolist() == [True, False]
    near = scene.closest_point(on([1.5, 1.5, 3]))
    assert (near.face, near.distance, near.normal.tolist()) == (0, 2, [0, 0, 0])


def test_faces_whose_area_is_only_rounding(on):
    triangles = torch.randn(300, 1, 3) + torch.randn(300, 1, 3) * torch.randn(300, 3, 1)
    on_lines = triangles[:, 0].lerp(triangles[:, 1], 3 * torch.rand(300, 1) - 1)
    points = torch.cat([on_lines, on_lines + 0.01 * torch.randn(300, 3)])
    found = on_cpu(on.scene(*soup(triangles)).closest_point(on(points)))
    edges = triangles.double()[:, [[0, 1], [1, 2], [0, 2]]].flatten(0, 1)
    nearest = oracle.edge_distance(points.double()[:, None], edges).amin(1)
    for distance in (found.distance, (found.position - points).norm(dim=1)):
        assert (distance - nearest).abs().max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("power", [-40, -20, 20, 40])
def test_a_change_of_unit_changes_nothing_else(on, dtype, power):
    vertices, faces = lumpy(2, dtype)
    origins, directions = (on(t, dtype) for t in rays_about(vertices, faces, 200))

    def ask(unit):
        scene, points = on.scene(vertices * unit, faces), origins * unit
        hits, chain = (
            scene.intersect(points, directions),
            scene.trace_reflections(points, directions, 3),
        )
        edges, beside = (
            scene.nearest_edges(points, 3),
            scene.nearest_edge_to_ray(points, directions),
        )
        lengths = (
            hits.t,
            chain.position,
            edges.distance,
            beside.distance,
            scene.signed_distance(points),
        )
        others = (
            hits.face,
            hits.normal,
            chain.face,
            edges.edge,
            scene.visible(points, points.roll(1, 0)),
        )
        return [length / unit for length in lengths] + list(others)

    assert all(map(torch.equal, ask(2.0**power), ask(1.0)))


def test_detail_on_a_huge_ground(on):
    vertices, faces = lumpy(3, torch.float32)
    scene = on.scene(vertices + torch.tensor([0, 0, 2.0]), faces)
    scene.add_mesh(on((square()[0] - torch.tensor([0.4, 0.6, 0])) * 1e6), on(square()[1]))
    hits = scene.intersect(on([5.0, 0, 1]), on([3.0, 1, -1]))
    assert (hits.t, hits.shape) == (1, 1)
    assert not scene.visible(on([5.0, 0, 0.01]), on([9.0, 0, -0.01]))


def shrinking(count, ratio):
    sizes = ratio ** torch.arange(count, dtype=torch.float64)
    return (torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]]) * sizes[:, None, None]).float()


@pytest.mark.parametrize("quality", ["best", "fast"])
@pytest.mark.parametrize("triangles", [(10**5, 1.0), (10**5, 0.9995), (300, 0.8)], ids=str)
def test_deep_bvhs(on, quality, triangles):
    triangles = shrinking(*triangles)
    scene, exact = on.scene(*soup(triangles), quality=quality), by_coordinate(triangles.double())
    sizes = triangles[torch.linspace(0, len(triangles) - 1, 6).long(), 0, :1]
    origins, directions = sizes * 0.3 * torch.rand(6, 3), torch.rand(6, 3) + 0.1
    t = oracle.intersect(origins.double(), directions.double(), exact).amin(1)
    hits = on_cpu(scene.intersect(on(origins), on(directions)))
    scale = sizes[:, 0].double()
    assert ((hits.t - t).abs() <= 1e-5 * scale).all()
    if triangles[0].equal(triangles[-1]) and on.name != "optix":
        assert (hits.face == 0).all()
    # Squared distances below float32's range count as equal.
    wide = scale > 1e-15
    nearest = oracle.triangle_distance(origins.double()[:, None], exact).amin(1)
    found = on_cpu(scene.closest_point(on(origins)))
    assert ((found.distance - nearest).abs() <= 1e-5 * scale)[wide].all()
    edges = by_coordinate(exact.flatten(0, 1)[scene.edges.cpu()])
    nearest = oracle.edge_distance(origins.double()[:, None], edges).topk(16, largest=False).values
    found = on_cpu(scene.nearest_edges(on(origins), 16))
    assert ((found.distance - nearest).abs() <= 1e-5 * (scale[:, None] + nearest))[wide].all()


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e38])
def test_a_bad_row_stays_in_its_row(on, poison):
    vertices, faces = lumpy(1, torch.float32)
    scene = on.scene(vertices, faces)
    first, second = (on(t, torch.float32) for t in rays_about(vertices, faces, 40))

    def ask(a, b):
        records = scene.intersect(a, b), scene.trace_reflections(a, b, 2), scene.nearest_edges(a, 2)
        records += scene.nearest_edge_to_ray(a, b), scene.closest_point(a)
        return [field for record in records for field in record] + [
            scene.visible(a, b),
            scene.signed_distance(a),
        ]

    expected, bad = ask(first, second), (first.clone(), second.clone())
    bad[0][0, 1] = bad[1][1, 2] = poison
    bad[1][2] = 0
    found = ask(*bad)
    assert all(torch.equal(a[3:], b[3:]) for a, b in zip(found, expected, strict=True))
    assert found[1][[0, 2]].tolist() == [-1, -1]
    assert not any(field.isnan().any() for field in found)


def test_many_points_are_answered_in_their_own_rows(on):
    vertices, faces = lumpy(2, torch.float32)
    scene, points = on.scene(vertices, faces), on(points_about(vertices, 20000), torch.float32)
    for ask in (scene.signed_distance, lambda p: scene.nearest_edges(p, 2).edge):
        assert torch.equal(ask(points), torch.cat([ask(some) for some in points.split(5000)]))


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.integers(1, 150), st.sampled_from(["best", "fast"]), st.booleans())
def test_any_soup_of_triangles(on, seed, count, quality, on_a_lattice):
    torch.manual_seed(seed)
    triangles = torch.randn(count, 1, 3) + torch.randn(count, 3, 3) * torch.rand(count, 1, 1)
    vertices, faces = soup((triangles.round() if on_a_lattice else triangles).double())
    scene, origins = on.scene(vertices, faces, quality=quality), torch.randn(30, 3).double()
    directions = torch.randn_like(origins)
    hits = on_cpu(scene.intersect(on(origins), on(directions)))
    assert_first_hits(hits.t, hits.face, origins, directions, vertices[faces], 1e-5)
    nearest = oracle.triangle_distance(origins[:, None], vertices[faces]).amin(1)
    assert_near(scene.closest_point(on(origins)).distance, nearest, 1e-6)
    edges = vertices[oracle.mesh_edges(faces)[0]]
    nearest = oracle.ray_edge_distance(origins[:, None], directions[:, None], 0.7, edges).amin(1)
    assert_near(scene.nearest_edge_to_ray(on(origins), on(directions), 0.7).distance, nearest, 1e-5)
