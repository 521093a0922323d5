"""The drop-in against torch-ngp's own kernels.

RAYGRID_TORCH_NGP_BUILD names a folder with its compiled `_gridencoder.so` and `_raymarching.so`.
"""

import itertools
import math

import pytest
import torch
from helpers import CUBE, load_peer

import _gridencoder
import _raymarching
from raygrid.compat.torch_ngp import GridEncoder
from raygrid.encoding.grid_layout import level_scales

pytestmark = pytest.mark.cuda
DEVICE = "cuda"
POINTS, RAYS, SIDE = 1000, 512, 128
# The GPU's exp2f may be two units off in the last place, which moves a position by this share.
SCALE_ERROR = 4e-7


@pytest.fixture(scope="module")
def encoders():
    return _gridencoder, load_peer("RAYGRID_TORCH_NGP_BUILD", "_gridencoder")


@pytest.fixture(scope="module")
def marchers():
    return _raymarching, load_peer("RAYGRID_TORCH_NGP_BUILD", "_raymarching")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def rand(*shape):
    return torch.rand(shape, device=DEVICE)


def error(ours, theirs):
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def points_clear_of_cell_walls(dim, scales, shift):
    """Slopes jump at a wall, so rounding must not decide on which side a point lies."""
    x = rand(40 * POINTS, dim)
    for scale in scales:
        place = x.double() * scale + shift
        x = x[((place - place.round()).abs() > min(scale * SCALE_ERROR, 0.05)).all(1)]
    x = x[:POINTS].clone()
    x[0, 0], x[1, -1] = -0.1, 1.1
    return x


def compare_grids(modules, dtype, **settings):
    with torch.device(DEVICE):
        grid = GridEncoder(**settings)
    dim, features, levels = grid.input_dim, grid.level_dim, grid.num_levels
    growth = math.log2(grid.per_level_scale)
    scales = level_scales(levels, grid.base_resolution, growth)
    x = points_clear_of_cell_walls(dim, scales, 0 if grid.align_corners else 0.5)
    count = len(x)
    # Small enough that the finest level's slopes fit a half.
    table = ((rand(*grid.embeddings.shape) - 0.5) / 50).to(dtype)
    incoming = ((rand(levels, count, features) - 0.5) / 4).to(dtype)
    sizes = count, dim, features, levels, growth, grid.base_resolution
    kinds = grid.gridtype_id, grid.align_corners, grid.interp_id
    results = []
    for module in modules:
        values = zeros(levels, count, features, dtype=dtype)
        slopes = zeros(count, levels * dim * features, dtype=dtype)
        by_table, by_x = torch.zeros_like(table), zeros(count, dim, dtype=dtype)
        module.grid_encode_forward(x, table, grid.offsets, values, *sizes, slopes, *kinds)
        tensors = incoming, x, table, grid.offsets, by_table
        module.grid_encode_backward(*tensors, *sizes, slopes, by_x, *kinds)
        rows = grid.offsets.diff().tolist()
        found = {"values": values, "dy_dx": slopes.view(count, levels, -1).transpose(0, 1)}
        # In half, torch-ngp writes neither a lone feature's gradient nor the total variation.
        if dtype == torch.float32 or features > 1:
            found["table gradient"] = by_table.split(rows)
        if dtype == torch.float32:
            variation = torch.zeros_like(table)
            module.grad_total_variation(x, table, variation, grid.offsets, 0.5, *sizes, *kinds[:2])
            found["total variation"] = variation.split(rows)
        results.append((found, by_x))
    (ours, our_by_x), (theirs, their_by_x) = results
    # It sums in the table's dtype, and raygrid in float32.
    rounding = 1e-5 if dtype == torch.float32 else 1e-2
    limits = [rounding + min(3 * scale * SCALE_ERROR, 0.1) for scale in scales]
    errors = {
        (name, i): error(ours[name][i], theirs[name][i]) for name in ours for i in range(levels)
    }
    errors["position gradient", levels - 1] = error(our_by_x, their_by_x)
    assert not {key: found for key, found in errors.items() if not found <= limits[key[1]]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("dim", "features"), list(itertools.product((2, 3, 4, 5), (1, 2, 4, 8))))
