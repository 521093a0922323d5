import math

import pytest
import torch
from helpers import TOLERANCE, assert_near, exact, gradients
from hypothesis import given, settings
from hypothesis import strategies as st

import raygrid
from raygrid.reference import attention as oracle


def starts_of(lengths, device="cpu"):
    return torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)


def assert_equals_oracle(device, dtype, lengths, heads, dim, rotary):
    packed = torch.randn(sum(lengths), 3, heads, dim).to(device, dtype).requires_grad_()
    # The halves differ, which they do not in Qwen2.5-VL, so that no mix-up of them can hide.
    angles = 6 * torch.rand(sum(lengths), dim)
    turn = (angles.cos(), angles.sin()) if rotary else ()
    found = raygrid.window_attention(
        *packed.unbind(1), starts_of(lengths, device), *(t.to(device) for t in turn)
    )
    given = exact(packed)
    expected = oracle.window_attention(
        *given.unbind(1), starts_of(lengths), *(t.double() for t in turn)
    )
    assert found.dtype == dtype
    assert_near(found, expected)
    incoming = torch.randn(found.shape).to(dtype)
    (actual,), (wanted,) = gradients(found, packed, incoming), gradients(expected, given, incoming)
    assert_near(actual, wanted)
    for part in range(3 * (max(lengths) > 1)):
        assert_near(actual[:, part], wanted[:, part])


# The tiled kernels pad to 32, 64, 80 or 128 channels. With 64 KB of shared memory a block takes one
# head at 80 and the general kernels serve 128. With 99 KB a block takes one head at 128.
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("dim", [6, 32, 64, 72, 80, 128])
@pytest.mark.parametrize("rotary", [False, True])
def test_equals_the_oracle(device, dtype, dim, rotary):
    assert_equals_oracle(device, dtype, [64, 16, 0, 1, 37, 150, 65], 3, dim, rotary)


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 200), min_size=1, max_size=4).filter(any),
    st.integers(1, 3),
    st.sampled_from([1, 5, 8, 40, 96, 136]),
    st.sampled_from([torch.float16, torch.float32]),
)
def test_any_windows(device, lengths, heads, dim, dtype):
    assert_equals_oracle(device, dtype, lengths, heads, dim, dim % 2 == 0)


def test_long_windows_among_many_short_ones(device):
    lengths = [3] * 100 + [700] + [64] * 30 + [129]
    x = torch.randn(sum(lengths), 24, 8).to(device, torch.bfloat16)
    found = raygrid.window_attention(x, x, x, starts_of(lengths, device))
    for own, rows in zip(found.split(lengths), exact(x).split(lengths), strict=True):
        assert_near(own, oracle.window_attention(rows, rows, rows, starts_of([len(rows)])))


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [64, 80, 128])
def test_enough_windows_that_a_block_takes_several_heads(dim):
    lengths = [2] * 70 + [200, 64, 0, 65] + [5] * 60
    assert_equals_oracle("cuda", torch.float16, lengths, 7, dim, True)


