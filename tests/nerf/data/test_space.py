import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from raygrid import Camera, nerf
from raygrid.nerf.cameras.views import look_at, orbit
from raygrid.nerf.data.bounds import fit_space

UP = torch.tensor([0.0, 0, 1], dtype=torch.float64)
RING = [(math.cos(i * math.pi / 6), math.sin(i * math.pi / 6), 0) for i in range(12)]
RIGS = {
    "inward": [((3 * x, 3 * y, 1), (0, 0, 0)) for x, y, _ in RING],
    "forward": [((x, 0, z), (x, 1, z)) for x, z, _ in RING],
    "converging": [((x, 0, z), (0, 5, 0)) for x, z, _ in RING],
    "outward": [((x, y, 0), (2 * x, 2 * y, 0)) for x, y, _ in RING],
    "panorama": [((0, 0, 0), target) for target in RING],
    "single": [((1, 2, 3), (1, 3, 3))],
}


@pytest.fixture(scope="module")
def frames(small_capture):
    return nerf.load_capture(small_capture).train


def rig(frames, name):
    """Opaque photos from each of a rig's positions, towards its targets."""
    poses = [look_at(*UP.new_tensor(pair), UP) for pair in RIGS[name]]
    cameras = [Camera(pose, 8, 8, 8, 8, 4, 4) for pose in poses]
    return nerf.PhotoSet([nerf.Frame(frames[0].path, camera, False) for camera in cameras])


def corners(space, levels=1):
    half = UP.new_tensor(space.half_size) * space.scale * 2 ** (levels - 1)
    return UP.new_tensor(space.centre) - half, UP.new_tensor(space.centre) + half


def test_alpha_gives_a_tight_box(frames):
    space = fit_space(nerf.PhotoSet(frames))
    assert (space.levels, max(space.half_size)) == (1, 1)
    low, high = corners(space)
    # The table and the large ball. No camera sees under the table, so that side is looser.
    below, above = UP.new_tensor([-1.15, -1.15, 0]) - low, high - UP.new_tensor([1.15, 1.15, 0.84])
    assert min(below.min(), above.min()) >= 0
    assert max(below[:2].max(), above.max()) < 0.25
    assert below[2] < 1.1


@pytest.mark.parametrize("fails", [False, True])
def test_carving_limits_no_thread_but_its_own_and_only_meanwhile(frames, monkeypatch, fails):
    def watched(*arguments):
        with ThreadPoolExecutor(1) as other:
            counts.add((torch.get_num_threads(), other.submit(torch.get_num_threads).result()))
        if fails:
            raise MemoryError
        return project(*arguments)

    photos, threads = nerf.PhotoSet(frames), torch.get_num_threads()
    project, counts = Camera.project, set()
    monkeypatch.setattr(Camera, "project", watched)
    torch.set_num_threads(3)
    try:
        before = torch.__config__.parallel_info()
        with pytest.raises(MemoryError) if fails else nullcontext():
            fit_space(photos)
        assert counts == {(1, 3)}
        assert torch.__config__.parallel_info() == before
    finally:
        torch.set_num_threads(threads)


def test_without_alpha_the_scene_is_unbounded_about_the_cameras_target(frames):
    space = fit_space(nerf.PhotoSet([replace(frame, has_alpha=False) for frame in frames]))
    assert space.contracted
    assert space.centre == pytest.approx((0, 0, 0.15), abs=1e-6)
    assert space.camera_distance * space.scale == pytest.approx(3.6)


def test_alpha_that_hides_nothing_is_as_none(frames):
    photos = nerf.PhotoSet(frames)
    photos.pixels[:, 3] = 255
    opaque = nerf.PhotoSet([replace(frame, has_alpha=False) for frame in frames])
    assert fit_space(photos) == fit_space(opaque)


@pytest.mark.parametrize("name", ["forward", "single"])
def test_parallel_cameras_have_the_scene_ahead(frames, name):
    photos = rig(frames, name)
    space = fit_space(photos)
    x, y, z = UP.new_tensor(space.centre) - sum(c.position for c in photos.cameras) / len(photos)
    assert space.contracted
    assert y > 0
    assert (x, z) == pytest.approx((0, 0), abs=1e-9)
    assert y == pytest.approx(space.camera_distance * space.scale, rel=0.1)


