"""The grid that torch-ngp's `offsets` and settings describe."""

import functools

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from raygrid._core.checks import check_choice, check_range
from raygrid.encoding.grid_layout import GridType, Interpolation, layout_from_offsets, level_scales

GRID_TYPES: tuple[GridType, ...] = ("hash", "tiled")
INTERPOLATIONS: tuple[Interpolation, ...] = ("linear", "smoothstep")

# Reading `offsets` waits for the GPU, so each tensor is read once, and again if it changes.
_known_offsets = WeakIdKeyDictionary()


def grid_arguments(
    offsets: Tensor,
    dim: int,
    features: int,
    log2_growth: float,
    base_resolution: int,
    gridtype: int,
    align_corners: bool,
    interpolation: int,
) -> tuple[list[int], list[float]]:
    """The `levels` and `scales` of the native operators."""
    version = None if offsets.is_inference() else offsets._version
    known = _known_offsets.get(offsets)
    if known is None or version is None or known[0] != version:
        known = _known_offsets[offsets] = version, tuple(offsets.tolist())
    settings = log2_growth, base_resolution, gridtype, align_corners, interpolation
    return _arguments(known[1], dim, features, *settings)


@functools.lru_cache(maxsize=256)
def _arguments(
    offsets: tuple[int, ...],
    dim: int,
    features: int,
    log2_growth: float,
    base_resolution: int,
    gridtype: int,
    align_corners: bool,
    interpolation: int,
) -> tuple[list[int], list[float]]:
    check_range("the input's width", dim, 1, 5)
    check_range("the count of levels", len(offsets) - 1, 1, 64)
    check_range("log2 of the finest scale", log2_growth * (len(offsets) - 2), -30, 30)
    check_choice("gridtype", gridtype, (0, 1))
    check_choice("interpolation", interpolation, (0, 1))
    scales = level_scales(len(offsets) - 1, base_resolution, log2_growth)
    kinds = GRID_TYPES[gridtype], INTERPOLATIONS[interpolation]
    layout = layout_from_offsets(dim, features, scales, offsets, *kinds, align_corners, "torch-ngp")
    return layout.arguments()