def test_gradcheck(device):
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(7, 2, 4)] * 3 + [(7, 4)] * 2
    ]
    starts = starts_of([2, 5], device)

    def attend(q, k, v, *turn):
        return raygrid.window_attention(
            q, k, v, starts, *(turn or [t.detach() for t in inputs[3:]]), scale=-0.7
        )

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(attend, inputs[:3], fast_mode=True)
    assert torch.autograd.gradgradcheck(raygrid.apply_rotary, inputs[2:], fast_mode=True)
    (slope,) = torch.autograd.grad(attend(*inputs[:3]).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives of window_attention"):
        slope.sum().backward()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("dim", [2, 72])
def test_rotary(device, dtype, dim):
    x, cos, sin = (
        torch.randn(4, 9, dim).to(device, dtype).transpose(0, 1),
        *torch.randn(2, 9, dim, device=device),
    )
    assert_near(raygrid.apply_rotary(x, cos, sin), oracle.apply_rotary(*map(exact, (x, cos, sin))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("poison", [5.0, math.nan, math.inf])
def test_a_token_leaves_other_windows_alone(device, dtype, poison):
    _, starts = raygrid.window_index([[1, 8, 10]], device=device)
    assert starts.diff().tolist() == [64, 16]

    def attend(x):
        output = raygrid.window_attention(x, x, x.requires_grad_(), starts)
        return output, *gradients(output, x, torch.ones(output.shape))

    x = torch.randn(80, 2, 80).to(device, dtype)
    for token, others in ((63, slice(64, 80)), (64, slice(0, 64))):
        changed = attend(x.detach().index_fill(0, torch.tensor([token], device=device), poison))
        for before, after in zip(attend(x.detach()), changed, strict=True):
            assert torch.equal(before[others], after[others])
            assert not torch.equal(before, after)


def test_large_scores_do_not_overflow(device):
    x = (40 * torch.randn(200, 1, 16)).to(device, torch.float16)
    assert_near(
        raygrid.window_attention(x, x, x, starts_of([200])),
        oracle.window_attention(*[exact(x)] * 3, starts_of([200])),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [64, 80, 128])
def test_both_passes_see_the_same_scores(device, dtype, dim):
    """Large scores magnify any difference in rounding, and probabilities stop summing to one."""
    x = (20 * torch.randn(100, 2, dim)).to(device, dtype)
    v = torch.zeros_like(x, requires_grad=True)
    angles = 6 * torch.rand(100, dim, device=device)
    output = raygrid.window_attention(x, x, v, starts_of([30, 70]), angles.cos(), angles.sin())
    (slope,) = gradients(output, v, torch.ones(output.shape))
    assert (slope.double().mean(0) - 1).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_no_tokens(device, dtype):
    x = torch.empty(0, 2, 8, dtype=dtype, device=device, requires_grad=True)
    for lengths in ([], [0, 0]):
        output = raygrid.window_attention(x, x, x, starts_of(lengths, device))
        assert output.shape == torch.autograd.grad(output.sum(), x)[0].shape == x.shape


def test_a_grid_that_disagrees_with_the_tokens(device):
    _, starts = raygrid.window_index([[1, 8, 10]], device=device)
    x = torch.randn(40, 2, 8, device=device)
    for given_starts in (starts, starts.cpu()):
        with pytest.raises(ValueError, match="cu_seqlens covers 80 tokens, but q has 40"):
            raygrid.window_attention(x, x, x, given_starts)
    starts //= 2
    assert raygrid.window_attention(x, x, x, starts).isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("empty_windows", [0, 253, 254, 2000])
@pytest.mark.parametrize("ends", [[64, 999], [64, 70], [100, 50, 150], [70, 999, 150]], ids=str)
def test_wrong_boundaries_on_the_gpu_give_nan(dtype, empty_windows, ends):
    def attend(starts):
        output = raygrid.window_attention(x, x, x, torch.tensor(starts).cuda())
        return torch.stack([output, *torch.autograd.grad(output.sum(), x)])

    x = torch.randn(150, 3, 16, device="cuda", dtype=dtype, requires_grad=True)
    zeros = [0] * (empty_windows + 1)
    assert attend([*zeros, *ends]).isnan().all()
    assert attend([3, *[64] * empty_windows, 150]).isnan().all()
    assert_near(attend([*zeros, 50, 100, 150]), attend([0, 50, 100, 150]))


def test_bad_arguments_are_named(device):
    x, starts = torch.randn(6, 2, 4, device=device), starts_of([6])
    attempts = {
        r"k must have shape \[tokens, heads, dim\] with heads = 2": (x, x[:, :1], x, starts),
        r"q must have shape \[tokens, heads, dim\], not \[2, 4\]": (x[0], x, x, starts),
        "v must have a floating-point dtype": (x, x, x.long(), starts),
        "cu_seqlens must have dtype": (x, x, x, starts.float()),
        "never fall": (x, x, x, torch.tensor([0, 5, 3, 6])),
        "start at 0": (x, x, x, starts[:0]),
        "given together": (x, x, x, starts, x[:, 0]),
        "sin must have shape": (x, x, x, starts, x[:, 0], x[:, 0, :2]),
        "even head size": (*[x[..., :3]] * 3, starts, x[:, 0, :3], x[:, 0, :3]),
    }
    for message, arguments in attempts.items():
        with pytest.raises(ValueError, match=message):
            raygrid.window_attention(*arguments)
