"""Stands in for torch-ngp's compiled grid encoder. Results go into the caller's tensors."""

import torch
from torch import Tensor

from raygrid._core.checks import working_dtype
from raygrid._core.native import ops
from raygrid.compat.torch_ngp.extension import (
    check_count,
    extension_function,
    fill,
    leading,
    no_such_function,
)
from raygrid.compat.torch_ngp.layouts import grid_arguments
from raygrid.encoding import _grid_ops

__getattr__ = no_such_function


def _positions(inputs: Tensor, embeddings: Tensor, count: int) -> Tensor:
    return leading("inputs", inputs, count).to(working_dtype(embeddings))


@extension_function
def grid_encode_forward(
    inputs: Tensor,
    embeddings: Tensor,
    offsets: Tensor,
    outputs: Tensor,
    B: int,
    D: int,
    C: int,
    L: int,
    S: float,
    H: int,
    dy_dx: Tensor | None,
    gridtype: int,
    align_corners: bool,
    interp: int,
) -> None:
    grid = grid_arguments(offsets, D, C, S, H, gridtype, align_corners, interp)
    x, dtype = _positions(inputs, embeddings, B), embeddings.dtype
    fill("outputs", outputs, ops.grid_gather(x, embeddings, None, *grid, True, dtype))
    if dy_dx is not None:
        axes = torch.eye(D, dtype=x.dtype, device=x.device)
        check_count("dy_dx", dy_dx, B * L * D * C)
        for axis, slopes in zip(axes, dy_dx.view(B, L, D, C).unbind(2), strict=True):
            slopes.copy_(ops.grid_gather(x, embeddings, axis.expand_as(x), *grid, False, dtype))


@extension_function
def grid_encode_backward(
    grad: Tensor,
    inputs: Tensor,
    embeddings: Tensor,
    offsets: Tensor,
    grad_embeddings: Tensor,
    B: int,
    D: int,
    C: int,
    L: int,
    S: float,
    H: int,
    dy_dx: Tensor | None,
    grad_inputs: Tensor | None,
    gridtype: int,
    align_corners: bool,
    interp: int,
) -> None:
    grid = *grid_arguments(offsets, D, C, S, H, gridtype, align_corners, interp), True
    x, grad = _positions(inputs, embeddings, B), grad.reshape(L, B, C)
    grad_embeddings += _grid_ops.scatter(x, grad, None, grid, grad_embeddings)
    if grad_inputs is not None:
        by_positions = ops.grid_position_gradient(x, embeddings, grad, None, *grid)
        fill("grad_inputs", grad_inputs, by_positions)


@extension_function
def grad_total_variation(
    inputs: Tensor,
    embeddings: Tensor,
    grad: Tensor,
    offsets: Tensor,
    weight: float,
    B: int,
    D: int,
    C: int,
    L: int,
    S: float,
    H: int,
    gridtype: int,
    align_corners: bool,
) -> None:
    grid = grid_arguments(offsets, D, C, S, H, gridtype, align_corners, 0)
    x = _positions(inputs, embeddings, B)
    grad += _grid_ops.total_variation_gradient(x, embeddings, grid, weight)
