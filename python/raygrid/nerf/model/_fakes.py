"""Shapes of the field's native operators, for tracing."""

from typing import Any

from torch import Tensor

from raygrid._core.native import fake, ops

for _name in ("field_gradients", "field_decay", "field_refit_exposures", "field_refresh_occupancy"):
    fake(_name)(lambda *_: None)


@fake("field_render")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    names = (argument.name for argument in ops.field_render.default._schema.arguments)
    named = dict(zip(names, arguments, strict=False))
    size = named["rows"], named["width"]
    return tuple(named["parameters"].new_empty(shape) for shape in ((*size, 3), size, size))
