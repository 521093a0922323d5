"""wall-x's window index. Patches left over at a side are ignored, as they are there."""

from types import SimpleNamespace

from torch import Tensor

from raygrid.attention.window_order import order_windows, window_in_cells


def _backend_window_index(
    grid_thw: Tensor,
    spatial_merge_size: int,
    vit_merger_window_size: int,
    patch_size: int,
    spatial_merge_unit: int,
) -> tuple[Tensor, Tensor]:
    layout = order_windows(
        grid_thw, spatial_merge_size, vit_merger_window_size, None, spatial_merge_unit, False, False
    )
    return layout.index.int(), layout.cu_seqlens


def get_window_index(
    grid_thw: Tensor,
    window_size: int,
    spatial_merge_size: int,
    patch_size: int,
    spatial_merge_unit: int = 1,
) -> tuple[Tensor, Tensor]:
    """Stands in for the function of `wall_x.fusions.ops`.

    Args:
        grid_thw: integers `[N, 3]`: the frames, height and width, in patches, of each image or
            video.
        spatial_merge_size: a cell's side, in patches.
        window_size: a window's side, in pixels.
        patch_size: a patch's side, in pixels.
        spatial_merge_unit: the tokens of a cell. With the default, the boundaries count cells.

    Returns:
        The cells in window order, and the windows' boundaries, both int32.
    """
    window = window_in_cells(window_size, spatial_merge_size, patch_size)
    return _backend_window_index(
        grid_thw, spatial_merge_size, window, patch_size, spatial_merge_unit
    )


backend = SimpleNamespace(get_window_index=_backend_window_index)
"""As `wall_x.fusions.backend` and `wallx_csrc`."""
