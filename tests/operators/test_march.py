import math

import pytest
import torch
from helpers import CUBE, assert_near, ray_along_z
from hypothesis import given, settings
from hypothesis import strategies as st

import raygrid
from raygrid import OccupancyGrid, reference


def random_grid(device, resolution=16, levels=1, share=0.3, aabb=CUBE):
    grid = OccupancyGrid(aabb, resolution, levels, device=device)
    shape = grid.density.shape
    # Clumps leave whole bricks empty, which marching jumps over.
    clumps = torch.nn.functional.interpolate(torch.rand(levels, 1, 5, 4, 3), shape[1:])[:, 0]
    grid.occupied = (clumps < 2 * share) & (torch.rand(shape) < 0.5)
    return grid


def random_rays(count, device):
    origins = torch.randn(count, 3) * 2
    directions = torch.nn.functional.normalize(torch.randn(count, 3) * 0.7 - origins, dim=1)
    directions[::5, 0] = 0
    return origins.to(device), (directions * (0.5 + torch.rand(count, 1))).to(device)


def unmatched(samples, other):
    """The samples that `other` lacks, as (ray, midpoint)."""
    rays, t = samples.ray_index.cpu(), samples.t_middle.cpu().double()
    keys = rays * 1e3 + t
    known = torch.cat(
        [other.ray_index.cpu() * 1e3 + other.t_middle.cpu().double(), keys[:1] * 0 + 1e9]
    )
    after = known[torch.searchsorted(known, keys - 2e-5 * (1 + t))]
    lacking = (after - keys).abs() > 2e-5 * (1 + t)
    return rays[lacking], t[lacking]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**31),
    resolution=st.sampled_from([1, 7, 16, 32, (48, 16, 32), (5, 22, 13)]),
    levels=st.integers(1, 4),
    step=st.floats(0.004, 0.3),
    cone=st.sampled_from([0, 0.004, 0.05, 0.7]),
    share=st.sampled_from([0.05, 0.3, 1]),
)
def test_matches_brute_force(device, seed, resolution, levels, step, cone, share):
    torch.manual_seed(seed)
    aabb = (torch.cat([-torch.rand(3), torch.rand(3)]) + torch.tensor(CUBE) * 0.3).tolist()
    grid = random_grid(device, resolution, levels, share, aabb)
    origins, directions = random_rays(64, device)
    per_ray = torch.rand(3, 64, device=device)
    options = {"near": per_ray[0], "far": 1 + 12 * per_ray[1], "jitter": per_ray[2]}
    found = grid.march(origins, directions, step, cone=cone, **options)
    origins, directions, occupied = (
        origins.cpu().double(),
        directions.cpu().double(),
        grid.occupied.cpu(),
    )
    options = {name: value.cpu().double() for name, value in options.items()}
    expected = reference.march(occupied, aabb, origins, directions, step, cone, **options)

    assert torch.equal(found.offsets.diff(), found.ray_index.bincount(minlength=64))
    assert ((found.ray_index * 1e3 + found.t_start.double()).diff() > 0).all()
    # The two may differ only for a midpoint within rounding of a cell's wall.
    box = torch.tensor(aabb, dtype=torch.float64)
    for rays, t in (unmatched(found, expected), unmatched(expected, found)):
        points = origins[rays] + directions[rays] * t[:, None]
        place = (points - box[:3]) / (box[3:] - box[:3]) * torch.tensor(grid.resolution) * 2
        assert ((place - place.round()).abs().amin(1) < 2e-3).all()
        assert len(rays) <= 2 + len(expected) // 1000


def test_starts_full_and_reaches_the_far_side(device):
    for levels, end in ((1, 4.0), (2, 5.0)):
        samples = OccupancyGrid(CUBE, levels=levels, device=device).march(
            *ray_along_z(device), 0.001
        )
        assert len(samples) == 2000 * levels
        assert float(samples.t_end[-1]) == pytest.approx(end, abs=1e-5)
        assert_near(samples.t_start[1:], samples.t_end[:-1], 1e-7)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("origin", "direction"),
    [
        ((0, 0, 0), (0, 0, 0)),
        ((0, 0, math.nan), (0, 0, 1)),
        ((0, 0, -3), (0, math.inf, 1)),
        ((0, 0, -3), (0, 0, math.nan)),
        ((2, 0, -3), (0, 0, 1)),
        ((0, 0, -1e30), (0, 0, 1)),
    ],
)
def test_degenerate_rays_get_no_samples(device, origin, direction, full):
    grid = OccupancyGrid(CUBE, 16, device=device)
    grid.occupied = torch.full((16, 16, 16), full)
    origins = torch.tensor([origin, (0, 0, -3.0)], device=device)
    directions = torch.tensor([direction, (0, 0, 1.0)], device=device)
    assert grid.march(origins, directions, 0.1).offsets.tolist() == [0, 0, 20 * full]


