"""What the four stand-ins for torch-ngp's compiled modules share."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from raygrid._core.checks import check_same_device

_OTHER_FORK = (
    "raygrid stands in for torch-ngp's extension. A fork such as stable-dreamfusion uses the same "
    "name with other arguments and another table layout, and must build and import its own."
)


def _fits(value: object, annotation: Any) -> bool:
    if annotation in (int, float, bool):
        # The real extension also takes a tensor of one element for a number.
        is_scalar = isinstance(value, Tensor) and value.dim() == 0
        return is_scalar or isinstance(value, numbers.Real)
    return isinstance(value, annotation)


def extension_function(function: Callable[..., None]) -> Callable[..., None]:
    """Checks the count, kinds and devices of the positional arguments, and records no gradients."""
    parameters = list(inspect.signature(function).parameters.values())

    @functools.wraps(function)
    def checked(*arguments: Any) -> None:
        pairs = list(zip(parameters, arguments, strict=False))
        if len(arguments) != len(parameters) or not all(_fits(a, p.annotation) for p, a in pairs):
            names = ", ".join(parameter.name for parameter in parameters)
            raise TypeError(f"expected {function.__name__}({names}). {_OTHER_FORK}")
        plain = [p.annotation(a) if p.annotation in (int, float, bool) else a for p, a in pairs]
        named = zip(parameters, plain, strict=True)
        check_same_device(**{p.name: a for p, a in named if isinstance(a, Tensor)})
        with torch.no_grad():
            function(*plain)

    return checked


def no_such_function(name: str) -> NoReturn:
    raise AttributeError(f"there is no {name}. {_OTHER_FORK}")


def check_count(name: str, target: Tensor, count: int) -> None:
    if target.numel() != count:
        raise ValueError(f"{name} must have {count} elements, not {target.numel()}")


def fill(name: str, target: Tensor, values: Tensor) -> None:
    """Writes a result into the caller's tensor, whose shape may group the elements otherwise."""
    check_count(name, target, values.numel())
    target.copy_(values.reshape(target.shape))


def leading(name: str, tensor: Tensor, count: int) -> Tensor:
    """The first `count` rows."""
    if not 0 <= count <= tensor.shape[0]:
        raise ValueError(f"{name} has {tensor.shape[0]} rows, but {count} are asked for")
    return tensor if count == tensor.shape[0] else tensor[:count]
