"""Stands in for torch-ngp's compiled harmonics encoder. Results go into the caller's tensors."""

import torch
from torch import Tensor

from raygrid._core.checks import working_dtype
from raygrid._core.native import ops
from raygrid.compat.torch_ngp.extension import extension_function, fill, leading, no_such_function

__getattr__ = no_such_function


def _harmonics(x: Tensor, degree: int, gradient: Tensor | None, tangent: Tensor | None) -> Tensor:
    x = x.to(working_dtype(x))
    gradient = None if gradient is None else gradient.to(x.dtype)
    tangent = None if tangent is None else tangent.to(x.dtype).expand_as(x)
    result: Tensor = ops.row_map(x, gradient, tangent, "spherical_harmonics", [degree], degree**2)
    return result


@extension_function
def sh_encode_forward(
    inputs: Tensor, outputs: Tensor, B: int, D: int, degree: int, dy_dx: Tensor | None
) -> None:
    x = leading("inputs", inputs, B)
    fill("outputs", outputs, _harmonics(x, degree, None, None))
    if dy_dx is not None:
        slopes = [_harmonics(x, degree, None, axis) for axis in torch.eye(3, device=x.device)]
        fill("dy_dx", dy_dx, torch.stack(slopes, 1))


@extension_function
def sh_encode_backward(
    grad: Tensor, inputs: Tensor, B: int, D: int, degree: int, dy_dx: Tensor, grad_inputs: Tensor
) -> None:
    grad_inputs += _harmonics(leading("inputs", inputs, B), degree, grad, None)
