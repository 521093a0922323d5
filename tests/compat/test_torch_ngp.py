"""The encoders of the torch-ngp drop-in, and the interface of its four compiled modules."""

import inspect
import itertools
import math

import pytest
import torch
from helpers import assert_near, exact, gradients

import _freqencoder
import _gridencoder
import _raymarching
import _shencoder
import raygrid
from raygrid import reference
from raygrid.compat import torch_ngp as ngp

SIGNATURES = {
    "GridEncoder": "input_dim=3 num_levels=16 level_dim=2 per_level_scale=2 base_resolution=16 "
    "log2_hashmap_size=19 desired_resolution=None gridtype=hash align_corners=False "
    "interpolation=linear",
    "GridEncoder.forward": "self inputs bound=1",
    "GridEncoder.grad_total_variation": "self weight=1e-07 inputs=None bound=1 B=1000000",
    "grid_encode": "inputs embeddings offsets per_level_scale base_resolution "
    "calc_grad_inputs=False gridtype=0 align_corners=False interpolation=0",
    "SHEncoder": "input_dim=3 degree=4",
    "SHEncoder.forward": "self inputs size=1",
    "FreqEncoder": "input_dim=3 degree=4",
    "FreqEncoder.forward": "self inputs kwargs",
    "trunc_exp": "x",
    "near_far_from_aabb": "rays_o rays_d aabb min_near=0.2",
    "sph_from_ray": "rays_o rays_d radius",
    "morton3D": "coords",
    "morton3D_invert": "indices",
    "packbits": "grid thresh bitfield=None",
    "march_rays_train": "rays_o rays_d bound density_bitfield C H nears fars step_counter=None "
    "mean_count=-1 perturb=False align=-1 force_all_rays=False dt_gamma=0 max_steps=1024",
    "composite_rays_train": "sigmas rgbs deltas rays T_thresh=0.0001",
    "march_rays": "n_alive n_step rays_alive rays_t rays_o rays_d bound density_bitfield C H near "
    "far align=-1 perturb=False dt_gamma=0 max_steps=1024",
    "composite_rays": "n_alive n_step rays_alive rays_t sigmas rgbs deltas weights_sum depth image "
    "T_thresh=0.01",
}
PRIMES = (1, 2654435761, 805459861, 3674653429, 2097192037)


def small_encoder(device, dim=3, features=2, **settings):
    encoder = ngp.GridEncoder(dim, 3, features, 2, 3, 9, **settings)
    torch.nn.init.normal_(encoder.embeddings)
    return encoder.to(device)


def plain_encode(encoder, table, x):
    """torch-ngp's lookup for x in [0, 1], written without raygrid's layouts."""
    offsets, encoded = encoder.offsets.tolist(), []
    for level, (first, end) in enumerate(itertools.pairwise(offsets)):
        scale = encoder.base_resolution * encoder.per_level_scale**level - 1
        side = math.ceil(scale) + (1 if encoder.align_corners else 2)
        place = x * scale + (0 if encoder.align_corners else 0.5)
        share = place - place.detach().floor()
        if encoder.interpolation == "smoothstep":
            share = share**2 * (3 - 2 * share)
        total = 0
        for corner in map(torch.tensor, itertools.product((0, 1), repeat=x.shape[1])):
            row = 0
            for axis, vertex in enumerate((place.long() + corner).T):
                if encoder.gridtype == "hash" and side ** x.shape[1] > end - first:
                    row = row ^ (vertex * PRIMES[axis] % 2**32)
                elif side**axis <= end - first:
                    row = row + vertex * side**axis
            weight = torch.where(corner == 1, share, 1 - share).prod(1, keepdim=True)
            total = total + weight * table[first + row % (end - first)]
        encoded.append(total)
    return torch.cat(encoded, 1)


def row_at(device, vertex, resolution, gridtype=0, align_corners=False):
    """The row that a level of 2^19 rows reads at a vertex."""
    table = torch.arange(2**19, device=device, dtype=torch.float64)[:, None]
    x = (table.new_tensor([vertex]) - (0 if align_corners else 0.5)) / (resolution - 1)
    offsets = torch.tensor([0, 2**19], dtype=torch.int32, device=device)
    return round(
        ngp.grid_encode(x, table, offsets, 2, resolution, False, gridtype, align_corners).item()
    )


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    target = ngp
    for part in name.split("."):
        target = getattr(target, part)
    parameters = inspect.signature(target).parameters.values()
    found = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
    assert found == SIGNATURES[name].split()


