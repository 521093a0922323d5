import math

import pytest
import torch
from helpers import TOLERANCE, assert_near, exact, gradients
from hypothesis import given, settings
from hypothesis import strategies as st

import raygrid
from raygrid.compat import quadtree as upstream
from raygrid.reference import attention as oracle


def operands(name, device, dtype, b=2, n=3, f=4, k=9, h=2, d=8, m=7, lists="shared"):
    first = torch.randn(b, n, f, *((h, d) if name == "indexed_scores" else (k, h)))
    index = torch.randint(m, (b, n, f, k, h)).to(device)
    if lists != "own":
        index = index[:, :, 0] if lists == "shared" else index[:, :, :1].expand_as(index)
    if lists == "copied":
        index = index.contiguous()
        index[0, 0, -1, -1, 0] = 0
    return *(t.to(device, dtype).requires_grad_() for t in (first, torch.randn(b, m, h, d))), index


def assert_equals_oracle(name, first, table, index):
    found, given = getattr(raygrid, name)(first, table, index), (exact(first), exact(table))
    expected = getattr(oracle, name)(*given, index.cpu().long())
    incoming = torch.randn(found.shape).to(found.dtype)
    actual = found, *gradients(found, (first, table), incoming)
    for own, wanted in zip(actual, (expected, *gradients(expected, given, incoming)), strict=True):
        assert own.dtype == first.dtype
        assert_near(own, wanted)


both = pytest.mark.parametrize("name", ["indexed_scores", "aggregate_values"])


@both
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("lists", ["shared", "expanded", "copied", "own"])
def test_q6_every_dtype_and_kind_of_list(device, name, dtype, lists):
    assert_equals_oracle(name, *operands(name, device, dtype, k=37, d=40, lists=lists))


@both
@settings(max_examples=30)
@given(
    st.integers(1, 9),
    st.integers(1, 70),
    st.integers(1, 9),
    st.integers(1, 70),
    st.sampled_from(["shared", "copied", "own"]),
    st.booleans(),
)
def test_any_sizes(device, name, f, k, h, d, lists, narrow):
    first, table, index = operands(
        name, device, torch.float32, f=f, k=k, h=h, d=d, n=2, lists=lists
    )
    assert_equals_oracle(name, first, table, index.int() if narrow else index)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("siblings", [4, 7])
def test_heads_in_fours(device, dtype, siblings):
    name = "indexed_scores"
    assert_equals_oracle(name, *operands(name, device, dtype, f=siblings, k=37, h=8))


@pytest.mark.cuda
def test_a_bad_index_spoils_only_its_own_head():
    query, key, index = operands("indexed_scores", "cuda", torch.float32, h=4)
    index[1, 2, 3, 1] = 7
    spoiled = raygrid.indexed_scores(query, key, index).isnan()
    assert torch.equal(spoiled, (index == 7)[:, :, None].expand_as(spoiled))


@both
def test_q8_derivatives_of_any_order(device, name):
    *inputs, index = operands(name, device, torch.float64, d=3, k=3)

    def function(*inputs):
        return getattr(raygrid, name)(*inputs, index)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)


@both
@pytest.mark.parametrize("empty", "bnkh")
def test_q6_empty(device, name, empty):
    assert_equals_oracle(name, *operands(name, device, torch.float32, **{empty: 0}))


def scores_of_ones(device, n=1, f=4, k=1, h=1, d=1):
    query, key = (
        torch.ones(shape, device=device, requires_grad=True)
        for shape in ((1, n, f, h, d), (1, 1, h, d))
    )
    scores = upstream.score_computation_op(
        query, key, torch.zeros(1, n, k, h, dtype=torch.int64, device=device)
    )
    assert scores.shape == (1, n, f, k, h)
    return [t.unique().tolist() for t in (scores, *torch.autograd.grad(scores.sum(), (query, key)))]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, [1, 1, 4]),
        ({"h": 9, "k": 32, "d": 2}, [2, 32, 128]),
        ({"h": 16, "k": 32, "d": 32}, [32, 32, 128]),
        ({"n": 65536}, [1, 1, 262144]),
        ({"h": 8, "k": 1536}, [1, 1536, 6144]),
        ({"k": 5000}, [1, 5000, 20000]),
        ({"f": 5}, [1, 1, 5]),
    ],
    ids=["one", "q1", "q1 wide", "q2", "q4", "beyond shared memory", "q7"],
)
def test_all_ones(device, sizes, expected):
    assert scores_of_ones(device, **sizes) == [[value] for value in expected]