@pytest.mark.parametrize(
    ("name", "depths", "distance"),
    [
        ("forward", (20, 60), 30),
        ("converging", (20, 60), 30),
        ("converging", (3, 9), math.sqrt(26)),
        ("inward", (20, 60), math.sqrt(10)),
    ],
)
def test_known_depths_place_a_scene_that_the_cameras_face(frames, name, depths, distance):
    known = [replace(frame, depth_range=depths) for frame in rig(frames, name).frames]
    space = fit_space(nerf.PhotoSet(known))
    assert space.camera_distance * space.scale == pytest.approx(distance)


@pytest.mark.parametrize(
    ("name", "unknown", "cleared"),
    [("forward", 0, True), ("forward", 1, False), ("inward", 0, False)],
)
def test_space_before_a_forward_facing_scene_starts_and_stays_empty(frames, name, unknown, cleared):
    known = [replace(frame, depth_range=(2, 6)) for frame in rig(frames, name).frames]
    known[:unknown] = [replace(frame, depth_range=None) for frame in known[:unknown]]
    trainer = nerf.Trainer(nerf.PhotoSet(known), "cpu", nerf.Settings(sample_budget=256))
    trainer.refresh_occupancy()
    space, density = trainer.field.space, trainer.state["occupancy_density"]
    camera = space.to_scene(known[0].camera)

    def is_culled(depth):
        point = camera.position + camera.forward * depth / space.scale
        level = max(math.ceil(math.log2(point.abs().max())), 0)
        return bool(
            density[level][tuple(((point / 2**level + 1) / 2 * len(density[0])).long())] < 0
        )

    assert [is_culled(0.8), is_culled(1.9)] == [cleared, False]


@pytest.mark.parametrize("name", ["outward", "panorama"])
def test_cameras_that_face_outward_are_inside_the_scene(frames, name):
    photos = rig(frames, name)
    space = fit_space(photos)
    low, high = corners(space)
    assert space.contracted
    assert space.centre == pytest.approx((0, 0, 0), abs=1e-9)
    assert all(((low < c.position) & (c.position < high)).all() for c in photos.cameras)


@pytest.mark.parametrize("alpha", [True, False])
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_far_from_the_origin_and_in_other_units(frames, alpha, unit):
    shift = UP.new_tensor([528980.85, 183526.1, 40])

    def moved(frame):
        pose = frame.camera.camera_to_world.clone()
        pose[:3, 3] = pose[:3, 3] * unit + shift
        return replace(frame, camera=replace(frame.camera, camera_to_world=pose))

    frames = [replace(frame, has_alpha=alpha) for frame in frames]
    here, there = (fit_space(nerf.PhotoSet(f)) for f in (frames, list(map(moved, frames))))
    assert there.levels == here.levels
    assert there.scale == pytest.approx(here.scale * unit, rel=1e-3)
    assert there.half_size == pytest.approx(here.half_size, abs=1e-3)
    row = there.camera_row(moved(frames[0]).camera)
    assert row == pytest.approx(here.camera_row(frames[0].camera), abs=1e-3)


def test_an_orbit_circles_what_the_cameras_surround(frames):
    views = orbit(rig(frames, "inward").cameras, (0, 0, 0), 4)
    for view, opposite in zip(views, views[2:] + views[:2], strict=True):
        assert (view.position[:2].norm(), view.position[2]) == pytest.approx((3, 1))
        torch.testing.assert_close(view.position + opposite.position, 2 * UP)
        torch.testing.assert_close(view.forward, -view.position / math.sqrt(10))


@pytest.mark.parametrize("name", ["forward", "outward", "panorama", "single"])
def test_an_orbit_stays_among_the_cameras(frames, name):
    photos = rig(frames, name)
    positions = torch.stack([camera.position for camera in photos.cameras])
    views = orbit(photos.cameras, fit_space(photos).centre, 5)
    assert len(views) == 5
    for view in views:
        assert (positions - view.position).norm(dim=1).min() < 0.5
        assert torch.linalg.det(view.camera_to_world) == pytest.approx(1)
