"""An order for the patches of images and videos in which each window is contiguous (Bai et al.,
"Qwen2.5-VL Technical Report", 2025)."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raygrid._core.native import fake, ops

Grids = Tensor | Sequence[Sequence[int]]
Device = torch.device | str | None


class WindowLayout(NamedTuple):
    index: Tensor  # type: ignore[assignment]
    """int64 [cells]: their numbers, window by window."""
    cu_seqlens: Tensor
    """int32 [windows + 1]: each window's first token, and then the number of tokens."""
    inverse: Tensor
    """int64 [cells]: `x[index][inverse]` is `x`."""
    cu_frame_seqlens: Tensor
    """int32 [frames + 1]. A frame's tokens are contiguous in either order."""
    positions: Tensor
    """int64 [tokens, 2]: the row and column of each patch in its frame, in window order."""


@fake("window_index")
def _(on_device: Tensor, grid: Tensor, merge: int, *others: Any) -> tuple[Tensor, ...]:
    cells, starts = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    whole = others[-1]
    frame_starts = torch.library.get_ctx().new_dynamic_size() if whole else 0
    return (
        on_device.new_empty(cells, dtype=torch.int64),
        on_device.new_empty(starts, dtype=torch.int32),
        on_device.new_empty(cells if whole else 0, dtype=torch.int64),
        on_device.new_empty(frame_starts, dtype=torch.int32),
        on_device.new_empty(cells * merge**2 if whole else 0, 2, dtype=torch.int64),
    )


def known_end(starts: Tensor) -> int | None:
    """The last of boundaries that were made here and are unchanged, without waiting for the GPU."""
    version, end = getattr(starts, "_raygrid_end", (None, None))
    return end if version is not None and version == _version_of(starts) else None


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def order_windows(
    grid_thw: Grids,
    merge_size: int,
    window: int,
    device: Device,
    tokens_a_cell: int,
    whole_cells: bool,
    whole_layout: bool,
) -> WindowLayout:
    if not isinstance(grid_thw, Tensor):
        grid_thw = (
            torch.tensor(grid_thw, device="cpu")
            if len(grid_thw)
            else torch.empty(0, 3, device="cpu").long()
        )
    if grid_thw.dim() != 2 or grid_thw.shape[1] != 3:
        raise ValueError(f"grid_thw must have shape [*, 3], not {list(grid_thw.shape)}")
    if grid_thw.is_floating_point() or grid_thw.dtype == torch.bool:
        raise ValueError(f"grid_thw must have an integer dtype, not {grid_thw.dtype}")
    on_device = torch.empty(0, device=grid_thw.device if device is None else device)
    on_host = grid_thw.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)
    settings = merge_size, window, tokens_a_cell, whole_cells, whole_layout
    if torch.compiler.is_compiling():
        return WindowLayout(*ops.window_index(on_device, on_host, *settings))
    # Inference tensors have no version, by which `known_end` tells that they are unchanged.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        layout = WindowLayout(*ops.window_index(on_device, on_host, *settings))
    for starts in (layout.cu_seqlens, layout.cu_frame_seqlens)[: 1 + whole_layout]:
        vars(starts)["_raygrid_end"] = starts._version, layout.index.shape[0] * tokens_a_cell
    return layout


def window_index(
    grid_thw: Grids, merge_size: int = 2, window: int = 4, device: Device = None
) -> tuple[Tensor, Tensor]:
    """The `index` and `cu_seqlens` of `window_layout`.

    Args:
        grid_thw: integers `[N, 3]`: the frames, height and width, in patches, of each image or
            video.
        merge_size: a cell is this many patches square, and those are consecutive tokens. Cells are
            numbered by row of `grid_thw`, frame, y and x.
        window: a window's side, in cells.
        device: of the results; by default the grid's. Only a grid that is on the GPU is waited for.

    Returns:
        The cells in window order, as int64 `[cells]`, and the windows' boundaries in tokens, as
        int32 `[windows + 1]`.

    Examples:
        >>> index, cu_seqlens = window_index([[1, 4, 10]])
        >>> index.tolist(), cu_seqlens.tolist()
        ([0, 1, 2, 3, 5, 6, 7, 8, 4, 9], [0, 32, 40])
    """
    return order_windows(grid_thw, merge_size, window, device, merge_size**2, True, False)[:2]


def window_layout(
    grid_thw: Grids, merge_size: int = 2, window: int = 4, device: Device = None
) -> WindowLayout:
    """Tiles each frame by square windows, from its top left.

    Args:
        grid_thw: integers `[N, 3]`: the frames, height and width, in patches, of each image or
            video.
        merge_size: a cell is this many patches square, and those are consecutive tokens. Cells are
            numbered by row of `grid_thw`, frame, y and x.
        window: a window's side, in cells.
        device: of the results; by default the grid's. Only a grid that is on the GPU is waited for.

    Returns:
        The cells' order `[cells]` and its inverse, the boundaries of the windows `[windows + 1]`
        and of the frames `[frames + 1]`, and the patches' positions `[tokens, 2]`.

    Examples:
        >>> layout = window_layout([[1, 2, 3]], merge_size=1, window=2)
        >>> layout.index.tolist(), layout.cu_seqlens.tolist()
        ([0, 1, 3, 4, 2, 5], [0, 4, 6])
    """
    return order_windows(grid_thw, merge_size, window, device, merge_size**2, True, True)


def window_in_cells(pixels: int, merge_size: int, patch_size: int) -> int:
    """A window's side, from how a model's configuration states it."""
    if merge_size < 1 or patch_size < 1:
        raise ValueError(
            f"the merge size and the patch size must be positive, not {merge_size} and {patch_size}"
        )
    return pixels // merge_size // patch_size
