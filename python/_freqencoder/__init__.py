"""Stands in for torch-ngp's compiled frequency encoder. Results go into the caller's tensors."""

from torch import Tensor

from raygrid._core.checks import working_dtype
from raygrid._core.native import ops
from raygrid.compat.torch_ngp.extension import extension_function, fill, leading, no_such_function
from raygrid.encoding.functions import frequency_encode

__getattr__ = no_such_function


@extension_function
def freq_encode_forward(
    inputs: Tensor, B: int, D: int, degree: int, C: int, outputs: Tensor
) -> None:
    fill("outputs", outputs, frequency_encode(leading("inputs", inputs, B), degree))


@extension_function
def freq_encode_backward(
    grad: Tensor, outputs: Tensor, B: int, D: int, degree: int, C: int, grad_inputs: Tensor
) -> None:
    real = working_dtype(outputs)
    inputs = leading("outputs", outputs, B)[:, :D].to(real)  # An encoding begins with its input.
    by_inputs = ops.row_map(inputs, grad.to(real), None, "frequency_encode", [degree], C)
    fill("grad_inputs", grad_inputs, by_inputs)
