"""Fits a gain to each colour channel of each photo. A field would otherwise explain a change of
exposure or white balance with a tinted floater before the camera."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid._core.structs import Structs
from raygrid.nerf.runtime.ranks import Ranks

_SUMS = "slope", "curvature"
EXPOSURE_MEMBERS = "gain", *_SUMS


class Exposures:
    """All ranks hold the same `table` of all photos. Steps use `own`, whose rows are `own_rows`."""

    def __init__(
        self, count: int, own_rows: Sequence[int], device: torch.device, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        self.own_rows = torch.tensor(own_rows, device=device)
        self.table = Structs.of("PhotoExposure", device, count, gain=1)
        self.own = self.table.rows(self.own_rows) if ranks.joined else self.table

    def share_out(self) -> None:
        """Follows a change to `table`."""
        if self._ranks.joined:
            self.own.data.copy_(self.table.data[self.own_rows])

    def refit(self, learning_rate: Tensor, scale: float) -> None:
        """Takes `learning_rate * scale` of a Gauss-Newton step, and empties the sums."""
        if self._ranks.joined:
            own = torch.stack([self.own[name] for name in _SUMS], 1)
            pooled = own.new_zeros(len(self.table), 2, 3).index_copy_(0, self.own_rows, own)
            self._ranks.reduce_sum(pooled)
            for name, sums in zip(_SUMS, pooled.unbind(1), strict=True):
                self.table[name].copy_(sums)
        ops.field_refit_exposures(
            exposures=self.table.data, learning_rate=learning_rate, scale=scale
        )
        self.share_out()