def test_a_distant_origin_ends(device):
    grid = OccupancyGrid(CUBE, device=device)
    ray = ray_along_z(device, z=-70000.0)
    samples = grid.march(*ray, 0.003)
    assert float((samples.t_end - samples.t_start).sum()) == pytest.approx(2, abs=0.01)
    grid.occupied = torch.zeros(128, 128, 128)
    assert len(grid.march(*ray, 0.003)) == 0


def test_cell_indices_beyond_float_precision(device):
    grid = OccupancyGrid(CUBE, 256, 2, device=device)
    occupied = torch.zeros(2, 256, 256, 256, dtype=torch.bool, device=device)
    occupied[1, 0, 0, 1] = True
    grid.occupied = occupied
    samples = grid.march(*ray_along_z(device, -1.99, -1.99), 1 / 64)
    assert samples.t_start.tolist() == [1 + 1 / 64]


def test_a_ray_that_runs_out_of_steps_says_so(device):
    grid = OccupancyGrid(CUBE, 8, device=device)
    origin = torch.tensor([0, 0, -1.0], device=device)
    # Across the cube, these take 2^25 steps and 2^23. The last leaves it at once.
    directions = torch.tensor([[0, 0, 1.0], [0, 0, 4], [0, 0, -1]], device=device)
    assert not grid.march(origin, directions, 2**-24, max_samples=4).dropped.any()
    grid.occupied[..., :-1] = False
    samples = grid.march(origin, directions, 2**-24, max_samples=4)
    assert samples.offsets.diff().tolist() == [0, 4, 0]
    assert samples.dropped.tolist() == [True, False, False]


def test_fixed_capacity_drops_whole_rays_and_says_so(device):
    grid = OccupancyGrid(CUBE, 8, device=device)
    origins = torch.tensor([[0, 0, -3.0], [0, 0, -3], [5, 0, -3], [0, 0, 0.75]], device=device)
    direction = ray_along_z(device)[1]
    samples = grid.march(origins, direction, 0.25, capacity=12)
    assert samples.offsets.tolist() == [0, 8, 8, 8, 8]
    assert samples.dropped.tolist() == [False, True, False, True]
    assert len(samples) == 12
    assert torch.equal(samples.t_start[8:], samples.t_end[8:])
    roomy, exact = (grid.march(origins, direction, 0.25, capacity=c) for c in (40, None))
    assert not roomy.dropped.any()
    assert torch.equal(roomy.t_start[:17], exact.t_start)


def test_max_samples_keeps_the_first(device):
    grid, rays = random_grid(device), random_rays(50, device)
    whole, cut = grid.march(*rays, 0.005), grid.march(*rays, 0.005, max_samples=37)
    place = torch.arange(len(whole), device=device) - whole.offsets[whole.ray_index]
    assert place.max() > 37
    assert torch.equal(cut.t_start, whole.t_start[place < 37])


@pytest.mark.parametrize("capacity", [None, 5000])
def test_hidden_samples_are_dropped(device, capacity):
    grid, rays = random_grid(device, share=1), random_rays(40, device)

    def density(points):
        return 30 * points.square().sum(1)

    whole = grid.march(*rays, 0.02)
    lit = raygrid.composite(whole, density(whole.positions(*rays))).transmittance >= 0.01
    pruned = grid.march(*rays, 0.02, capacity=capacity, density_fn=density, min_transmittance=0.01)
    assert 0 < lit.sum() < len(whole)
    assert torch.equal(pruned.offsets.diff(), whole.ray_index[lit].bincount(minlength=40))
    assert torch.equal(pruned.t_end[: lit.sum()], whole.t_end[lit])
    assert not pruned.t_end[lit.sum() :].any()


def test_positions_carry_gradients_to_the_rays(device):
    origins, directions = (part.requires_grad_() for part in random_rays(30, device))
    samples = random_grid(device).march(origins, directions, 0.05)
    samples.positions(origins, directions).sum().backward()
    assert torch.equal(origins.grad, samples.offsets.diff()[:, None].expand(-1, 3).float())
    sums = torch.zeros(30, device=device).index_add(0, samples.ray_index, samples.t_middle)
    assert_near(directions.grad[:, 1], sums)


