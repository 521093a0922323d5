"""Shapes of the field's native operators, for tracing."""

from typing import Any

from torch import Tensor

from raygrid._core.native import fake

for _name in (
    "field_gradients",
    "field_draw_rays",
    "field_trace_rays",
    "field_finish_step",
    "field_add_to_calibration",
    "field_decay",
    "field_refit_exposures",
    "field_refresh_occupancy",
):
    fake(_name)(lambda **_: None)


@fake("field_render")
def _(*, table: Tensor, rows: int, width: int, **_: Any) -> tuple[Tensor, ...]:
    return tuple(table.new_empty(size) for size in ((rows, width, 3), (rows, width), (rows, width)))
