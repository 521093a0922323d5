"""The `raymarching` half of the torch-ngp drop-in."""

import math

import pytest
import torch
from helpers import CUBE, assert_near, exact, ray_along_z

import _raymarching
import raygrid
from raygrid import reference
from raygrid.compat import torch_ngp as ngp

MISS = torch.finfo(torch.float32).max
STEP = 2 * math.sqrt(3) / 1024


def full_bits(device, cascades=1, side=128, value=255):
    return torch.full((cascades * side**3 // 8,), value, dtype=torch.uint8, device=device)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def span(rays, bound=1):
    return ngp.near_far_from_aabb(*rays, rays[0].new_tensor(CUBE) * bound)


def march(rays, bits=None, bound=1, cascades=1, side=128, **settings):
    bits = full_bits(rays[0].device, cascades, side) if bits is None else bits
    return ngp.march_rays_train(*rays, bound, bits, cascades, side, *span(rays, bound), **settings)


def render(rays, field, bits, threshold=1e-4, side=128, **settings):
    """The loop of torch-ngp's inference."""
    nears, fars = span(rays)
    alive, t = integers(range(len(nears)), nears.device), nears.clone()
    pixels = [nears.new_zeros(len(nears), *size) for size in ((), (), (3,))]
    while len(alive):
        state = len(alive), 7, alive, t
        xyzs, _, deltas = ngp.march_rays(
            *state, *rays, 1, bits, 1, side, nears, fars, 128, **settings
        )
        assert ngp.composite_rays(*state, *field(xyzs), deltas, *pixels, threshold) == ()
        alive = alive[alive >= 0]
    return pixels


def random_rays(count, device):
    origins = torch.nn.functional.normalize(torch.randn(count, 3)) * 3
    directions = torch.nn.functional.normalize(torch.rand(count, 3) - 0.5 - origins)
    return origins.to(device), directions.to(device)


def plain_march(origin, direction, near, far, occupied, bound, dt_gamma, max_steps):
    """Each sample's (t, step), from a test of every step against occupied [C, H, H, H]."""
    cascades, side = len(occupied), len(occupied[0])
    t, found = near, []
    while t < far and len(found) < max_steps:
        step = min(max(t * dt_gamma, 12**0.5 / max_steps), 3**0.5 * 2**cascades / side)
        point = [min(max(o + t * d, -bound), bound) for o, d in zip(origin, direction, strict=True)]
        exponent = math.frexp(max(*map(abs, point), step * side / 2))[1]
        cascade = min(max(exponent, 0), cascades - 1)
        x, y, z = (min(int((p / min(2**cascade, bound) + 1) * side / 2), side - 1) for p in point)
        if occupied[cascade][x][y][z]:
            found.append((t, step))
        t += step
    return found


@pytest.mark.parametrize(("cascades", "dt_gamma"), [(1, 0), (2, 0), (3, 1 / 64)])
def test_marching_matches_a_plain_loop(device, cascades, dt_gamma):
    bound, rays = 2 ** (cascades - 1), random_rays(8, device)
    occupied = torch.rand(cascades, 8, 8, 8) < 0.4
    x, y, z = ngp.morton3D_invert(torch.arange(512)).long().T
    bits = ngp.packbits(occupied[:, x, y, z].float().to(device), 0.5)
    counter = integers([0, 0], device)
    settings = {"dt_gamma": dt_gamma, "max_steps": 128, "step_counter": counter, "align": 16}
    xyzs, dirs, deltas, spans = march(rays, bits, bound, cascades, 8, **settings)
    total = int(spans[:, 2].sum())
    assert counter.tolist() == [total, 8]
    assert len(xyzs) == total + 16 - total % 16
    assert not any(part[total:].any() for part in (xyzs, dirs, deltas))
    for ray, first, count in spans.tolist():
        origin, direction, near, far = (part[ray].cpu() for part in (*rays, *span(rays, bound)))
        plain = (part.tolist() for part in (origin, direction, near, far, occupied))
        t, step = torch.tensor(plain_march(*plain, bound, dt_gamma, 128)).view(-1, 2).T
        own = slice(first, first + count)
        assert_near(xyzs[own], origin + t[:, None] * direction, 1e-4)
        assert_near(dirs[own], direction.expand(count, 3))
        assert_near(deltas[own, 0], step)
        assert_near(deltas[own, 1].cumsum(0), t + step - near, 1e-4)


def test_perturbing_shifts_each_ray_by_under_a_step(device):
    rays = [part.expand(50, 3) for part in ray_along_z(device)]
    xyzs, _, _, spans = march(rays, perturb=True)
    shifts = (xyzs[spans[:, 1].long(), 2] + 1) / STEP
    assert 0 <= shifts.min() < 0.2 < 0.8 < shifts.max() < 1.001


def test_compositing_values_and_gradients(device):
    spans = integers([[2, 0, 40], [0, 40, 0], [1, 40, 5]], device)
    sigmas, rgbs = (torch.rand(45, *s, device=device, requires_grad=True) for s in ((), (3,)))
    deltas = torch.rand(45, 2, device=device) / 4
    oracle, expected = (exact(sigmas), exact(rgbs)), [[None] * 3 for _ in range(3)]
    for ray, first, count in spans.tolist():
        sigma, rgb, delta = (t[first : first + count] for t in (*oracle, exact(deltas)))
        optical = sigma * delta[:, 0]
        light = (optical - optical.cumsum(0)).exp()
        weights = light * (1 - (-optical).exp()) * (light >= 0.2)
        for kind, value in enumerate((torch.ones_like(sigma), delta[:, 1].cumsum(0), rgb)):
            expected[kind][ray] = weights @ value
    expected = [torch.stack(kind) for kind in expected]
    incoming = [torch.randn_like(part) for part in expected]
    on_device = [part.to(deltas) for part in incoming]
    found = ngp.composite_rays_train(sigmas, rgbs, deltas, spans, 0.2)
    found += torch.autograd.grad(found, (sigmas, rgbs), on_device)
    slopes = torch.autograd.grad(expected, oracle, incoming, retain_graph=True)
    for actual, wanted in zip(found, (*expected, *slopes), strict=True):
        assert_near(actual, wanted)

    pixels = [torch.empty_like(part) for part in on_device]
    sums, inputs = [torch.zeros_like(sigmas), torch.zeros_like(rgbs)], (sigmas, rgbs, deltas, spans)
    _raymarching.composite_rays_train_forward(*inputs, 45, 3, 0.2, *pixels)
    _raymarching.composite_rays_train_backward(
        *on_device[::2], *inputs, *pixels[::2], 45, 3, 0.2, *sums
    )
    slopes = torch.autograd.grad(expected[::2], oracle, incoming[::2])
    for actual, wanted in zip(pixels + sums, (*expected, *slopes), strict=True):
        assert_near(actual, wanted)


def test_inference_renders_what_training_does(device):
    def field(xyzs):
        return 3 * xyzs.square().sum(1), xyzs.sigmoid()

    rays, bits = random_rays(9, device), torch.randint(256, (64,), dtype=torch.uint8).to(device)
    xyzs, _, deltas, spans = march(rays, bits, side=8, max_steps=128)
    opacity, depth, image = ngp.composite_rays_train(*field(xyzs), deltas, spans)
    expected = opacity, depth + span(rays)[0] * opacity, image
    for found, wanted in zip(
        render(rays, field, bits, side=8, max_steps=128), expected, strict=True
    ):
        assert_near(found, wanted, 1e-4)


def test_the_compiled_module_marches_as_the_functions_do(device):
    rays, bits = random_rays(5, device), torch.randint(256, (64,), dtype=torch.uint8).to(device)
    nears, fars, noises = torch.zeros(3, 5, device=device)
    _raymarching.near_far_from_aabb(*rays, nears.new_tensor(CUBE), 5, 0.2, nears, fars)
    expected = march(rays, bits, side=8, max_steps=64)
    found, counter = [torch.zeros_like(part) for part in expected], integers([0, 0], device)
    sizes = 1, 0, 64, 5, 1, 8, len(found[0])
    _raymarching.march_rays_train(*rays, bits, *sizes, nears, fars, *found, counter, noises)
    assert all(map(torch.equal, found, expected))

    state = 2, 4, integers([3, 1], device), nears.clone()
    expected = ngp.march_rays(*state, *rays, 1, bits, 1, 8, nears, fars, max_steps=64)
    found = [torch.zeros_like(part) for part in expected]
    _raymarching.march_rays(*state, *rays, 1, 0, 64, 1, 8, bits, nears, fars, *found, noises[:2])
    assert all(map(torch.equal, found, expected))
    pixels, ones = [nears.new_zeros(5, *s) for s in ((), (), (3,))], nears.new_ones(8, 3)
    _raymarching.composite_rays(2, 4, 0.01, *state[2:], ones[:, 0], ones, found[2], *pixels)
    assert_near(pixels[0][[3, 1]], 1 - (-found[2][:, 0].view(2, 4).sum(1)).exp())


def test_morton_codes_and_bits(device):
    coords = torch.tensor([[1, 0, 0], [1, 2, 0], [1023] * 3], device=device)
    codes, back = integers([0] * 3, device), torch.zeros_like(coords).int()
    _raymarching.morton3D(coords.int().T.contiguous().T, 3, codes)
    _raymarching.morton3D_invert(codes, 3, back)
    assert codes.tolist() == ngp.morton3D(coords).tolist() == [1, 17, 2**30 - 1]
    assert back.tolist() == ngp.morton3D_invert(codes.long()).tolist() == coords.tolist()
    assert ngp.morton3D(coords).dtype == ngp.morton3D_invert(codes).dtype == torch.int32
    grid = torch.tensor([[2.0, 1, 3, 0, 0, 0, 0, -1], [0] * 7 + [5]], device=device)
    first, second = torch.zeros(2, 2, dtype=torch.uint8, device=device)
    assert ngp.packbits(grid, 1, first) is first
    _raymarching.packbits(grid, 2, 1, second)
    assert first.tolist() == second.tolist() == [5, 128]


def test_sphere_coordinates_are_defined_for_a_miss_too(device):
    origins = torch.tensor([[0.1, 0.2, 0.3], [3, 0, 0]], device=device)
    directions = torch.tensor([[0.6, 0, 0.8], [0, 0, 1]], device=device)
    coords = origins.new_empty(2, 2)
    _raymarching.sph_from_ray(origins, directions, 2, 2, coords)
    assert_near(coords, reference.sphere_coordinates(exact(origins), exact(directions), 2))
    assert coords[1].tolist() == pytest.approx([0, 0], abs=1e-6)


def test_depth_keeps_its_two_origins(device):
    def field(xyzs):
        return torch.full_like(xyzs[:, 0], 1e4), xyzs

    rays = ray_along_z(device)
    xyzs, _, deltas, spans = march(rays)
    assert ngp.composite_rays_train(*field(xyzs), deltas, spans)[1].item() == pytest.approx(
        STEP, 1e-3
    )
    assert render(rays, field, full_bits(device))[1].item() == pytest.approx(2 + STEP)


def test_depth_and_positions_have_gradients(device):
    sigma, spans = torch.ones(1, device=device, requires_grad=True), integers([[0, 0, 1]], device)
    ngp.composite_rays_train(sigma, sigma.new_ones(1, 3), sigma.new_ones(1, 2), spans)[1].backward()
    assert sigma.grad.item() == pytest.approx(1 / math.e)
    origins, directions = random_rays(4, device)
    origins[1] = 9
    xyzs, _, _, spans = march((origins.requires_grad_(), directions), align=128)
    xyzs.sum().backward()
    assert torch.equal(origins.grad, spans[:, 2:].float().expand(4, 3))


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ((-1, 0, -3), [2, 4]),
        ((0, 0, 3), [MISS] * 2),
        ((2, 0, -3), [MISS] * 2),
        ((0, 0, 0), [0.2, 1]),
    ],
)
def test_box_faces_and_misses(device, origin, expected):
    found = span(ray_along_z(device, *map(float, origin)))
    assert [part.unsqueeze_(-1).item() for part in found] == pytest.approx(expected)


