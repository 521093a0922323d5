"""Fits a gain to each colour channel of each photo. A field would otherwise explain a change of
exposure or white balance with a tinted floater before the camera."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raygrid.nerf.ranks import Ranks

EXPOSURE_WORDS = 9
"""The native PhotoExposure: three gains, three slopes and three curvatures."""
# Gains and the field's colours could trade places slowly, across photos that overlap little. These
# draw each log gain to zero, in proportion and by a fixed amount, so that equal photos stay equal.
_SHRINKAGE, _DEAD_ZONE = 0.02, 0.004
_LONGEST_STEP, _LARGEST_LOG_GAIN = 0.5, 2.0
# The field takes the photos' mean exposure. A black photo counts in that mean as this far off.
_USUAL_LOG_GAIN = 0.3


def are_sound(table: Tensor) -> bool:
    gains_hold = (table[:, :3].log().abs() < 2 * _LARGEST_LOG_GAIN).all()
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

    def refit(self, rate: Tensor) -> None:
        """Takes this share of a Gauss-Newton step, and empties the sums. Never waits for a GPU."""
        gains, sums = self.table[:, :3], self.table[:, 3:]
        if self._ranks.joined:
            pooled = sums.new_zeros(sums.shape).index_copy_(0, self._own_rows, self.own[:, 3:])
            self._ranks.add_up(pooled)
            sums.copy_(pooled)
        slope, curvature = sums.split(3, 1)
        logs = gains.log()
        # A photo that has had few rays, or only dark ones, moves little.
        step = (slope / (curvature + 1)).clamp_(-_LONGEST_STEP, _LONGEST_STEP)
        logs.addcmul_(step.add_(logs, alpha=_SHRINKAGE), rate, value=-1)
        zone = rate * _DEAD_ZONE
        logs -= logs.clamp(-zone, zone)
        logs -= logs.clamp(-_USUAL_LOG_GAIN, _USUAL_LOG_GAIN).mean(0)
        torch.exp(logs.clamp_(-_LARGEST_LOG_GAIN, _LARGEST_LOG_GAIN), out=gains)
        sums.zero_()
        self.share_out()