def test_batches_views_and_empty(device):
    grid = random_grid(device)
    origins, directions = (part.view(4, 6, 3).transpose(0, 1) for part in random_rays(24, device))
    samples = grid.march(origins, directions, 0.05)
    flat = grid.march(origins.reshape(-1, 3), directions.reshape(-1, 3), 0.05)
    assert samples.batch_shape == (6, 4)
    assert torch.equal(samples.t_start, flat.t_start)
    assert grid.march(origins[:0], directions[:0], 0.05, jitter=True).offsets.tolist() == [0]


def test_update_finds_a_ball_and_forgets_it(device):
    grid = OccupancyGrid([0, 0, 0, 4, 2, 2], (16, 8, 10), levels=2, device=device)
    centre = torch.tensor([3.0, 1, 1], device=device)
    grid.update(lambda points: ((points - centre).norm(dim=1) < 1.5).float(), chunk=999)
    cells = torch.arange(grid.density.numel(), device=device)
    distance = (grid.cell_positions(cells) - centre).norm(dim=1)
    assert grid.occupied.flatten()[distance < 1].all()
    assert not grid.occupied.flatten()[distance > 2].any()
    ray = centre.new_tensor([-9, 1, 1]), centre.new_tensor([1, 0, 0])
    assert float(grid.march(*ray, 0.01).t_start[0]) == pytest.approx(10.5, abs=0.26)
    grid.update(lambda points: (points[:, 0] < 1).float(), decay=0.001)
    assert not grid.occupied.flatten()[distance < 1].any()


def test_cells_that_no_camera_sees_stay_empty(device):
    pose = torch.eye(4)
    pose[2, 3] = 2
    camera = raygrid.Camera(pose, 20, 30, 40, 40, 7, 15, (0.1, 0, 0, 0, 0))
    grid = OccupancyGrid(CUBE, 32, levels=2, device=device)
    full = grid.march(*camera.rays(device), 0.01, near=0.5)
    grid.cull_unseen([camera], near=0.5)
    for _ in range(2):
        assert len(grid.march(*camera.rays(device), 0.01, near=0.5)) == len(full)
        assert grid.occupied.float().mean() < 0.3
        assert len(grid.march(*ray_along_z(device, -1.5), 0.01)) == 0
        grid.update(lambda points: torch.ones(len(points), device=device))


def test_state_dict_holds_the_box_and_the_cells(device):
    grid = random_grid(device, aabb=[0, 1, 2, 3, 4, 5.1])
    other = OccupancyGrid(CUBE, 16, device=device)
    other.load_state_dict(grid.state_dict())
    assert other.aabb == [0, 1, 2, 3, 4, 5.1]
    assert torch.equal(other.half().occupied, grid.occupied)


def test_bad_arguments_are_named(device):
    grid, ray = OccupancyGrid(CUBE, 4, device=device), ray_along_z(device)
    for name, value in (("step", 0.0), ("step", math.nan), ("cone", -1.0), ("capacity", -1)):
        with pytest.raises((ValueError, RuntimeError), match=name):
            grid.march(*ray, **{"step": 0.1, name: value})
    with pytest.raises(ValueError, match="near must have shape"):
        grid.march(*ray, 0.1, near=torch.zeros(7, device=device))
    with pytest.raises(ValueError, match="aabb"):
        OccupancyGrid([0, 0, 0, 1, 0, 1])


@pytest.mark.cuda
def test_mixed_devices_are_named():
    with pytest.raises(ValueError, match="origins is on cuda:0 but the occupancy grid is on cpu"):
        OccupancyGrid(CUBE, 4).march(*ray_along_z("cuda"), 0.1)


@pytest.mark.parametrize("threshold", [0.3, 100.0])
def test_update_and_culling_match_their_oracles(device, threshold):
    grid = OccupancyGrid([-1, -2, -1, 1, 2, 3], (6, 9, 5), device=device)
    camera = raygrid.Camera(torch.eye(4), 20, 30, 17, 13, 7, 15)
    cells = torch.arange(grid.density.numel(), device=device)
    offsets = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], device=device)] * 3)
    corners = grid.cell_positions(cells[:, None], offsets).cpu().double()
    seen = reference.touches_frusta(corners, camera.frustum(0.1)[None])
    grid.cull_unseen([camera], 0.1)
    assert 0 < seen.sum() < len(seen)
    assert torch.equal(grid.occupied.flatten().cpu(), seen)
    for _ in range(3):
        fresh = torch.rand_like(grid.density)
        density, occupied = reference.update_occupancy(grid.density, fresh, threshold, 0.7)
        grid.update(lambda _, values=fresh[grid.density >= 0]: values, threshold, 0.7)
        assert torch.equal(grid.density, density)
        assert torch.equal(grid.occupied, occupied)
