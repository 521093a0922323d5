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

    Ray `i` of the flattened batch owns samples `offsets[i]` to `offsets[i + 1]`. With a fixed
    capacity, the slots after `offsets[-1]` have zero length and count for nothing.
    """

    ray_index: Tensor
    t_start: Tensor
    t_end: Tensor
    offsets: Tensor
    dropped: Tensor
    """One flag a ray, in the batch's shape: it had samples, and they did not fit the capacity.
    Leave such rays out of a loss."""

    @classmethod
    def from_ray_index(
        cls, ray_index: Tensor, t_start: Tensor, t_end: Tensor, rays: int | tuple[int, ...]
    ) -> "Samples":
        """Packs samples made elsewhere. `ray_index` must be sorted and below the count of `rays`,
        which is checked on the CPU; on CUDA, samples out of range count for nothing."""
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
        offsets = torch.searchsorted(index, torch.arange(count + 1, device=index.device))
        index = index.clamp(0, max(count - 1, 0))
        return cls(index, t_start, t_end, offsets, index.new_zeros(batch, dtype=torch.bool))

    def __len__(self) -> int:
        return self.ray_index.shape[0]

    @property
    def batch_shape(self) -> torch.Size:
        return self.dropped.shape

    @property
    def t_middle(self) -> Tensor:
        return (self.t_start + self.t_end) / 2

    def per_sample(self, per_ray: Tensor) -> Tensor:
        """Repeats each ray's row, [*batch_shape, C], for its samples: [samples, C]."""
        batch = self.batch_shape
        sizes = zip(per_ray.shape[-2::-1], batch[::-1], strict=False)
        if not 0 < per_ray.dim() <= len(batch) + 1 or any(n not in (1, m) for n, m in sizes):
            found = list(per_ray.shape)
            raise ValueError(f"per_ray has shape {found}, but the samples' rays have {list(batch)}")
        rows = as_matrix(per_ray.expand(*batch, per_ray.shape[-1]))
        return rows.index_select(0, self.ray_index)

    def positions(self, origins: Tensor, directions: Tensor) -> Tensor:
        """The segments' midpoints [samples, 3], with gradients to the rays."""
        origins, directions = broadcast_rays(origins, directions)
        return self.per_sample(origins) + self.per_sample(directions) * self.t_middle[:, None]

    def select(self, keep: Tensor, fixed_capacity: bool = False) -> "Samples":
        """The samples for which `keep` is true. With `fixed_capacity` the length stays as it is,
        and nothing waits for the GPU."""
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