def test_max_steps_keeps_cutting_rays_short(device):
    rays = ray_along_z(device)
    assert march(rays, max_steps=64)[0][-1, 2].item() == pytest.approx(0.70, abs=0.01)
    assert march(rays, bound=2, cascades=2)[0][-1, 2].item() == pytest.approx(1.46, abs=0.01)


@pytest.mark.parametrize(("z", "speed", "near"), [(0.0, 0, 0.2), (-70000.0, 1, 69999)])
def test_rays_that_cannot_advance_end(device, z, speed, near):
    origins, directions = ray_along_z(device, z=z)
    nears, bits = origins.new_full((1,), near), full_bits(device, value=0)
    found = ngp.march_rays_train(origins, directions * speed, 1, bits, 1, 128, nears, nears + 2)
    assert found[3].tolist() == [[0, 0, 0]]


def test_bit_indices_beyond_float_precision(device):
    bits = full_bits(device, 2, 256, value=0)
    bits[2**24 // 8] = 2
    rays = ray_along_z(device, -2 + 1.5 / 64, -2 + 0.5 / 64)
    xyzs = march(rays, bits, 2, 2, 256)[0]
    assert len(xyzs) == 5
    assert (xyzs[:, 2] < -2 + 1 / 64).all()
    with pytest.raises((RuntimeError, ValueError), match="power of two"):
        march(rays, side=100)


def test_rays_over_the_budget_are_reported(device):
    rays, counter = ray_along_z(device), integers([0, 0], device)
    xyzs, _, deltas, spans = march(rays, mean_count=128, step_counter=counter)
    assert (len(xyzs), spans.tolist(), counter.tolist()) == (128, [[0, 0, 592]], [592, 1])
    assert ngp.composite_rays_train(xyzs[:, 0] + 1, xyzs, deltas, spans)[0].item() == 0
    assert len(march(rays, mean_count=128, force_all_rays=True)[0]) == 592


@pytest.mark.parametrize(("sigma", "step", "opacity"), [(math.log(4), 1, 0.75), (5e-6, 2e-3, 2e-8)])
def test_both_compositors_stop_alike_and_keep_tiny_alphas(device, sigma, step, opacity):
    ones = torch.ones(2, 3, device=device)
    samples = ones[:, 0] * sigma, ones, ones[:, :2] * step
    trained = ngp.composite_rays_train(*samples, integers([[0, 0, 2]], device), 0.5)
    pixels = [torch.zeros_like(part) for part in trained]
    ngp.composite_rays(1, 2, integers([0], device), ones.new_zeros(1), *samples, *pixels, 0.5)
    assert [trained[0].item(), pixels[0].item()] == pytest.approx([opacity] * 2, rel=1e-5)


def test_no_rays_and_wrong_tensors(device):
    rays = ray_along_z(device)
    xyzs, _, deltas, spans = march([part[:0] for part in rays])
    assert ngp.composite_rays_train(xyzs[:, 0], xyzs, deltas, spans)[2].shape == (0, 3)
    with pytest.raises((RuntimeError, ValueError), match="bitfield"):
        march(rays, full_bits(device)[:100])
    with pytest.raises(ValueError, match="coords has 1 rows"):
        _raymarching.morton3D(integers([[0, 0, 0]], device), 2, integers([0, 0], device))


@pytest.mark.cuda
def test_a_box_on_another_device_is_named():
    rays, results = ray_along_z("cuda"), torch.zeros(2, 1, device="cuda")
    with pytest.raises(ValueError, match=r"cuda.*aabb is on cpu"):
        _raymarching.near_far_from_aabb(*rays, torch.tensor(CUBE).float(), 1, 0.2, *results)


def test_a_used_counter_never_writes_past_the_rays(device):
    rays, counter = ray_along_z(device), integers([0, 1], device)
    if device == "cpu":
        with pytest.raises(ValueError, match="step_counter"):
            march(rays, step_counter=counter)
    else:
        assert march(rays, step_counter=counter)[3].tolist() == [[0, 0, 592]]


def test_the_native_marcher_reaches_the_outer_cascade(device):
    grid = raygrid.OccupancyGrid(CUBE, 16, levels=2, device=device)
    assert grid.march(*ray_along_z(device), STEP).t_end[-1].item() == pytest.approx(5)