@pytest.mark.cuda
def test_q3_a_busy_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert scores_of_ones("cuda")[0] == [1]


@pytest.mark.parametrize("wrong", [1, -1, 2**32])
def test_q5_an_index_out_of_range(device, wrong):
    value = torch.tensor([1.0, 7], device=device).view(2, 1, 1, 1).requires_grad_()
    ones, index = (
        torch.ones(2, 1, 1, 1, 1, device=device),
        torch.tensor([wrong, 0], device=device).view(2, 1, 1, 1, 1),
    )
    with pytest.raises(RuntimeError, match=f"index is out of range.* {wrong}, for 1 rows"):
        upstream.value_aggregation_op(ones, value, index)
    with pytest.raises(RuntimeError, match="out of range"):
        raygrid.indexed_scores(ones, value, index, check=True)
    for function in (raygrid.aggregate_values, raygrid.indexed_scores) if device == "cuda" else ():
        found = function(ones, value, index).flatten()
        assert math.isnan(found[0].item())
        assert found[1] == 7
        assert torch.autograd.grad(found.sum(), value)[0].flatten().tolist() == [0, 1]


def test_q9_sums_repeat_bit_for_bit(device, deterministic):
    score, value, index = operands("aggregate_values", device, torch.float32, n=200, m=2)
    runs = [
        torch.autograd.grad(raygrid.aggregate_values(score, value, index).square().sum(), value)
        for _ in range(2)
    ]
    assert torch.equal(runs[0][0], runs[1][0])
    assert_equals_oracle("aggregate_values", score, value, index)


def test_q9_shapes_are_checked(device):
    query, key, index = operands("indexed_scores", device, torch.float32)
    with pytest.raises(ValueError, match=r"index must have shape \[B, N, K, H\] with N = 3"):
        raygrid.indexed_scores(query, key, index[:, :2])
    with pytest.raises(ValueError, match=r"key must have shape .* with D = 8, as in query"):
        raygrid.indexed_scores(query, key[..., :4], index)
    with pytest.raises(ValueError, match="index must have dtype"):
        raygrid.indexed_scores(query, key, index.float())
    with pytest.raises(ValueError, match="but key is on meta"):
        raygrid.indexed_scores(query, key.to("meta"), index)


def test_the_raw_score_functions(device):
    query, key, index = operands("indexed_scores", device, torch.float32)
    expected = raygrid.indexed_scores(query, key, index)
    (found,) = upstream.score_computation_cuda.score_forward(query, key, index)
    assert torch.equal(found, expected)
    slopes = upstream.score_computation_cuda.score_backward(found, query, key, index)
    for own, wanted in zip(slopes, gradients(expected, (query, key), found), strict=True):
        assert_near(own, wanted)


def test_q9_the_raw_aggregation_overwrites_and_adds_even_through_strides(device):
    score, value, index = operands("aggregate_values", device, torch.float32, lists="own")
    expected, raw = raygrid.aggregate_values(score, value, index), upstream.value_aggregation_cuda
    flat = score.flatten(1, 2), value, index.flatten(1, 2)
    output = torch.ones(2, 12, 2, 16, device=device)
    assert raw.value_aggregation_forward(*flat, output[..., ::2]) is None
    assert_near(output[..., ::2], expected.flatten(1, 2))
    assert (output[..., 1::2] == 1).all()
    totals = torch.ones_like(flat[0]), torch.ones_like(value)
    raw.value_aggregation_backward(expected, *flat, *totals)
    for own, wanted in zip(totals, gradients(expected, (score, value), expected), strict=True):
        assert_near(own, 1 + wanted.view(own.shape))
    with pytest.raises(ValueError, match=r"output must have shape \[2, 12, 2, 8\]"):
        raw.value_aggregation_forward(*flat, output)