@pytest.mark.parametrize(("desired", "rows"), [(2048, 6119864), (4096, 6328848), (None, 7131240)])
def test_attributes_and_state_dict(desired, rows):
    with torch.device("meta"):
        encoder = ngp.GridEncoder(desired_resolution=desired)
    state = {name: (t.dtype, *t.shape) for name, t in encoder.state_dict().items()}
    assert state == {"embeddings": (torch.float32, rows, 2), "offsets": (torch.int32, 17)}
    expected = {
        "input_dim": 3,
        "num_levels": 16,
        "level_dim": 2,
        "base_resolution": 16,
        "log2_hashmap_size": 19,
        "max_params": 2**19,
        "n_params": 2 * rows,
        "output_dim": 32,
        "gridtype": "hash",
        "gridtype_id": 0,
        "interpolation": "linear",
        "interp_id": 0,
        "align_corners": False,
        "per_level_scale": pytest.approx((desired / 16) ** (1 / 15) if desired else 2),
    }
    assert {name: getattr(encoder, name) for name in expected} == expected


def test_offsets_and_initial_values():
    encoder = ngp.GridEncoder(num_levels=2, per_level_scale=128 ** (1 / 15))
    assert encoder.offsets.tolist() == [0, 4920, 18744]
    assert 0.9e-4 < encoder.embeddings.abs().max() <= 1e-4


@pytest.mark.parametrize(("dim", "features"), [(2, 1), (3, 2), (4, 4), (5, 8)])
@pytest.mark.parametrize("gridtype", ["hash", "tiled"])
@pytest.mark.parametrize(("align", "interpolation"), [(False, "linear"), (True, "smoothstep")])
def test_grid_values_and_gradients(device, dim, features, gridtype, align, interpolation):
    settings = {"gridtype": gridtype, "align_corners": align, "interpolation": interpolation}
    encoder = small_encoder(device, dim, features, **settings)
    x = (torch.rand(20, dim) * 4 - 2).to(device).requires_grad_()
    incoming = torch.randn(20, encoder.output_dim)
    oracle = exact(x), exact(encoder.embeddings)
    expected = plain_encode(encoder, oracle[1], (oracle[0] + 2) / 4)
    by_x, by_table = gradients(expected, oracle, incoming)
    found = encoder(x, bound=2)
    assert_near(found, expected)
    found_by_x, found_by_table = gradients(found, (x, encoder.embeddings), incoming)
    assert_near(found_by_x, by_x)
    assert_near(found_by_table, by_table)

    table = encoder.embeddings.detach()
    tensors = (x.detach() + 2) / 4, table, encoder.offsets
    sizes, kinds = (20, dim, features, 3, 1.0, 3), (encoder.gridtype_id, align, encoder.interp_id)
    outputs, slopes = table.new_empty(3, 20, features), table.new_empty(20, 3 * dim * features)
    _gridencoder.grid_encode_forward(*tensors, outputs, *sizes, slopes, *kinds)
    assert_near(outputs.transpose(0, 1).flatten(1), expected)
    incoming = incoming.to(device).view(20, 3, features)
    assert_near((slopes.view(20, 3, dim, -1) * incoming[:, :, None]).sum((1, 3)), 4 * by_x)
    sums, by_unit = torch.ones_like(table), torch.zeros_like(x)
    grad = incoming.transpose(0, 1).contiguous()
    _gridencoder.grid_encode_backward(grad, *tensors, sums, *sizes, slopes, by_unit, *kinds)
    assert_near(sums, by_table + 1)
    assert_near(by_unit, 4 * by_x)


def test_native_grid_loads_the_same_table(device):
    encoder, x = small_encoder(device), torch.rand(9, 3, device=device)
    sizes = {"num_levels": 3, "base_resolution": 3, "log2_hashmap_size": 9}
    grid = raygrid.HashGrid.from_torch_ngp(encoder.embeddings, **sizes)
    assert_near(grid(x), encoder(2 * x - 1))


