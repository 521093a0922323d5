import copy
import math

import pytest
import torch
from helpers import TOLERANCE, assert_near, exact, gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d, max_pool2d, scaled_dot_product_attention

import raygrid
from raygrid.compat.quadtree import QTAttA, QTAttB, score_backward
from raygrid.reference import attention as oracle


def pyramid(size, levels, channels, device, dtype=torch.float64, batches=2):
    sizes = [[-(-side // 2**level) for side in size] for level in range(levels)]
    return [
        torch.randn(batches, channels, *own).to(device, dtype).requires_grad_() for own in sizes
    ]


def assert_equals_oracle(module, queries, keys, values, kv_mask=None, tolerance=None):
    twin, maps = copy.deepcopy(module).cpu().double(), (queries, keys, values)
    given = [[exact(t) for t in own] for own in maps]
    masks = local = None
    if kv_mask is not None:
        masks = [
            max_pool2d(kv_mask.cpu()[:, None].float(), 2**i, ceil_mode=True)[:, 0] > 0
            for i in range(len(keys))
        ]
    if module.lepe:
        shown = [v * masks[i][:, None] if masks else v for i, v in enumerate(given[2])]
        local = [convolve(v) for convolve, v in zip(reversed(twin.get_vs), shown, strict=True)]
    expected = oracle.quadtree_attention(
        *given, module.heads, module.topks, getattr(twin, "weight", None), local, masks
    )
    found = module(*maps, kv_mask=kv_mask)
    assert found.is_contiguous()
    assert found.dtype == queries[0].dtype
    assert_near(found, expected, tolerance)
    incoming = torch.randn(found.shape).to(found.dtype)
    actual = gradients(found, [*queries, *keys, *values, *module.parameters()], incoming)
    wanted = gradients(expected, [*given[0], *given[1], *given[2], *twin.parameters()], incoming)
    largest = max(float(t.norm()) for t in wanted)
    for own, value in zip(actual, wanted, strict=True):
        # A level with one candidate has no gradient for its queries and keys but rounding.
        assert (own.cpu() - value).norm() <= (tolerance or TOLERANCE[found.dtype]) * max(
            value.norm(), 1e-2 * largest
        )


KINDS = {"A": {"variant": "A"}, "B": {}, "B with lepe": {"lepe": True}}
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_m6_equals_the_oracle_in_every_dtype(device, kind, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = raygrid.QuadTreeAttention(2, 32, (9, 5, 1), **KINDS[kind]).to(device, dtype)
    assert_equals_oracle(module, *(pyramid((12, 16), 3, 64, device, dtype) for _ in range(3)))


sides = st.tuples(st.integers(1, 13), st.integers(1, 13))


@every_kind
@settings(max_examples=25)
@given(
    sides,
    sides,
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
)
def test_any_sizes_and_masks(device, kind, size, key_size, topks, dim, masked, channels_last):
    module = raygrid.QuadTreeAttention(2, dim, topks, **KINDS[kind]).to(device).double()
    key_size = size if module.lepe else key_size
    maps = [pyramid(own, len(topks), 2 * dim, device) for own in (size, key_size, key_size)]
    if channels_last:
        maps = [[t.contiguous(memory_format=torch.channels_last) for t in own] for own in maps]
    assert_equals_oracle(
        module, *maps, torch.rand(2, *key_size, device=device) < 0.6 if masked else None, 1e-9
    )


@pytest.mark.parametrize("side", [30, 70])
def test_a_large_coarsest_level(device, side):
    module = raygrid.QuadTreeAttention(1, 4, (40, 1)).to(device)
    queries = pyramid((2, 4), 2, 4, device, torch.float32, 1)
    assert_equals_oracle(
        module,
        queries,
        *(pyramid((2 * side, 2 * side), 2, 4, device, torch.float32, 1) for _ in range(2)),
    )


@every_kind
def test_gradcheck_and_no_second_derivative(device, kind):
    module = raygrid.QuadTreeAttention(1, 2, (2, 2), **KINDS[kind]).to(device).double()
    inputs = [pyramid((5, 4), 1, 2, device, batches=1)[0] for _ in range(3)]
    assert torch.autograd.gradcheck(module, inputs, fast_mode=True, nondet_tol=1e-12)
    (slope,) = torch.autograd.grad(module(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives of QuadTreeAttention"):
        slope.sum().backward()


def dense(q, k, v, heads):
    rows = (t.flatten(2).unflatten(1, (heads, -1)).mT for t in (q, k, v))
    return scaled_dot_product_attention(*rows).transpose(1, 2)


def only_the_finest(module):
    module.weight.data = torch.tensor([-1e4, 0.0], device=module.weight.device)
    return module


@pytest.mark.parametrize(
    ("size", "key_size"),
    [((2, 4), (4, 2)), ((2, 2), (2, 4)), ((3, 2), (3, 2))],
    ids=["m1", "m1 larger", "m2"],
)
def test_keeping_every_key_is_dense_attention(device, size, key_size):
    maps = [pyramid(own, 2, 8, device) for own in (size, key_size, key_size)]
    found = only_the_finest(QTAttB(2, 4, 2).to(device))(*maps)
    assert_near(found, dense(*(own[0] for own in maps), 2))


@pytest.mark.parametrize("size", [(3, 2), (7, 13), (5, 6)], ids=str)
def test_m2_levels_that_were_rounded_down(device, size):
    levels = 2 if min(size) < 4 else 3
    module, x = QTAttB(2, 4, levels, [2, 2, 2]).to(device), pyramid(size, 1, 8, device, batches=1)
    for _ in range(levels - 1):
        x.append(avg_pool2d(x[-1], 2))
    found = module(x, x, x)
    assert found.shape == (1, math.prod(size), 2, 4)
    assert_near(found, module(x[0], x[0], x[0]))


def test_m3_more_to_keep_than_there_is(device):
    for module, size in ((QTAttB(1, 4, 2, [1, 5]), (2, 2)), (QTAttB(1, 4, 2), (8, 8))):
        maps = [pyramid(size, 2, 4, device) for _ in range(3)]
        assert_near(only_the_finest(module.to(device))(*maps), dense(*(own[0] for own in maps), 1))


def test_m4_masks(device):
    module, (q, k, v) = (
        QTAttA(1, 4).to(device),
        (pyramid((2, 2), 2, 4, device, batches=1) for _ in range(3)),
    )
    mask = torch.tensor([[False, True, False, False]], device=device)
    k[0].data[..., 0, 0] = v[0].data[..., 1, :] = math.nan
    found = module(q, k, v, ~mask, mask)[0, :, 0]
    assert_near(found[[0, 2, 3]], v[0][0, :, 0, 1].expand(3, 4))
    assert not found[1].any()
    assert not module(q, k, v, kv_mask=torch.zeros_like(mask)).any()
    assert all(t.isfinite().all() for t in torch.autograd.grad(found.sum(), [*q, *k, *v]))


def test_m5_one_level_of_variant_a(device):
    ones = [torch.ones(1, 1, 1, 1, device=device)]
    assert QTAttA(1, 1, [1])(ones, ones, ones) == 0
    assert raygrid.QuadTreeAttention(1, 1, [1], "A")(ones, ones, ones) == 1


def test_upstreams_state_dict():
    shapes = {name: list(t.shape) for name, t in QTAttB(2, 4, 2, lepe=True).state_dict().items()}
    convolutions = {
        f"get_vs.{i}.{name}": shape
        for i in (0, 1)
        for name, shape in (("weight", [8, 1, 3, 3]), ("bias", [8]))
    }
    assert shapes == {"weight": [2], **convolutions}
    assert not QTAttA(2, 4).state_dict()


def test_nan_stays_in_its_sample_and_head(device):
    module, x = (
        raygrid.QuadTreeAttention(2, 4, (2, 2, 2)).to(device),
        torch.randn(2, 8, 8, 8, device=device),
    )
    bad = x.clone()
    bad[0, 0, 3, 3] = math.nan
    found, expected = module(bad, bad, bad), module(x, x, x)
    assert found[0, :, 0].isnan().any()
    assert torch.equal(found[1], expected[1])
    assert torch.equal(found[0, :, 1], expected[0, :, 1])


@every_kind
def test_an_empty_batch(device, kind):
    x = torch.empty(0, 8, 4, 6, device=device, requires_grad=True)
    output = raygrid.QuadTreeAttention(2, 4, **KINDS[kind]).to(device)(x, x, x)
    assert output.shape == (0, 24, 2, 4)
    assert torch.autograd.grad(output.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    ("size", "key_size"), [((0, 4), (4, 4)), ((4, 4), (3, 0))], ids=["no queries", "no keys"]
)
def test_an_empty_map(device, size, key_size):
    (query,), (key,) = (pyramid(own, 1, 8, device) for own in (size, key_size))
    module = raygrid.QuadTreeAttention(2, 4).to(device)
    output = module(query, key, key, kv_mask=torch.ones(2, *key_size, device=device))
    assert output.shape == (2, math.prod(size), 2, 4)
    assert not any(t.any() for t in (output, *torch.autograd.grad(output.sum(), [query, key])))


@every_kind
def test_deterministic_gradients_equal_the_oracle(device, kind, deterministic):
    module = raygrid.QuadTreeAttention(2, 4, (3, 2, 1), **KINDS[kind]).to(device).double()
    assert_equals_oracle(module, *(pyramid((7, 10), 3, 8, device) for _ in range(3)))


def test_compiled_self_attention(device):
    module = raygrid.QuadTreeAttention(2, 4, (2, 2), lepe=True).to(device).double()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    (x,) = pyramid((5, 6), 1, 8, device)
    found, expected = compiled(x, x, x), module(x, x, x)
    assert_near(found, expected)
    incoming = torch.randn_like(found)
    assert_near(*(torch.autograd.grad(own, x, incoming)[0] for own in (found, expected)))


def test_bad_arguments_are_named(device):
    module, x = raygrid.QuadTreeAttention(2, 4, (2, 2)).to(device), pyramid((8, 8), 3, 8, device)
    attempts = {
        "equally many levels, up to 2, not .3, 3, 3.": (x, x, x),
        r"keys\[1\] must be half the size of keys\[0\], which is \[8, 8\], but is \[2, 2\]": (
            x[:2],
            x[::2],
            x[::2],
        ),
        r"values\[0\] must have shape": (x[:2], x[:2], x[1:]),
        r"queries must be .* of shape \[8, 8, 8\]": (x[0][0], x[0], x[0]),
        "keys must be floating-point .* not torch.int32": (x[0], x[0].int(), x[0]),
        "2 x 4 channels, not 6": [x[0][:, :6]] * 3,
        r"kv_mask must have shape \[2, 8, 8\]": (*[x[0]] * 3, None, x[1][:, 0] > 0),
    }
    for message, arguments in attempts.items():
        with pytest.raises(ValueError, match=message):
            module(*arguments)
    for message, settings_ in {
        "variant must": {"variant": "C"},
        "topks must": {"topks": (0, 1)},
        "lepe belongs": {"variant": "A", "lepe": True},
    }.items():
        with pytest.raises(ValueError, match=message):
            raygrid.QuadTreeAttention(2, 4, **settings_)


def test_the_raw_backward_pass_checks_its_shapes(device):
    query, key = torch.ones(1, 1, 4, 1, 3, device=device), torch.ones(1, 2, 1, 5, device=device)
    index = torch.zeros(1, 1, 2, 1, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match=r"key must have shape .* with D = 3, as in query"):
        score_backward(torch.ones(1, 1, 4, 2, 1, device=device), query, key, index)


@every_kind
def test_masked_padding_has_no_effect(device, kind):
    module = raygrid.QuadTreeAttention(2, 4, (2, 2, 1), **KINDS[kind]).to(device).double()
    maps = [pyramid((5, 7), 1, 8, device)[0] for _ in range(3)]
    mask = torch.zeros(2, 8, 12, dtype=torch.bool, device=device)
    mask[:, :5, :7] = True
    padded = (torch.nn.functional.pad(x, (0, 5, 0, 3), value=math.nan) for x in maps)
    found, expected = module(*padded, mask, mask), module(*maps).flatten(0, 1)
    assert not found[~mask.flatten(1)].any()
    found = found[mask.flatten(1)]
    assert_near(found, expected)
    incoming, inputs = torch.randn_like(found), [*maps, *module.parameters()]
    for pair in zip(*(gradients(own, inputs, incoming) for own in (found, expected)), strict=True):
        assert_near(*pair)


def test_masked_cells_stay_out_of_a_level_that_is_completed(device):
    module = raygrid.QuadTreeAttention(2, 4, (2, 1)).to(device).double()
    fine, coarse = (torch.randn(1, 8, n, n, device=device).double() for n in (5, 2))
    mask = torch.ones(1, 5, 5, dtype=torch.bool, device=device)
    mask[0, 4, 1] = False
    clean, spoilt = [fine, coarse], [fine.where(mask[:, None], math.nan), coarse]
    assert_near(*(module(x, x, x, mask, mask) for x in (spoilt, clean)))


def test_lepe_layers_with_hooks_are_called(device):
    module = raygrid.QuadTreeAttention(2, 4, (3, 2, 1), lepe=True).to(device).double()
    module.get_vs[1].register_forward_hook(lambda layer, inputs, output: 3 * output)
    maps = (pyramid((7, 10), 3, 8, device) for _ in range(3))
    assert_equals_oracle(module, *maps, torch.rand(2, 7, 10, device=device) < 0.6)
