"""Several shapes, instances, updates and backends."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_near
from mesh_helpers import (
    DOWN,
    Backend,
    box,
    height_at,
    lumpy,
    moved,
    placement,
    rays_about,
    square,
)

import raygrid


def answers(scene, origins, directions):
    return {
        "hits": scene.intersect(origins, directions),
        "chain": scene.trace_reflections(origins, directions, 2),
        "closest": scene.closest_point(origins),
        "edges": scene.nearest_edges(origins, 3),
        "beside": scene.nearest_edge_to_ray(origins, directions, 0.5),
        "visible": scene.visible(origins, origins + directions),
        "inside": scene.contains(origins),
    }


def assert_alike(scene, other, origins, directions):
    """Ids are compared only for rays, since several faces and edges tie at a vertex."""
    found, expected = answers(scene, origins, directions), answers(other, origins, directions)
    for name in ("visible", "inside"):
        assert torch.equal(found.pop(name), expected.pop(name))
    for name, record in found.items():
        for field in (
            ("t", "distance", "face", "shape", "normal")
            if name in ("hits", "chain")
            else ("distance",)
        ):
            if field in record._fields:
                torch.testing.assert_close(
                    getattr(record, field), getattr(expected[name], field), rtol=1e-4, atol=1e-4
                )


@pytest.fixture
def town(on):
    """A scene with every kind of shape, and the same with each shape as a plain mesh."""
    blob, cube, batch = (
        lumpy(1),
        box(dtype=torch.float64),
        torch.stack([placement((0, 4 * i, 4)) for i in (-1, 0, 1)]),
    )
    squashed, mirrored = placement((4, 0, 0), (1, 0.01, 2)), placement((-4, 0, 0), (-1, 1, 1))
    scene, shapes = on.scene(), []

    def note(shape, mesh, *matrices):
        assert shape == len(shapes)
        shapes.extend(
            (moved(mesh[0], matrix), mesh[1]) for matrix in matrices or [torch.eye(4).double()]
        )

    for mesh in ((cube[0] + 7, cube[1]), (cube[0] - 7, cube[1]), blob):
        note(scene.add_mesh(*map(on, mesh)), mesh)
    note(scene.add_instance(2, on(squashed)), blob, squashed)
    note(
        scene.add_mesh(on(torch.empty(0, 3)), on(torch.empty(0, 3).long())),
        (torch.empty(0, 3).double(), cube[1][:0]),
    )
    note(scene.add_mesh(*map(on, cube), on(mirrored)), cube, mirrored)
    note(scene.add_instance(3, on(batch)), blob, *batch)
    plain = on.scene()
    for mesh in shapes:
        plain.add_mesh(*map(on, mesh))
    starts = np.cumsum([0] + [len(vertices) for vertices, _ in shapes])
    whole = (
        torch.cat([v for v, _ in shapes]),
        torch.cat([f + s for (_, f), s in zip(shapes, starts, strict=False)]),
    )
    return scene, plain, [on(t) for t in rays_about(*whole, 400)]


def test_instances_answer_as_plain_meshes_would(town):
    scene, plain, rays = town
    assert_alike(scene, plain, *rays)
    assert scene.intersect(*rays).shape.unique().tolist() == [-1, 0, 1, 2, 3, 5, 6, 7, 8]
    assert scene.face_offsets.tolist() == [0, 12, 24, 104, 184, 184, 196, 276, 356, 436]
    for name in ("face_offsets", "edge_offsets", "edges", "boundary"):
        assert torch.equal(getattr(scene, name), getattr(plain, name))
    found = scene.nearest_edges(rays[0], 2)
    assert torch.equal(
        found.shape, torch.searchsorted(scene.edge_offsets, found.edge, right=True) - 1
    )


def test_results_are_the_same_with_gradients(town):
    scene, _, (origins, directions) = town
    expected = answers(scene, origins, directions)
    for name, found in answers(scene, origins.clone().requires_grad_(), directions).items():
        torch.testing.assert_close(found, expected[name], rtol=1e-7, atol=1e-7)


def test_instances_share_their_blas(on):
    scene = on.scene(*lumpy(4))
    alone = scene.tree_bytes
    scene.add_instance(0, on(torch.stack([placement((3 * i, 0, 0)) for i in range(1, 200)])))
    assert scene.tree_bytes < 1.2 * alone
    assert scene.intersect(on([3.0 * 150, 0, 5]), on(DOWN)).shape == 150


def test_interpolation(town, on):
    scene, plain, rays = town
    hits = plain.intersect(*rays)
    vertices = [mesh.vertices for mesh in plain._shapes.meshes]
    assert_near(plain.interpolate(hits, vertices), hits.position, 1e-9)
    near = plain.closest_point(rays[0].view(4, -1, 3))
    assert_near(plain.interpolate(near, torch.cat(vertices)[:, 2]), near.position[..., 2], 1e-9)
    labels = [
        on(torch.full((len(mesh.vertices), 2, 1), i + 1.0))
        for i, mesh in enumerate(scene._shapes.meshes)
    ]
    expected = on([1.0, 2, 3, 3, 4, 5, 3, 3, 3, 0])[hits.shape]
    assert_near(
        scene.interpolate(scene.intersect(*rays), labels), expected[:, None, None].expand(-1, 2, 1)
    )


@pytest.mark.parametrize("quality", ["best", "fast"])
def test_a_refit_answers_as_a_new_scene(on, quality):
    vertices, faces = lumpy(3)
    scene = on.scene(vertices, faces, quality=quality)
    scene.build(edges=True)
    for new in (
        vertices * 1.1 + 0.3,
        vertices[torch.randperm(len(vertices))],
        vertices * 1e-3 + 1e4,
    ):
        scene.set_vertices(0, on(new))
        assert_alike(scene, on.scene(new, faces), *map(on, rays_about(new, faces, 60)))


def test_no_answer_is_stale(on):
    vertices, faces = map(on, square())
    scene, lift = on.scene(vertices, faces), on([0.0, 0, 1])
    assert height_at(scene, on) == 0
    vertices += lift
    assert height_at(scene, on) == 1
    faces.zero_()
    scene.set_vertices(0, vertices + lift)
    assert height_at(scene, on) == 2
    matrix = on(placement((0, 0, 1), turn=False, dtype=torch.float32))
    scene.set_transform(0, matrix)
    assert height_at(scene, on) == 3
    matrix[2, 3] += 1
    assert height_at(scene, on) == 4
    parameter = torch.nn.Parameter(vertices)
    scene.set_vertices(0, parameter)
    assert height_at(scene, on) == 3
    parameter.data += lift
    assert height_at(scene, on) == 4
    scene.add_instance(0, placement((5, 0, 3), turn=False).tolist())
    assert height_at(scene, on, 5.5) == 5
    scene.rebuild()
    assert height_at(scene, on) == 4


@pytest.mark.parametrize(
    "optimiser",
    [partial(torch.optim.Adam, fused=True), raygrid.FusedAdam],
    ids=["torch", "raygrid"],
)
def test_a_part_of_a_parameter_follows_a_fused_optimiser(on, optimiser):
    vertices, faces = map(on, square())
    both = torch.nn.Parameter(torch.stack([vertices, vertices]))
    scene = on.scene(both[1], faces)
    both.grad = torch.zeros_like(both).index_fill(2, on([2]), -1)
    optimiser([both], lr=2.0).step()
    with torch.no_grad():
        assert_near(scene.intersect(on([-1.5, 0.25, 4]), on([1.0, 0, -1])).t, torch.tensor(2.0))


def test_a_result_outlives_a_change(on):
    vertices, faces = map(on, square())
    chain = on.scene(vertices, faces).trace_reflections(on([0.5, 0.25, 1]), on(DOWN), 1)
    vertices += 5
    assert chain.image_source.tolist() == [[0.5, 0.25, -1]]


def test_inference_mode(on):
    with torch.inference_mode():
        vertices, faces = map(on, square())
        scene = on.scene(vertices, faces)
        vertices += on([0.0, 0, 1])
        assert height_at(scene, on) == 1
    vertices = on(square()[0]).requires_grad_()
    scene.set_vertices(0, vertices)
    scene.closest_point(on([0.5, 0.25, 1])).distance.backward()
    assert_near(vertices.grad.sum(0), torch.tensor([0.0, 0, -1]))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda scene: pickle.loads(pickle.dumps(scene))]
)
def test_a_copy_is_its_own_scene(on, duplicate):
    scene = on.scene(*square())
    other = duplicate(scene)
    other.set_vertices(0, on(square()[0] + torch.tensor([0, 0, 2.0])))
    assert (height_at(scene, on), height_at(other, on)) == (0, 2)


def test_threads_share_a_scene(on):
    vertices, faces = lumpy(3)
    rays = [on(t) for t in rays_about(vertices, faces, 500)]
    expected, scene = answers(on.scene(vertices, faces), *rays), on.scene()
    scene.add_mesh(on(vertices), on(faces))

    def ask(_):
        if on.device == "cpu":
            return answers(scene, *rays)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            found = answers(scene, *rays)
        stream.synchronize()
        return found

    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(ask, range(8)):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("contents", ["nothing", "no vertices", "no faces"])
def test_empty_scenes(on, contents):
    vertices = torch.rand(5 if contents == "no faces" else 0, 3)
    scene = on.scene(*(() if contents == "nothing" else (vertices, torch.empty(0, 3).long())))
    for points in (on(torch.rand(4, 3)), on(torch.rand(4, 3)).requires_grad_()):
        found = answers(scene, points, points)
        assert found.pop("visible").all()
        assert not found.pop("inside").any()
        for record in found.values():
            assert (record[0] == math.inf).all()
            assert (record.shape == -1).all()
        assert scene.specular_paths(points, points + 1, 2).order.tolist() == [0] * 4


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3)], ids=str)
@pytest.mark.parametrize("with_gradients", [False, True])
def test_batch_shapes(on, batch, with_gradients):
    scene, points = on.scene(*box()), on(torch.rand(*batch, 3)).requires_grad_(with_gradients)
    found = answers(scene, points, on(DOWN))
    assert found["hits"].t.shape == found["inside"].shape == found["beside"].t.shape == batch
    assert found["chain"].position.shape == (*batch, 2, 3)
    assert found["edges"].boundary.shape == (*batch, 3)
    assert scene.visible_chain(points[..., None, :] * on(torch.rand(4, 1))).face.shape == batch
    assert scene.specular_paths(points, on([0.1, 0.2, -0.3]), 1).length.shape == (
        7 * math.prod(batch),
    )


def test_dtypes(on):
    vertices, faces = box()
    for scene_dtype, query_dtype, expected in [
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float64, torch.float32, torch.float64),
        (torch.float32, torch.float64, torch.float64),
    ]:
        hits = on.scene(vertices.to(scene_dtype), faces.to(torch.uint8)).intersect(
            on([0.25, 0, 3], query_dtype), on(DOWN, query_dtype)
        )
        assert (hits.t, hits.t.dtype, hits.normal.dtype) == (2, expected, expected)


def test_arrays_and_lists():
    vertices, faces = box()
    for mesh in (
        (vertices.numpy(), faces.numpy().astype(np.uint32)),
        (vertices.int().tolist(), faces.tolist()),
        (vertices.numpy()[:, ::-1], faces.numpy()[:, ::-1]),
    ):
        assert raygrid.Scene(*mesh).signed_distance(torch.zeros(3)) == -1


def test_numpy_scalars(on):
    scene = on.scene(*square())
    scene.set_transform(np.int64(0), placement((0, 0, 1), turn=False).tolist())
    found = scene.nearest_edges(on([0.0, 0, 3]), np.int32(4), max_distance=np.float32(2))
    assert found.edge.tolist() == [0, 1, 2, -1]


def test_arrays_and_lists_far_from_the_origin_are_not_rounded():
    (vertices, faces), far = box(), placement((528980.85, 0, 0), turn=False)
    points = moved(vertices.double(), far)
    placed, replaced = raygrid.Scene(), raygrid.Scene(points + 1, faces)
    placed.add_mesh(vertices, faces, far.numpy())
    replaced.set_vertices(0, points.tolist())
    for scene in (placed, replaced, raygrid.Scene(points.tolist(), faces)):
        assert_near(scene.signed_distance(far[:3, 3]), torch.tensor(-1.0), 1e-9)
    scene = raygrid.Scene(vertices, faces)
    scene.add_mesh(vertices.tolist(), faces, torch.eye(4).tolist())
    assert scene.signed_distance(torch.zeros(3)).dtype == torch.float32


def test_the_default_device_does_not_matter(town, on):
    scene, plain, rays = town
    expected, matrix = answers(plain, *rays)["hits"].face, on(placement((4, 0, 0), (0.1,) * 3))
    with torch.device("meta"):
        found = answers(scene, *rays)["hits"].face
        assert scene.add_instance(0, matrix) == 9
    assert torch.equal(found, expected)


def test_a_backend_for_another_device():
    for backend in ("cuda", "optix"):
        with pytest.raises(
            ValueError, match=f"backend '{backend}' needs vertices on cuda, not on cpu"
        ):
            raygrid.Scene(*box(), backend=backend)
    assert raygrid.Scene(*box()).backend == "cpu"
    with pytest.raises(ValueError, match="vertices must be on the CPU or on CUDA, not on meta"):
        raygrid.Scene(*(t.to("meta") for t in box()))


@pytest.mark.cuda
def test_optix_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("RAYGRID_DISABLE_OPTIX", "1")
    mesh = [t.cuda() for t in box()]
    assert raygrid.Scene(*mesh).backend == "cuda"
    with pytest.raises(RuntimeError, match="RAYGRID_DISABLE_OPTIX is set"):
        raygrid.Scene(*mesh, backend="optix")


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["cuda", "optix"])
def test_a_cuda_graph_follows_moving_vertices(backend):
    on = Backend(backend)
    vertices, faces = map(on, square())
    scene, ray = on.scene(vertices, faces), (on([0.5, 0.25, 9]), on(DOWN))
    scene.intersect(*ray)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        hits = scene.intersect(*ray)
        vertices[:, 2] += 1
    for height in (0, 1, 2):
        graph.replay()
        assert (hits.t, hits.position[2]) == (9 - height, height)
        assert scene.intersect(*ray).t == 8 - height
    assert scene.backend == backend
    scene.rebuild()
    vertices[:, 2] = 5
    graph.replay()
    assert (hits.t, scene.intersect(*ray).t) == (4, 3)


@pytest.mark.cuda
def test_bvhs_must_be_built_before_a_capture():
    scene, point = Backend("cuda").scene(*square()), torch.zeros(3, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        point += 1
        with pytest.raises(RuntimeError, match=r"build\(edges=True\) before capturing"):
            scene.nearest_edges(point)
