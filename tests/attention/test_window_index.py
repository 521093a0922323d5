from types import SimpleNamespace

import pytest
import torch
from helpers import load_peer
from hypothesis import given
from hypothesis import strategies as st

import raygrid
from raygrid.attention.window_order import known_end
from raygrid.compat import qwen_vl, wall_x
from raygrid.reference import attention as oracle


def as_lists(tensors):
    return tuple(t.tolist() for t in tensors)


sizes = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11), st.integers(0, 11)), max_size=5)


@given(sizes, st.integers(1, 3), st.sampled_from([1, 2, 4, 5, 2**31 - 1]))
def test_any_grids(device, cells, merge, window):
    grids = [[t, h * merge, w * merge] for t, h, w in cells]
    layout = raygrid.window_layout(grids, merge, window, device)
    assert as_lists(layout[:2]) == oracle.window_index(grids, merge, window)
    assert layout.index[layout.inverse].tolist() == list(range(len(layout.index)))
    assert layout.cu_frame_seqlens.diff().tolist() == [
        h * w for t, h, w in grids if h * w for _ in range(t)
    ]
    assert (layout.index.dtype, layout.cu_seqlens.dtype, layout.index.device.type) == (
        torch.int64,
        torch.int32,
        device,
    )


def test_equals_transformers(device):
    stock = pytest.importorskip("transformers.vision_utils")
    grids = torch.tensor([[1, 64, 64], [3, 10, 18], [1, 2, 2], [2, 8, 8]], device=device)
    layout = raygrid.window_layout(grids)
    expected = stock.get_vision_window_index(grids, 2, 112, 14)
    assert as_lists(layout[:2]) == as_lists(expected)
    for own, wanted in zip(
        qwen_vl.get_vision_window_index(grids, 2, 112, 14), expected, strict=True
    ):
        torch.testing.assert_close(own, wanted)
    assert torch.equal(layout.cu_frame_seqlens, stock.get_vision_cu_seqlens(grids))
    positions = stock.get_vision_position_ids(grids, 2).view(-1, 4, 2)
    assert torch.equal(layout.positions, positions[layout.index].view(-1, 2))


def test_no_window_is_empty(device):
    assert raygrid.window_index([[1, 8, 8]], device=device)[1].tolist() == [0, 64]


def test_the_old_method_repeats_boundaries():
    tower = SimpleNamespace(spatial_merge_size=2, window_size=112, patch_size=14)
    assert qwen_vl.get_window_index(tower, torch.tensor([[1, 8, 8]]))[1] == [0, 64, 64, 64, 64]
    index, boundaries = qwen_vl.get_window_index(tower, torch.tensor([[2, 4, 10]]))
    assert boundaries == [0, 32, 40, 72, 80]
    assert index[:10].tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 4, 9]


def test_a_ready_index_is_taken_from_kwargs():
    ready = {"window_index": torch.ones(1), "cu_window_seqlens": torch.zeros(1), "other": 1}
    assert as_lists(qwen_vl.get_vision_window_index(None, 2, 112, 14, ready)) == ([1], [0])
    assert ready == {"other": 1}


def test_wall_x_forms(device):
    grids = torch.tensor([[1, 4, 10]], dtype=torch.int32, device=device)
    index, in_cells = wall_x.get_window_index(grids, 112, 2, 14)
    assert (index.dtype, in_cells.dtype, index.device) == (torch.int32, torch.int32, grids.device)
    assert in_cells.tolist() == [0, 8, 10]
    assert as_lists(wall_x.backend.get_window_index(grids, 2, 4, 14, 4)) == (
        index.tolist(),
        [0, 32, 40],
    )
    assert as_lists(wall_x.backend.get_window_index(grids[:0], 2, 4, 14, 4)) == ([], [0])