@pytest.mark.parametrize("gridtype", ["hash", "tiled"])
@pytest.mark.parametrize("interpolation", ["linear", "smoothstep"])
@pytest.mark.parametrize("align", [False, True])
def test_grid_variants(encoders, dtype, dim, features, gridtype, interpolation, align):
    kinds = {"gridtype": gridtype, "interpolation": interpolation, "align_corners": align}
    sizes = {"num_levels": 6, "base_resolution": 5, "per_level_scale": 1.9, "log2_hashmap_size": 14}
    compare_grids(encoders, dtype, input_dim=dim, level_dim=features, **sizes, **kinds)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("desired", [512, 2048, 4096, None])
@pytest.mark.parametrize("gridtype", ["hash", "tiled"])
@pytest.mark.parametrize("align", [False, True])
def test_full_size_grids(encoders, dtype, desired, gridtype, align):
    compare_grids(
        encoders, dtype, desired_resolution=desired, gridtype=gridtype, align_corners=align
    )


def random_rays(bound):
    origins = (rand(RAYS, 3) * 2 - 1) * 2 * bound
    targets = (rand(RAYS, 3) * 2 - 1) * 1.3 * bound
    return origins, torch.nn.functional.normalize(targets - origins)


def box_spans(module, rays, bound):
    nears, fars = zeros(RAYS), zeros(RAYS)
    module.near_far_from_aabb(*rays, nears.new_tensor(CUBE) * bound, RAYS, 0.2, nears, fars)
    return nears, fars


