"""torch-ngp's encoder modules, for Instant NGP (Müller et al., "Instant Neural Graphics Primitives
with a Multiresolution Hash Encoding", 2022)."""

import math

import torch
from torch import Tensor, nn

from raygrid._core.checks import (
    as_matrix,
    autocast_dtype,
    check_choice,
    check_range,
    check_rows,
    working_dtype,
)
from raygrid._core.native import ops, refuse_forward_mode
from raygrid.compat.torch_ngp.layouts import GRID_TYPES, INTERPOLATIONS, grid_arguments
from raygrid.encoding._grid_ops import total_variation_gradient
from raygrid.encoding.functions import frequency_encode, spherical_harmonics, truncated_exp
from raygrid.encoding.grid_layout import GridType, Interpolation, plan_layout
from raygrid.encoding.hash_grid import growth_between


def trunc_exp(x: Tensor) -> Tensor:
    """`truncated_exp` with its default limit.

    Args:
        x: a tensor of any shape.
    """
    return truncated_exp(x)


def grid_encode(
    inputs: Tensor,
    embeddings: Tensor,
    offsets: Tensor,
    per_level_scale: float,
    base_resolution: int,
    calc_grad_inputs: bool = False,
    gridtype: int = 0,
    align_corners: bool = False,
    interpolation: int = 0,
) -> Tensor:
    """The function behind `GridEncoder`.

    Args:
        inputs: `[B, D]` in [0, 1].
        embeddings: the table, `[rows, C]`.
        offsets: `[L + 1]`: each level's first row, and then the number of rows.
        per_level_scale: the growth in resolution from level to level.
        base_resolution: the coarsest level's resolution.
        calc_grad_inputs: whether `inputs` gets a gradient.
        gridtype: 0 for hashed, or 1 for tiled.
        align_corners: whether to put vertices on the edges of [0, 1].
        interpolation: 0 for linear, or 1 for smoothstep.

    Returns:
        `[B, L * C]`.
    """
    check_rows("inputs", inputs)
    refuse_forward_mode(inputs, embeddings)
    features = embeddings.shape[-1]
    settings = base_resolution, gridtype, bool(align_corners), interpolation
    grid = grid_arguments(
        offsets, inputs.shape[-1], features, math.log2(per_level_scale), *settings
    )
    halved = autocast_dtype(embeddings) is not None and features % 2 == 0
    positions = (inputs if calc_grad_inputs else inputs.detach()).to(working_dtype(embeddings))
    dtype = torch.float16 if halved else embeddings.dtype
    encoded: Tensor = ops.grid_gather(positions, embeddings, None, *grid, False, dtype)
    return encoded.flatten(1)