@pytest.mark.cuda
@pytest.mark.parametrize("count", [1, 32, 512])
@pytest.mark.parametrize(("merge", "window"), [(2, 4), (1, 3)])
def test_equals_the_kernel_of_wall_x(count, merge, window):
    peer = load_peer("RAYGRID_WALL_X_BUILD", "_window_index")
    grids = torch.randint(2, 65, (count, 3), dtype=torch.int32, device="cuda")
    grids[:, 0] = grids[:, 0] % 3 + 1
    arguments = grids, merge, window, 14, merge**2
    torch.testing.assert_close(
        wall_x.backend.get_window_index(*arguments), peer.get_window_index_cuda(*arguments)
    )


def test_w1_many_windows(device):
    assert raygrid.window_index([[257, 2, 2]], device=device)[1].tolist() == list(range(0, 1029, 4))


@pytest.mark.cuda
def test_w2_a_side_stream_while_the_default_is_busy():
    torch.cuda._sleep(200_000_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert as_lists(raygrid.window_index([[1, 2, 2]], device="cuda")) == ([0], [0, 4])


def test_w3_a_grid_stored_by_columns(device):
    grids = torch.tensor([[1, 1], [2, 2], [2, 2]], device=device).T
    assert as_lists(raygrid.window_index(grids)) == ([0, 1], [0, 4, 8])


def test_w4_many_grids(device):
    found = raygrid.window_index(torch.tensor([1, 2, 2]).expand(65536, 3), device=device)
    assert as_lists(found) == (list(range(65536)), list(range(0, 262145, 4)))
    mixed = [[1, 2 + 2 * (i % 2), 2 + 2 * (i % 5)] for i in range(2100)]
    assert as_lists(raygrid.window_index(mixed, device=device)) == oracle.window_index(mixed, 2, 4)


def test_w5_patches_left_over(device):
    grids = torch.tensor([[1, 3, 3]], device=device)
    assert as_lists(wall_x.backend.get_window_index(grids, 2, 4, 14, 4)) == ([0], [0, 4])
    assert as_lists(qwen_vl.get_vision_window_index(grids, 2, 112, 14)) == ([0], [0, 4])
    with pytest.raises(
        RuntimeError, match=r"grid_thw\[0\] is \[1, 3, 3\].* multiples of merge_size 2"
    ):
        raygrid.window_index(grids)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2, 2]], 2, 0), "window must be at least 1"),
        (([[1, 2, 2]], 0, 4), "merge_size must be"),
        (([[1, 2, 2], [1, -2, 2]],), r"grid_thw\[1\] .* negative"),
        (([[2, 2**15, 2**15]],), r"2\^31"),
        (([[2**40, 2**40, 2**40]],), r"2\^31"),
        (([1, 2, 2],), r"shape \[\*, 3\]"),
        (([[1.0, 2, 2]],), "integer dtype"),
    ],
)
def test_w6_bad_sizes(device, arguments, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        raygrid.window_index(*arguments, device=device)


def test_w6_bad_sizes_in_the_adapters():
    with pytest.raises(ValueError, match="must be positive"):
        wall_x.get_window_index(torch.tensor([[1, 2, 2]]), 112, 0, 14)


@pytest.mark.cuda
def test_w6_a_graph_holds_the_index():
    grids = torch.tensor([[2, 6, 10]])
    expected = as_lists(raygrid.window_index(grids, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = raygrid.window_index(grids, device="cuda")
    graph.replay()
    assert as_lists(found) == expected


@torch.inference_mode()
def test_the_token_count_is_known_in_inference_mode(device):
    _, cu_seqlens = raygrid.window_index([[1, 8, 10]], device=device)
    assert known_end(cu_seqlens) == 80
    x = torch.ones(64, 1, 8, device=device)
    with pytest.raises(ValueError, match="covers 80 tokens, but q has 64"):
        raygrid.window_attention(x, x, x, cu_seqlens)
    assert torch.equal(raygrid.window_attention(x, x, x, cu_seqlens.clamp_(max=64)), x)


def test_a_learned_scale_is_refused(device):
    _, cu_seqlens = raygrid.window_index([[1, 2, 2]], device=device)
    x, scale = torch.ones(4, 1, 8, device=device), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(RuntimeError, match="a gradient for scale"):
        raygrid.window_attention(x, x, x, cu_seqlens, scale=scale)