def random_bits(cascades):
    """Empty and full blocks of 8^3 cells, with single bytes among them."""
    blocks = (rand(cascades * SIDE**3 // 512, 1) < 0.3).expand(-1, 64).flatten()
    bits = torch.where(rand(len(blocks)) < 0.1, rand(len(blocks)) * 255, blocks * 255.0)
    return bits.to(torch.uint8)


def test_box_and_sphere(marchers):
    rays = random_rays(1)
    ours, theirs = (torch.stack(box_spans(module, rays, 1)) for module in marchers)
    # For a box behind the ray, torch-ngp gives a far before the near and not a miss.
    hit = theirs[0] < theirs[1]
    assert torch.equal(ours[0] < ours[1], hit)
    assert error(ours[:, hit], theirs[:, hit]) < 1e-6
    assert (ours[:, ~hit] == torch.finfo(torch.float32).max).all()
    coords = zeros(2, RAYS, 2)
    for module, result in zip(marchers, coords, strict=True):
        module.sph_from_ray(*rays, 4.0, RAYS, result)
    assert error(*coords) < 1e-5


def test_morton_codes_and_bits(marchers):
    coords, grid = (rand(POINTS, 3) * 1023.9).int(), (rand(2, 4096) * 4).floor()
    results = []
    for module in marchers:
        codes, back = zeros(POINTS, dtype=torch.int32), torch.zeros_like(coords)
        bits = zeros(1024, dtype=torch.uint8)
        module.morton3D(coords, POINTS, codes)
        module.morton3D_invert(codes, POINTS, back)
        module.packbits(grid, 1024, 1.0, bits)
        results.append((codes, back, bits))
    assert list(map(torch.equal, *results)) == [True] * 3


def march_all(module, rays, spans, bits, bound, cascades, dt_gamma, noises):
    """The slots [M, 8], the rows of `rays` as written, and the counter."""
    slots = [zeros(RAYS * 1024, width) for width in (3, 3, 2)]
    rows, counter = zeros(RAYS, 3, dtype=torch.int32), zeros(2, dtype=torch.int32)
    sizes = bound, dt_gamma, 1024, RAYS, cascades, SIDE, RAYS * 1024
    module.march_rays_train(*rays, bits, *sizes, *spans, *slots, rows, counter, noises)
    return torch.cat(slots, 1), rows, counter


def by_ray(slots, rows):
    _, first, count = rows[rows[:, 0].argsort()].long().T
    places = torch.arange(1024, device=DEVICE)
    return slots[first[:, None] + places] * (places < count[:, None])[..., None]


def share_of_equal_rays(ours, theirs):
    """Rounding may put a sample that lies on a cell's wall on either side, in a rare ray."""
    return float(((ours - theirs).abs().flatten(1).amax(1) < 1e-4).float().mean())


SCENES = [(1.0, 1, 0.0), (1.0, 1, 1 / 128), (1.5, 2, 1 / 256), (2.0, 2, 0.0), (8.0, 4, 1 / 128)]


@pytest.mark.parametrize(("bound", "cascades", "dt_gamma"), SCENES)
def test_training_march(marchers, bound, cascades, dt_gamma):
    rays = random_rays(bound)
    scene = box_spans(_raymarching, rays, bound), random_bits(cascades), bound, cascades, dt_gamma
    noises = rand(RAYS)
    ours, theirs = (march_all(module, rays, *scene, noises) for module in marchers)
    assert theirs[2][0] > 10 * RAYS
    assert ours[2].tolist() == [pytest.approx(int(theirs[2][0]), rel=1e-3), RAYS]
    assert share_of_equal_rays(by_ray(*ours[:2]), by_ray(*theirs[:2])) > 0.97


@pytest.mark.parametrize(("bound", "cascades", "dt_gamma"), SCENES)
def test_inference_march_and_compositing(marchers, bound, cascades, dt_gamma):
    rays, bits = random_rays(bound), random_bits(cascades)
    nears, fars = box_spans(_raymarching, rays, bound)
    count, steps = RAYS // 2, 32
    alive, noises = torch.randperm(RAYS, device=DEVICE)[:count].int(), rand(count)
    marched = []
    for module in marchers:
        slots = [zeros(count * steps, width) for width in (3, 3, 2)]
        grid = bound, dt_gamma, 1024, cascades, SIDE, bits
        module.march_rays(count, steps, alive, nears, *rays, *grid, nears, fars, *slots, noises)
        marched.append(torch.cat(slots, 1).view(count, steps, 8))
    assert marched[1].any()
    assert share_of_equal_rays(*marched) > 0.97

    # No ray becomes opaque here: torch-ngp would then take one sample more than in training.
    samples = rand(count * steps) * 0.1 / slots[2][:, 0].max(), rand(count * steps, 3), slots[2]
    start = nears.clamp_max(100), rand(RAYS) / 2, rand(RAYS), rand(RAYS, 3)
    results = []
    for module in marchers:
        left, t, *pixels = (part.clone() for part in (alive, *start))
        module.composite_rays(count, steps, 1e-4, left, t, *samples, *pixels)
        results.append((left, t, *pixels))
    assert torch.equal(results[0][0], results[1][0])
    assert all(found < 1e-5 for found in map(error, *results))


@pytest.mark.parametrize(("density", "threshold"), [(5, 1e-4), (200, 1e-4), (50, 0.3)])
def test_training_compositing(marchers, density, threshold):
    rays = random_rays(1)
    scene = box_spans(_raymarching, rays, 1), random_bits(1), 1.0, 1, 0.0
    slots, rows, counter = march_all(marchers[1], rays, *scene, rand(RAYS))
    count = int(counter[0])
    samples = rand(count) * density, rand(count, 3), slots[:count, 6:].contiguous(), rows
    incoming, sizes = (rand(RAYS) - 0.5, rand(RAYS, 3) - 0.5), (count, RAYS, threshold)
    results = []
    for module in marchers:
        pixels, sums = (zeros(RAYS), zeros(RAYS), zeros(RAYS, 3)), (zeros(count), zeros(count, 3))
        module.composite_rays_train_forward(*samples, *sizes, *pixels)
        module.composite_rays_train_backward(*incoming, *samples, *pixels[::2], *sizes, *sums)
        results.append((*pixels, *sums))
    errors = list(map(error, *results))
    assert all(found < 5e-4 for found in errors), errors