class GridEncoder(nn.Module):
    """A hash grid that indexes as torch-ngp's does, so that its checkpoints keep their meaning.

    Args:
        input_dim: the number of coordinates, 1 to 5.
        num_levels: the number of grids.
        level_dim: the features of each level: 1, 2, 4 or 8.
        per_level_scale: the growth in resolution from level to level.
        base_resolution: the coarsest level's resolution.
        log2_hashmap_size: a level has at most `2 ** log2_hashmap_size` rows.
        desired_resolution: the finest level's resolution, in place of `per_level_scale`.
        gridtype: "hash" or "tiled".
        align_corners: whether to put vertices on the edges of the box.
        interpolation: "linear" or "smoothstep".
    """

    offsets: Tensor

    def __init__(
        self,
        input_dim: int = 3,
        num_levels: int = 16,
        level_dim: int = 2,
        per_level_scale: float = 2,
        base_resolution: int = 16,
        log2_hashmap_size: int = 19,
        desired_resolution: float | None = None,
        gridtype: GridType = "hash",
        align_corners: bool = False,
        interpolation: Interpolation = "linear",
    ) -> None:
        super().__init__()
        check_choice("gridtype", gridtype, GRID_TYPES)
        if desired_resolution is not None:
            per_level_scale = growth_between(base_resolution, desired_resolution, num_levels)
        layout = plan_layout(
            dim=input_dim,
            levels=num_levels,
            features=level_dim,
            log2_table_size=log2_hashmap_size,
            base_resolution=base_resolution,
            growth=per_level_scale,
            grid_type=gridtype,
            interpolation=interpolation,
            align_corners=align_corners,
            convention="torch-ngp",
        )
        check_range("the table's rows", layout.rows, 1, 2**31 - 1)
        self.input_dim, self.num_levels, self.level_dim = input_dim, num_levels, level_dim
        self.per_level_scale, self.base_resolution = per_level_scale, base_resolution
        self.log2_hashmap_size, self.max_params = log2_hashmap_size, 2**log2_hashmap_size
        self.gridtype, self.gridtype_id = gridtype, GRID_TYPES.index(gridtype)
        self.interpolation, self.interp_id = interpolation, INTERPOLATIONS.index(interpolation)
        self.align_corners = align_corners
        self.output_dim, self.n_params = num_levels * level_dim, layout.rows * level_dim
        starts = [*(level.first_row for level in layout.levels), layout.rows]
        self.register_buffer("offsets", torch.tensor(starts, dtype=torch.int32))
        self.embeddings = nn.Parameter(torch.empty(layout.rows, level_dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Fills the table with uniform random numbers within ±1e-4."""
        nn.init.uniform_(self.embeddings, -1e-4, 1e-4)

    def forward(self, inputs: Tensor, bound: float = 1) -> Tensor:
        """Encodes positions as `[..., output_dim]`.

        Args:
            inputs: `[..., input_dim]`, within ±`bound`.
            bound: half the side of the box.
        """
        encoded = grid_encode(
            self._unit(inputs, bound),
            self.embeddings,
            self.offsets,
            self.per_level_scale,
            self.base_resolution,
            True,
            self.gridtype_id,
            self.align_corners,
            self.interp_id,
        )
        return encoded.view(*inputs.shape[:-1], self.output_dim)

    @torch.no_grad()
    def grad_total_variation(
        self, weight: float = 1e-7, inputs: Tensor | None = None, bound: float = 1, B: int = 1000000
    ) -> None:
        """Adds a total variation regulariser's gradient to `embeddings.grad`.

        Args:
            weight: the regulariser's weight.
            inputs: where it acts, `[..., input_dim]` within ±`bound`.
            bound: half the side of the box.
            B: the number of random positions to use without `inputs`.
        """
        table = self.embeddings
        if table.grad is None:
            raise ValueError("embeddings has no gradient yet: call this after backward()")
        if inputs is None:
            unit = torch.rand(B, self.input_dim, device=table.device)
        else:
            unit = self._unit(inputs, bound)
        sizes = self.input_dim, self.level_dim, math.log2(self.per_level_scale)
        settings = self.base_resolution, self.gridtype_id, bool(self.align_corners), 0
        grid = grid_arguments(self.offsets, *(sizes + settings))
        table.grad += total_variation_gradient(unit, table, grid, weight)

    def _unit(self, inputs: Tensor, bound: float) -> Tensor:
        check_rows("inputs", inputs, self.input_dim)
        return (as_matrix(inputs).to(working_dtype(inputs)) + bound) / (2 * bound)


class SHEncoder(nn.Module):
    """`spherical_harmonics` as a module.

    Args:
        input_dim: must be 3.
        degree: the number of bands, 1 to 8.
    """

    def __init__(self, input_dim: int = 3, degree: int = 4) -> None:
        super().__init__()
        check_choice("input_dim", input_dim, (3,))
        check_range("degree", degree, 1, 8)
        self.input_dim, self.degree, self.output_dim = input_dim, degree, degree**2

    def forward(self, inputs: Tensor, size: float = 1) -> Tensor:
        """Encodes directions as `[..., degree ** 2]`.

        Args:
            inputs: `[..., 3]`.
            size: divides the inputs first.
        """
        return spherical_harmonics(inputs if size == 1 else inputs / size, self.degree)


class FreqEncoder(nn.Module):
    """`frequency_encode` as a module.

    Args:
        input_dim: the number of coordinates.
        degree: the number of frequencies.
    """

    def __init__(self, input_dim: int = 3, degree: int = 4) -> None:
        super().__init__()
        self.input_dim, self.degree = input_dim, degree
        self.output_dim = input_dim * (1 + 2 * degree)

    def forward(self, inputs: Tensor, **kwargs: object) -> Tensor:
        """Encodes positions as `[..., output_dim]`.

        Args:
            inputs: `[..., input_dim]`.
            **kwargs: ignored, as in torch-ngp.
        """
        check_rows("inputs", inputs, self.input_dim)
        return frequency_encode(inputs, self.degree)