def test_loading_other_offsets_takes_effect(device):
    encoder, x = small_encoder(device), torch.rand(9, 3, device=device)
    encoder(x)
    state = {name: t.clone() for name, t in encoder.state_dict().items()}
    state["offsets"][1] += 8
    encoder.load_state_dict(state)
    assert_near(encoder(x), plain_encode(encoder, exact(encoder.embeddings), (exact(x) + 1) / 2))


@pytest.mark.parametrize(("features", "dtype"), [(1, torch.float32), (2, torch.float16)])
def test_autocast_halves_even_features(device, features, dtype):
    encoder, x = small_encoder(device, 3, features), torch.rand(9, 3, device=device)
    with torch.autocast(device, torch.float16):
        found = encoder(x)
    assert found.dtype == dtype
    assert_near(found, encoder(x))


def test_total_variation(device):
    encoder, x = small_encoder(device), torch.rand(30, 3, device=device)
    with pytest.raises(ValueError, match="no gradient"):
        encoder.grad_total_variation()
    table = exact(encoder.embeddings)
    sizes = {"num_levels": 3, "base_resolution": 3, "log2_hashmap_size": 9}
    layout = raygrid.HashGrid.from_torch_ngp(table, **sizes).layout
    reference.grid_total_variation(layout, table, exact(x), 0.5).backward()
    encoder.embeddings.grad = torch.ones_like(encoder.embeddings)
    encoder.grad_total_variation(0.5, 2 * x - 1)
    assert_near(encoder.embeddings.grad, table.grad + 1)
    sums = torch.ones_like(encoder.embeddings)
    tensors = x, encoder.embeddings, sums, encoder.offsets
    _gridencoder.grad_total_variation(*tensors, 0.5, 30, 3, 2, 3, 1.0, 3, 0, False)
    assert_near(sums, table.grad + 1)


@pytest.mark.parametrize("degree", [1, 4, 8])
def test_harmonics(device, degree):
    x = torch.randn(7, 3, device=device)
    oracle, incoming = exact(x), torch.randn(7, degree**2, device=device)
    expected = reference.spherical_harmonics(oracle, degree)
    encoder = ngp.SHEncoder(degree=degree)
    assert (encoder.output_dim, encoder.state_dict()) == (degree**2, {})
    assert_near(encoder(2 * x, size=2), expected)
    outputs, slopes, by_x = x.new_empty(7, degree**2), x.new_empty(7, 3 * degree**2), x * 0
    _shencoder.sh_encode_forward(x, outputs, 7, 3, degree, slopes)
    _shencoder.sh_encode_backward(incoming, x, 7, 3, degree, slopes, by_x)
    assert_near(outputs, expected)
    assert_near(by_x, gradients(expected, oracle, incoming)[0])
    assert_near((slopes.view(7, 3, -1) * incoming[:, None]).sum(2), by_x)


def test_frequencies(device):
    x = torch.randn(7, 2, device=device)
    oracle, incoming = exact(x), torch.randn(7, 14, device=device)
    expected = reference.frequency_encode(oracle, 3)
    encoder = ngp.FreqEncoder(2, 3)
    assert (encoder.output_dim, encoder.state_dict()) == (14, {})
    assert_near(encoder(x, bound=2), expected)
    outputs, by_x = x.new_empty(7, 14), torch.zeros_like(x)
    _freqencoder.freq_encode_forward(x, 7, 2, 3, 14, outputs)
    _freqencoder.freq_encode_backward(incoming, outputs, 7, 2, 3, 14, by_x)
    assert_near(outputs, expected)
    assert_near(by_x, gradients(expected, oracle, incoming)[0])


def test_trunc_exp_limits_only_the_gradient(device):
    x = torch.tensor([1.0, 20.0], device=device, dtype=torch.float16, requires_grad=True)
    assert_near(ngp.trunc_exp(x), x.double().exp(), 1e-6)
    wide = x.float()
    (slope,) = torch.autograd.grad(ngp.trunc_exp(wide).sum(), wide)
    assert slope.tolist() == pytest.approx([math.e, math.exp(15)])


