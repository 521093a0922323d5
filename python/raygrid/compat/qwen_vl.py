"""Speeds up the vision tower of transformers' Qwen2.5-VL, and offers its window index."""

import functools
import inspect
import sys
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, rms_norm, scaled_dot_product_attention

from raygrid._core.modules import is_plain
from raygrid.attention import apply_rotary, window_attention, window_layout
from raygrid.attention.window_order import order_windows, window_in_cells

Model = TypeVar("Model", bound=nn.Module)
_NORMS = "Qwen2RMSNorm", "Qwen2_5_VLRMSNorm"
# With fewer, launching the copies takes the host longer than they save an H100.
_TOKENS_WORTH_PADDING = 3500


def get_vision_window_index(
    grid_thw: Tensor,
    spatial_merge_size: int,
    window_size: int,
    patch_size: int,
    kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """Stands in for the function of `transformers.vision_utils`.

    Args:
        grid_thw: integers `[N, 3]`: the frames, height and width, in patches, of each image or
            video.
        spatial_merge_size: a cell's side, in patches.
        window_size: a window's side, in pixels.
        patch_size: a patch's side, in pixels.
        kwargs: may hold both results, as `window_index` and `cu_window_seqlens`. They are removed
            from it.

    Returns:
        The cells in window order, on the CPU, and the windows' boundaries, on the grid's device.
    """
    given = [(kwargs or {}).pop(name, None) for name in ("window_index", "cu_window_seqlens")]
    if given[0] is not None and given[1] is not None:
        return given[0], given[1]
    window = window_in_cells(window_size, spatial_merge_size, patch_size)
    layout = order_windows(
        grid_thw, spatial_merge_size, window, "cpu", spatial_merge_size**2, False, False
    )
    return layout.index, layout.cu_seqlens.to(grid_thw.device)


def get_window_index(self: Any, grid_thw: Tensor) -> tuple[Tensor, list[int]]:
    """Stands in for the vision tower's method before transformers 5.9.

    Args:
        self: the vision tower.
        grid_thw: integers `[N, 3]`: the frames, height and width, in patches, of each image or
            video.

    Returns:
        The cells in window order, and the windows' boundaries. As in the original, a side that
        divides evenly adds empty windows, whose boundaries repeat.
    """
    merge, grid_thw = self.spatial_merge_size, grid_thw.cpu()
    index, _ = get_vision_window_index(grid_thw, merge, self.window_size, self.patch_size)
    window, sizes = (
        window_in_cells(self.window_size, merge, self.patch_size),
        [torch.zeros(1, dtype=torch.int64)],
    )
    for frames, *sides in grid_thw.tolist():
        down, across = (
            torch.tensor([window] * (side // merge // window) + [side // merge % window])
            for side in sides
        )
        sizes.append(down.outer(across).flatten().repeat(frames))
    return index, (torch.cat(sizes).cumsum(0) * merge**2).tolist()


def _attend_by_frames(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    """PyTorch's own kernels suit thousands of tokens better. Equal frames go as one batch."""
    parts, first = [], 0
    for length, run in groupby(end - start for start, end in pairwise(cu_seqlens.tolist())):
        count = len(list(run))
        frames = (
            t[first : first + count * length].unflatten(0, (count, length)).transpose(1, 2)
            for t in (q, k, v)
        )
        parts.append(scaled_dot_product_attention(*frames).transpose(1, 2).flatten(0, 1))
        first += count * length
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _attend(
    module: Any,
    by_frames: bool,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    rotary_pos_emb: Tensor | None = None,
    position_embeddings: tuple[Tensor, Tensor] | None = None,
    **_: Any,
) -> Any:
    if position_embeddings is None:
        if rotary_pos_emb is None:
            raise ValueError("the attention of a vision tower needs position_embeddings")
        angles = torch.cat([rotary_pos_emb, rotary_pos_emb], -1)
        position_embeddings = angles.cos(), angles.sin()
    q, k, v = module.qkv(hidden_states).unflatten(1, (3, module.num_heads, -1)).unbind(1)
    cos, sin = (t.to(q.device) for t in position_embeddings)
    if by_frames:
        output = _attend_by_frames(
            apply_rotary(q, cos, sin), apply_rotary(k, cos, sin), v, cu_seqlens
        )
    else:
        output = window_attention(q, k, v, cu_seqlens.to(q.device), cos, sin)
    return module.proj(output.flatten(1))


def _normalize(module: Any, hidden_states: Tensor) -> Any:
    """One kernel where the original takes eight. PyTorch has none for mixed dtypes."""
    weight = module.weight
    if hidden_states.dtype != weight.dtype:
        return type(module).forward(module, hidden_states)
    return rms_norm(hidden_states, weight.shape, weight, module.variance_epsilon).to(weight.dtype)


def _feed_forward(module: Any, hidden_state: Tensor) -> Any:
    """The published towers' MLPs are 3420 wide, but cuBLAS's fast kernels need a multiple of 8."""
    gate, up, down = layers = module.gate_proj, module.up_proj, module.down_proj
    worthwhile = len(hidden_state) >= _TOKENS_WORTH_PADDING and all(
        is_plain(layer, nn.Linear) for layer in layers
    )
    spare = -gate.weight.shape[0] % 8 if worthwhile else 0
    if not spare:
        return type(module).forward(module, hidden_state)

    def widened(layer: nn.Linear) -> Tensor:
        bias = None if layer.bias is None else pad(layer.bias, (0, spare))
        return linear(hidden_state, pad(layer.weight, (0, 0, 0, spare)), bias)

    inner = module.act_fn(widened(gate)) * widened(up)
    return linear(inner, pad(down.weight, (0, spare)), down.bias)


def _replace_forward(module: nn.Module, forward: Callable[..., Any], *arguments: Any) -> None:
    # Where accelerate has wrapped the method, this is the one inside its wrapper.
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    setattr(module, name, functools.partial(forward, module, *arguments))


@functools.cache
def _takes_from_kwargs(module: str, function: str) -> bool:
    """Which of its tables a tower will take ready made depends on the version of transformers."""
    found = getattr(sys.modules[module], function, None)
    return found is not None and "kwargs" in inspect.signature(found).parameters


def _give_layout(
    tower: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    given = dict(zip(("hidden_states", "grid_thw"), args, strict=False)) | kwargs
    patches, merge = given["hidden_states"], tower.spatial_merge_size
    window = window_in_cells(tower.window_size, merge, tower.patch_size)
    layout = window_layout(given["grid_thw"], merge, window, patches.device)
    if len(layout.positions) != len(patches):
        raise ValueError(
            f"grid_thw implies {len(layout.positions)} patches, but there are {len(patches)}"
        )
    ready: dict[str, Tensor] = {}
    takes = functools.partial(_takes_from_kwargs, type(tower).__module__)
    if takes("get_vision_window_index"):
        ready |= {"window_index": layout.index, "cu_window_seqlens": layout.cu_seqlens}
    if takes("get_vision_attention_seqlens"):
        ready["cu_seqlens"] = layout.cu_frame_seqlens
    if takes("get_vision_position_ids"):
        ready["position_ids"] = layout.positions.view(-1, merge**2, 2)[layout.inverse].view(-1, 2)
    return args, ready | kwargs


def patch_qwen2_5_vl(model: Model) -> Model:
    """Gives Qwen2.5-VL's vision tower faster attention, window index, norms and MLPs.

    It changes those modules in place, but not their weights, their class or any other model. The
    attention weights can no longer be returned.

    Args:
        model: a transformers model that holds such a tower, or the tower itself.

    Returns:
        The same model.
    """
    kind = "Qwen2_5_VisionTransformerPretrainedModel"
    towers: list[Any] = [
        m for m in model.modules() if any(base.__name__ == kind for base in type(m).__mro__)
    ]
    if not towers:
        raise ValueError(f"{type(model).__name__} holds no {kind}")
    for tower in towers:
        for number, block in enumerate(tower.blocks):
            _replace_forward(block.attn, _attend, number in tower.fullatt_block_indexes)
        for module in tower.modules():
            if type(module).__name__ in _NORMS:
                _replace_forward(module, _normalize)
            elif type(module).__name__ == "Qwen2_5_VLMLP":
                _replace_forward(module, _feed_forward)
        if hasattr(tower, "get_window_index"):
            tower.get_window_index = functools.partial(get_window_index, tower)
        if _give_layout not in tower._forward_pre_hooks.values():
            tower.register_forward_pre_hook(_give_layout, with_kwargs=True)
    return model
