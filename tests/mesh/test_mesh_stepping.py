"""Going on past a hit, with `t_min=hits.t, skip=hits.face`."""

import math

import pytest
import torch
from mesh_helpers import box, moved, placement

from raygrid.reference import mesh as oracle

F32, F64 = torch.float32, torch.float64
every_dtype = pytest.mark.parametrize(
    ("scene_dtype", "ray_dtype"), [(F32, F32), (F64, F64), (F64, F32), (F32, F64)], ids=str
)


def stacked_boxes(on, dtype, instanced):
    """Two that share a wall, and a thin plate just above. Also gives their triangles."""
    (vertices, faces), turn = box(1, 1, 1, dtype=dtype), placement((0.3, 0.2, 0.1))
    layers = ((0, -0.5), 1), ((0, 0.5), 1), ((0, 1.03), 0.02)
    matrices = [turn @ placement((0, *at), (1, 1, height), turn=False) for at, height in layers]
    scene, triangles = on.scene(), []
    for matrix in (m.to(dtype) for m in matrices):
        own = moved(vertices.double(), matrix.double())
        scene.add_mesh(*map(on, (vertices, faces, matrix) if instanced else (own.to(dtype), faces)))
        triangles.append(own[faces])
    return scene, torch.cat(triangles)


def rays(dtype, distance, count=400):
    directions = torch.nn.functional.normalize(torch.randn(count, 3).double())
    origins = torch.rand(count, 3) - 0.2 - distance * directions
    return origins.to(dtype), directions.to(dtype)


def every_hit(first_hit):
    """[rays, steps] of t, ending in infinity."""
    t, face = first_hit(0.0, None)
    steps = [t]
    while (face >= 0).any():
        assert len(steps) < 10
        t, face = first_hit(t.detach(), face)
        assert ((t > steps[-1]) | (t == math.inf)).all()
        steps.append(t)
    return torch.stack(steps, 1).detach().cpu().double()


@every_dtype
@pytest.mark.parametrize("distance", [3, 3000])
@pytest.mark.parametrize("instanced", [False, True])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_each_step_advances_and_no_surface_is_lost(
    on, scene_dtype, ray_dtype, distance, instanced, with_gradients
):
    scene, triangles = stacked_boxes(on, scene_dtype, instanced)
    origins, directions = rays(ray_dtype, distance)
    given = on(origins).clone().requires_grad_(with_gradients), on(directions)
    found = every_hit(lambda t, face: scene.intersect(*given, t_min=t, skip=face)[:2])
    expected = oracle.intersect(origins.double(), directions.double(), triangles, margin=-1e-2)
    gaps = (expected[:, :, None] - found[:, None]).abs().nan_to_num(math.inf).amin(2)
    tolerance = 1e-3 if distance > 3 and F64 not in (scene_dtype, ray_dtype) else 1e-4
    assert expected.isfinite().sum() > 600
    assert gaps[expected.isfinite()].max() < tolerance


@every_dtype
@pytest.mark.parametrize("distance", [3, 3000])
def test_both_limits_exclude_the_t_that_was_reported(on, scene_dtype, ray_dtype, distance):
    scene, given = stacked_boxes(on, scene_dtype, False)[0], [*map(on, rays(ray_dtype, distance))]
    t = scene.intersect(*given).t
    assert (scene.intersect(*given, t_max=t).face == -1).all()
    every_hit(lambda t, _: scene.intersect(*given, t_min=t, fields=())[:2])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_first_leg_of_a_reflection_advances_too(on, dtype):
    def first_leg(t, face):
        chain = scene.trace_reflections(*given, 2, t_min=t, skip=face)
        assert ((chain.face[:, 1] != chain.face[:, 0]) | ~chain.valid[:, 0]).all()
        return chain.t[:, 0], chain.face[:, 0]

    scene, given = stacked_boxes(on, dtype, True)[0], [*map(on, rays(dtype, 3))]
    assert every_hit(first_leg).isfinite().sum() > 600


@every_dtype
def test_compiled_steps_are_the_same(on, scene_dtype, ray_dtype):
    def first_hit(t, face):
        return scene.intersect(*given, t_min=t, skip=face)[:2]

    torch.compiler.reset()
    scene, given = stacked_boxes(on, scene_dtype, True)[0], [*map(on, rays(ray_dtype, 3))]
    compiled = torch.compile(first_hit, fullgraph=True, backend="eager")
    assert torch.equal(every_hit(compiled), every_hit(first_hit))
