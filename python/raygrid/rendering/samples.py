"""Samples along rays, packed by ray."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raygrid._core.checks import as_matrix, check_same_device
from raygrid.rendering.rays import broadcast_rays


@dataclass(frozen=True, eq=False)
class Samples:
    """Segments [t_start, t_end) of rays, ordered by ray and then by t.

    Args:
        ray_index: int64 `[samples]`: each sample's ray, counted through the flattened batch.
        t_start: `[samples]`.
        t_end: `[samples]`.
        offsets: int64 `[rays + 1]`. Ray i owns samples `offsets[i]` to `offsets[i + 1]`. With a
            fixed capacity, the slots after `offsets[-1]` have zero length and count for nothing.
        dropped: bool, in the batch's shape: the rays whose samples did not fit the capacity, or
            that were cut at 2^24 steps. Leave them out of a loss.

    Examples:
        >>> t = torch.tensor([1.0, 2, 5])
        >>> samples = Samples.from_ray_index(torch.tensor([0, 0, 2]), t, t + 1, rays=3)
        >>> samples.offsets, samples.t_middle
        (tensor([0, 2, 2, 3]), tensor([1.5000, 2.5000, 5.5000]))
    """

    ray_index: Tensor
    t_start: Tensor
    t_end: Tensor
    offsets: Tensor
    dropped: Tensor

    @classmethod
    def from_ray_index(
        cls, ray_index: Tensor, t_start: Tensor, t_end: Tensor, rays: int | tuple[int, ...]
    ) -> "Samples":
        """Packs samples made elsewhere.

        Args:
            ray_index: sorted integers `[samples]`, each below the number of rays. The CPU raises
                otherwise. On CUDA or when compiled, an unsorted index makes `t_end` NaN, and
                samples out of range count for nothing.
            t_start: `[samples]`.
            t_end: `[samples]`.
            rays: the number of rays, or the shape of their batch.
        """
        check_same_device(ray_index=ray_index, t_start=t_start, t_end=t_end)
        if ray_index.dim() != 1 or not ray_index.shape == t_start.shape == t_end.shape:
            raise ValueError("ray_index, t_start and t_end must be vectors of one length")
        if ray_index.is_floating_point():
            raise ValueError(f"ray_index must have an integer dtype, not {ray_index.dtype}")
        batch = (rays,) if isinstance(rays, int) else tuple(rays)
        count, index = math.prod(batch), ray_index.long().contiguous()
        checked = index.is_cpu and not torch.compiler.is_compiling() and len(index) > 0
        if checked and (index[0] < 0 or index[-1] >= count or (index.diff() < 0).any()):
            raise ValueError(f"ray_index must be sorted, and from 0 to {count - 1}")
        if not checked:
            t_end = t_end.where((index[1:] >= index[:-1]).all(), torch.nan)
        offsets = torch.searchsorted(index, torch.arange(count + 1, device=index.device))
        index = index.clamp(0, max(count - 1, 0))
        return cls(index, t_start, t_end, offsets, index.new_zeros(batch, dtype=torch.bool))

    def __len__(self) -> int:
        return self.ray_index.shape[0]

    @property
    def batch_shape(self) -> torch.Size:
        """The leading dimensions of the rays."""
        return self.dropped.shape

    @property
    def t_middle(self) -> Tensor:
        """The t of each segment's midpoint, `[samples]`."""
        return (self.t_start + self.t_end) / 2

    def per_sample(self, per_ray: Tensor) -> Tensor:
        """Repeats each ray's row for its samples.

        Args:
            per_ray: `[*batch_shape, C]`, or a shape that broadcasts to it.

        Returns:
            `[samples, C]`.
        """
        batch = self.batch_shape
        sizes = zip(per_ray.shape[-2::-1], batch[::-1], strict=False)
        if not 0 < per_ray.dim() <= len(batch) + 1 or any(n not in (1, m) for n, m in sizes):
            found = list(per_ray.shape)
            raise ValueError(f"per_ray has shape {found}, but the samples' rays have {list(batch)}")
        rows = as_matrix(per_ray.expand(*batch, per_ray.shape[-1]))
        return rows.index_select(0, self.ray_index)

    def positions(self, origins: Tensor, directions: Tensor) -> Tensor:
        """Finds the segments' midpoints, with gradients to the rays.

        Args:
            origins: `[*batch_shape, 3]`, or a shape that broadcasts to it.
            directions: likewise.

        Returns:
            `[samples, 3]`.
        """
        origins, directions = broadcast_rays(origins, directions)
        return self.per_sample(origins) + self.per_sample(directions) * self.t_middle[:, None]

    def select(self, keep: Tensor, fixed_capacity: bool = False) -> "Samples":
        """Keeps some of the samples.

        Args:
            keep: bool `[samples]`.
            fixed_capacity: whether the result keeps this length, so that nothing waits for the GPU.
        """
        if keep.dtype != torch.bool or keep.shape != self.ray_index.shape:
            raise ValueError(f"keep must be a bool tensor of shape {list(self.ray_index.shape)}")
        slots = torch.arange(keep.shape[0], device=keep.device)
        keep = keep & (slots < self.offsets[-1])
        kept_so_far = keep.cumsum(0)
        offsets = torch.nn.functional.pad(kept_so_far, (1, 0))[self.offsets]
        if not fixed_capacity:
            source = keep.nonzero()[:, 0]
            chosen = self.ray_index[source], self.t_start[source], self.t_end[source]
            return Samples(*chosen, offsets, self.dropped)
        source = torch.searchsorted(kept_so_far, slots + 1).clamp_max(keep.shape[0] - 1)
        filled = slots < offsets[-1]
        t_start, t_end = (torch.where(filled, t[source], 0) for t in (self.t_start, self.t_end))
        return Samples(self.ray_index[source], t_start, t_end, offsets, self.dropped)
