"""The feature pyramids of QuadTree attention, and their masks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from raygrid._core.checks import check_same_device


def _halved(x: Tensor) -> Tensor:
    # Pooling refuses a map with no cells.
    return avg_pool2d(x, 2, ceil_mode=True) if x.numel() else x[:, :, ::2, ::2]


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Maps [B, C, height, width] with zeros in their invalid cells, whatever those held."""
    return x if mask is None else x.where(mask[:, None], 0)


def pooled(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the valid cells of each 2 x 2."""
    if mask is None:
        return _halved(x)
    return _halved(masked(x, mask)) / _halved(mask[:, None].to(x.dtype)).clamp_min(0.25)


def mask_pyramid(
    name: str, mask: Tensor | None, finest: Tensor, levels: int
) -> list[Tensor | None]:
    """The mask of each level, the finest first. A cell is valid if any of its children is."""
    if mask is None:
        return [None] * levels
    masks = [_as_mask(name, mask, finest)]
    while len(masks) < levels:
        masks.append(_halved(masks[-1][:, None].float())[:, 0] > 0)
    return [*masks]


def _as_mask(name: str, mask: Tensor, finest: Tensor) -> Tensor:
    batches, _, height, width = finest.shape
    if not isinstance(mask, Tensor) or mask.shape not in (
        (batches, height, width),
        (batches, height * width),
    ):
        given = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"{name} must have shape {[batches, height, width]} or be that flattened, not {given}"
        )
    check_same_device(**{"queries": finest, name: mask})
    return mask.reshape(batches, height, width).bool()


def completed(name: str, maps: Sequence[Tensor], masks: Sequence[Tensor | None]) -> list[Tensor]:
    """Gives a level that was rounded down the row or column it lacks, from the level before."""
    whole = [maps[0]]
    for level, own in enumerate(maps[1:], 1):
        sides = zip(own.shape[2:], maps[level - 1].shape[2:], whole[-1].shape[2:], strict=True)
        if not all(given // 2 <= side <= (full + 1) // 2 for side, given, full in sides):
            raise ValueError(
                f"{name}[{level}] must be half the size of {name}[{level - 1}], which is "
                f"{list(maps[level - 1].shape[2:])}, but is {list(own.shape[2:])}"
            )
        height, width = own.shape[2:]
        if 2 * height < whole[-1].shape[2] or 2 * width < whole[-1].shape[3]:
            fill = pooled(whole[-1], masks[level - 1])
            own = torch.cat(
                [torch.cat([own, fill[:, :, :height, width:]], 3), fill[:, :, height:]], 2
            )
        whole.append(own)
    return whole
