"""Fits a gain to each colour channel of each photo. A field would otherwise explain a change of
exposure or white balance with a tinted floater before the camera."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid.nerf.runtime.ranks import Ranks

EXPOSURE_WORDS = 9
"""The native PhotoExposure: three gains, three slopes and three curvatures."""
# Twice what a fit can give.
_LARGEST_LOG_GAIN = 4.0


def are_sound(table: Tensor) -> bool:
    gains_hold = (table[:, :3].log().abs() < _LARGEST_LOG_GAIN).all()
    return bool(gains_hold and table.isfinite().all() and (table[:, 6:] >= 0).all())


class Exposures:
    """All ranks hold the same `table` of all photos. Steps use `own`, whose rows are `own_rows`."""

    def __init__(
        self, count: int, own_rows: Sequence[int], device: torch.device, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        self._own_rows = torch.tensor(own_rows, device=device)
        self.table = torch.zeros(count, EXPOSURE_WORDS, device=device)
        self.table[:, :3] = 1
        self.own = self.table[self._own_rows] if ranks.joined else self.table

    def share_out(self) -> None:
        """Follows a change to `table`."""
        if self._ranks.joined:
            self.own.copy_(self.table[self._own_rows])

    def refit(self, learning_rate: Tensor, scale: float) -> None:
        """Takes `learning_rate * scale` of a Gauss-Newton step, and empties the sums."""
        if self._ranks.joined:
            sums = self.table[:, 3:]
            pooled = sums.new_zeros(sums.shape).index_copy_(0, self._own_rows, self.own[:, 3:])
            self._ranks.add_up(pooled)
            sums.copy_(pooled)
        ops.field_refit_exposures(self.table, learning_rate, scale)
        self.share_out()