def test_another_forks_calls_get_a_clear_error():
    t = torch.zeros(1, 3)
    with pytest.raises(TypeError, match="stable-dreamfusion"):  # It adds max_level.
        _gridencoder.grid_encode_forward(t, t, t, t, 1, 3, 2, 16, 16, 1.0, 16, None, 0, False, 0)
    with pytest.raises(TypeError, match="stable-dreamfusion"):  # As many arguments, but others.
        _raymarching.march_rays_train(
            t, t, t, 1.0, False, 0.0, 64, 1, 1, 8, t, t, *[None] * 3, t, t, t
        )
    with pytest.raises(AttributeError, match=r"flatten_rays.*stable-dreamfusion"):
        _raymarching.flatten_rays(t, 1, 1, t)


def test_fine_levels_keep_their_old_rows(device):
    assert row_at(device, (1, 2, 3), 65536) == 6
    aligned = [row_at(device, (1, 2, z), 65536, align_corners=True) for z in (3, 900)]
    assert aligned == [1 + 2 * 65536] * 2


def test_tiled_levels_keep_ignoring_trailing_axes(device):
    assert [row_at(device, (1, 2, z), 1024, gridtype=1) for z in (3, 900)] == [2051, 2051]


@pytest.mark.parametrize("features", [1, 2])
def test_half_gradients_are_summed_in_full(device, features):
    table = torch.zeros(16, features, device=device, dtype=torch.float16)
    x, sums = torch.zeros(4096, 2, device=device), torch.zeros_like(table)
    offsets = torch.tensor([0, 16], dtype=torch.int32, device=device)
    tensors = table.new_ones(1, 4096, features), x, table, offsets, sums
    _gridencoder.grid_encode_backward(
        *tensors, 4096, 2, features, 1, 1.0, 4, None, None, 0, True, 0
    )
    table.requires_grad_()
    ngp.grid_encode(x, table, offsets, 2, 4, align_corners=True).sum().backward()
    assert sums[0].tolist() == table.grad[0].tolist() == [4096] * features


def test_a_loss_on_the_position_gradient_reaches_the_table(device):
    def eikonal(encoded, x, table):
        (slope,) = torch.autograd.grad(encoded.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.norm(dim=1).sum(), table)[0]

    encoder, x = small_encoder(device), torch.rand(9, 3, device=device, requires_grad=True)
    oracle, table = exact(x), exact(encoder.embeddings)
    expected = eikonal(plain_encode(encoder, table, (oracle + 1) / 2), oracle, table)
    assert_near(eikonal(encoder(x), x, encoder.embeddings), expected)


def test_total_variation_stops_at_an_aligned_edge(device):
    encoder = ngp.GridEncoder(2, 1, 1, base_resolution=4, align_corners=True).to(device)
    encoder.embeddings.data.zero_()[4] = 1
    encoder.embeddings.grad = torch.zeros_like(encoder.embeddings)
    encoder.grad_total_variation(1, torch.tensor([[1.0, -1.0]], device=device))
    assert not encoder.embeddings.grad.any()


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1.01])
def test_points_outside_give_zeros_and_no_gradient(device, bad):
    encoder = small_encoder(device)
    x = torch.tensor([[bad, 0, 0]], device=device, requires_grad=True)
    encoded = encoder(x)
    encoded.sum().backward()
    assert not any(t.any() for t in (encoded, x.grad, encoder.embeddings.grad))


def test_float64_permuted_empty_and_single_level_inputs(device):
    encoder = small_encoder(device).double()
    x = torch.rand(4, 5, 3, device=device, dtype=torch.float64)
    assert torch.autograd.gradcheck(encoder, x[0].clone().requires_grad_())
    assert torch.equal(encoder(x.transpose(0, 1)), encoder(x).transpose(0, 1))
    assert encoder(x[:0, 0]).shape == (0, 6)
    single = ngp.GridEncoder(num_levels=1, desired_resolution=2048).to(device)
    single.embeddings.data.fill_(1)
    assert_near(single(x), torch.ones(4, 5, 2))


def test_the_grid_encoder_runs_under_torch_compile(device):
    torch.compiler.reset()
    encoder, x = small_encoder(device), torch.rand(9, 3, device=device)
    assert_near(torch.compile(encoder, backend="aot_eager")(x), encoder(x))
