"""The multiresolution hash grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raygrid._core.checks import (
    as_matrix,
    autocast_dtype,
    broadcast_batches,
    check_range,
    check_rows,
    check_same_device,
    working_dtype,
)
from raygrid._core.native import ops, refuse_forward_mode
from raygrid.encoding._grid_ops import total_variation_gradient
from raygrid.encoding.grid_layout import Convention, GridType, Interpolation, plan_layout


class HashGrid(nn.Module):
    """Learned features on grids from `base_resolution` to `max_resolution`, interpolated.

    Maps [..., dim] in [0, 1] to [..., levels * features], level by level. A position outside, or
    NaN, gives zeros and no gradient. The result has the table's dtype, or autocast's.

    Args:
        dim: 1 to 5.
        features: 1, 2, 4 or 8 a level.
        log2_table_size: a level has at most this many rows, as a power of two.
        grid_type: what a level with more vertices does: "hash", repeat as "tiled", or, with
            "dense", take as many rows as it needs.
        align_corners: puts vertices at 0 and, where a level's scale is whole, at 1.
        per_level_scale: the growth from level to level, in place of `max_resolution`.
        convention: "torch-ngp" and "tiny-cuda-nn" index as those do, faults included, so that
            their tables keep their meaning.

    >>> HashGrid(dim=2, levels=4, log2_table_size=10)(torch.rand(5, 2)).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        dim: int = 3,
        levels: int = 16,
        features: int = 2,
        log2_table_size: int = 19,
        base_resolution: int = 16,
        max_resolution: int = 2048,
        *,
        grid_type: GridType = "hash",
        interpolation: Interpolation = "linear",
        align_corners: bool = False,
        per_level_scale: float | None = None,
        convention: Convention = "raygrid",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if per_level_scale is None:
            check_range("base_resolution", base_resolution, 1, 2**30)
            check_range("max_resolution", max_resolution, base_resolution * (levels > 1), 2**30)
            per_level_scale = growth_between(base_resolution, max_resolution, levels)
        check_range("per_level_scale", per_level_scale, 1, 2**30)
        self.layout = plan_layout(
            dim=dim,
            levels=levels,
            features=features,
            log2_table_size=log2_table_size,
            base_resolution=base_resolution,
            growth=per_level_scale,
            grid_type=grid_type,
            interpolation=interpolation,
            align_corners=align_corners,
            convention=convention,
        )
        self.dim, self.levels, self.features = dim, levels, features
        self.out_features = levels * features
        # The operators' arguments for each count of active levels.
        self._arguments = [
            replace(self.layout, levels=self.layout.levels[: count + 1]).arguments()
            for count in range(levels)
        ]
        table = torch.empty(self.layout.rows, features, device=device, dtype=dtype)
        self.table = nn.Parameter(table)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.table, -1e-4, 1e-4)

    def forward(
        self,
        x: Tensor,
        level_mask: Tensor | Sequence[float] | None = None,
        active_levels: int | None = None,
    ) -> Tensor:
        """For coarse-to-fine training, `level_mask` [..., levels] scales each level's features,
        and levels from `active_levels` on are zero and cost nothing."""
        active = self.levels if active_levels is None else active_levels
        check_range("active_levels", active, 1, self.levels)
        dtype = autocast_dtype(self.table) or self.table.dtype
        positions = self._positions(x)
        encoded: Tensor = ops.grid_gather(
            positions, self.table, None, *self._arguments[active - 1], False, dtype
        )
        if active < self.levels:
            encoded = nn.functional.pad(encoded, (0, 0, 0, self.levels - active))
        if level_mask is not None:
            mask = torch.as_tensor(level_mask, dtype=dtype, device=x.device)
            check_rows("level_mask", mask, self.levels)
            broadcast_batches(x=x, level_mask=mask)
            encoded = encoded.view(*x.shape[:-1], self.levels, self.features) * mask[..., None]
        return encoded.view(*x.shape[:-1], self.out_features)

    @torch.no_grad()
    def add_total_variation_gradient(self, weight: float, x: Tensor | int = 1_000_000) -> None:
        """Adds to `table.grad` a gradient that draws vertices towards their neighbours.

        It acts on one vertex of each level at each position `x`, or at that many random ones. For
        each it is the gradient of `weight / (2 * dim)` times the norm of the differences to the
        neighbours, which are held fixed. With a gradient scaler, call it after unscaling.
        """
        if isinstance(x, int):
            x = torch.rand(x, self.dim, device=self.table.device)
        gradient = total_variation_gradient(
            self._positions(x), self.table, self._arguments[-1], weight
        )
        self.table.grad = gradient if self.table.grad is None else self.table.grad.add_(gradient)

    @classmethod
    def from_torch_ngp(cls, embeddings: Tensor, **arguments: Any) -> "HashGrid":
        """The grid that a torch-ngp `GridEncoder(**arguments)` with these embeddings computes.

        Positions here are in [0, 1]: pass `(x + bound) / (2 * bound)`.
        """
        names = {
            "input_dim": "dim",
            "num_levels": "levels",
            "level_dim": "features",
            "log2_hashmap_size": "log2_table_size",
            "desired_resolution": "max_resolution",
            "gridtype": "grid_type",
        }
        renamed = {names.get(k, k): v for k, v in arguments.items() if v is not None}
        growth = None if "max_resolution" in renamed else renamed.get("per_level_scale", 2)
        renamed |= {"per_level_scale": growth, "convention": "torch-ngp"}
        return cls(**renamed)._holding("embeddings", embeddings)

    @classmethod
    def from_tiny_cuda_nn(cls, params: Tensor, dim: int, config: Mapping[str, Any]) -> "HashGrid":
        """The grid that tiny-cuda-nn's `Encoding(dim, config)` with these flat params computes."""
        implied = {"TiledGrid": "Tiled", "DenseGrid": "Dense"}.get(config.get("otype", ""), "Hash")
        if config.get("hash", "CoherentPrime").lower() != "coherentprime":
            raise ValueError(f"config's hash must be CoherentPrime, not {config['hash']}")
        features = config.get("n_features_per_level", 2)
        total = config.get("n_features", config.get("n_grid_features", 16 * features))
        if "per_level_scale" not in config and config.get("type", implied).lower() == "dense":
            raise ValueError("config must state per_level_scale for a dense grid")
        return cls(
            dim,
            config.get("n_levels", total // features),
            features,
            config.get("log2_hashmap_size", 19),
            config.get("base_resolution", 16),
            grid_type=config.get("type", implied).lower(),
            interpolation=config.get("interpolation", "Linear").lower(),
            per_level_scale=config.get("per_level_scale", 2.0),
            convention="tiny-cuda-nn",
        )._holding("params", params)

    def _holding(self, name: str, values: Tensor) -> "HashGrid":
        if values.numel() != self.table.numel():
            raise ValueError(
                f"{name} has {values.numel()} values, but this configuration has "
                f"{self.table.numel()}"
            )
        self.table = nn.Parameter(values.detach().reshape(self.table.shape).clone())
        return self

    def _positions(self, x: Tensor) -> Tensor:
        check_rows("x", x, self.dim)
        check_same_device(x=x, table=self.table)
        refuse_forward_mode(x, self.table)
        return as_matrix(x).to(working_dtype(self.table))

    def extra_repr(self) -> str:
        sizes = f"dim={self.dim}, levels={self.levels}, features={self.features}"
        return f"{sizes}, rows={self.layout.rows}"


def growth_between(base_resolution: float, max_resolution: float, levels: int) -> float:
    """The factor from one level's resolution to the next's."""
    if levels <= 1:
        return 1.0
    return float(2.0 ** (math.log2(max_resolution / base_resolution) / (levels - 1)))
