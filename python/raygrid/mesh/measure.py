"""The continuous half of a query: the geometry of what was found.

Without gradients, one kernel reads the corners and writes the fields. With them, PyTorch gathers
the corners, and the same native function runs as a row map.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from raygrid._core.checks import working_dtype
from raygrid._core.native import has_tangent, ops
from raygrid._core.row_map import row_map
from raygrid.mesh.bvh import SceneBvh
from raygrid.mesh.cache import BvhCache
from raygrid.mesh.layout import EDGES, FACES, Located
from raygrid.mesh.rows import Rows
from raygrid.mesh.search import detached, locate


class Measure(NamedTuple):
    """A native Measure, and the sizes of its outputs."""

    number: int
    kind: int
    fields: dict[str, int]


_ON_FACE = {"position": 3, "normal": 3, "barycentric": 3}
_ON_EDGE = {"distance": 1, "position": 3, "fraction": 1}
HIT = Measure(0, FACES, {"t": 1} | _ON_FACE | {"direction": 3})
FACE = Measure(1, FACES, {"distance": 1} | _ON_FACE)
EDGE = Measure(2, EDGES, _ON_EDGE)
RAY_TO_EDGE = Measure(3, EDGES, _ON_EDGE | {"t": 1, "ray_position": 3})


def wants_gradients(cache: BvhCache, rows: Rows) -> bool:
    tensors = [t for t in (*cache.shapes.tensors(), *rows[:4]) if isinstance(t, Tensor)]
    return (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)) or has_tangent(
        *tensors
    )


def result_dtype(cache: BvhCache, rows: Rows) -> torch.dtype:
    return working_dtype(rows.first, *cache.shapes.tensors())


def measure(
    cache: BvhCache,
    bvh: SceneBvh | None,
    how: Measure,
    rows: Rows,
    ids: Tensor,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    """The wanted fields, each [rows, width] or [rows, width, 3]. Beside the measure's own there are
    "shape" and "boundary"."""
    dtype = result_dtype(cache, rows)
    first, second = (None if t is None else t.to(dtype) for t in rows[:2])
    assert first is not None
    rows = Rows(first, second, each_high=rows.each_high, high=rows.high)
    if bvh is not None and not wants_gradients(cache, rows):
        return _in_one_kernel(bvh, how, rows, ids, wanted)
    located = locate(cache, how.kind, ids)
    corners = corners_of(*cache.shapes.joined(ids.device), located, dtype)
    fields = _as_row_maps(how, rows, corners, ids >= 0)
    fields |= {"shape": located.shape, "boundary": located.boundary}
    return {name: fields[name] for name in wanted}


def _in_one_kernel(
    bvh: SceneBvh, how: Measure, rows: Rows, ids: Tensor, wanted: Collection[str]
) -> dict[str, Tensor]:
    sizes = [size if name in wanted else -size for name, size in how.fields.items()]
    query = detached(rows.first, rows.second, rows.each_high, rows.high)
    values, shapes = ops.mesh_measure(
        *bvh.geometry(), how.number, ids, *query, sizes, "shape" in wanted
    )
    fields, start = {}, 0
    for name, size in how.fields.items():
        if name in wanted:
            field = values[start : (start := start + size * ids.numel())]
            fields[name] = field.view(ids.shape if size == 1 else (*ids.shape, size))
    if "shape" in wanted:
        fields["shape"] = shapes
    if bvh.layout.boundary is not None:
        fields["boundary"] = bvh.layout.boundary[bvh.layout.rows_of(ids, shapes)]
    return fields


def with_value(measured: Tensor, value: Tensor) -> Tensor:
    """`value`, with the derivatives of `measured`, which differs from it only by rounding."""
    return value + (measured - measured.detach()).where(value < math.inf, 0)


def at_corners(values: Tensor, located: Located) -> Tensor:
    """Values [vertices, ...] to [*ids, corners, ...]."""
    if values.shape[0] == 0:
        values = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    found = values.index_select(0, located.corners.flatten())
    return found.view(*located.corners.shape, *values.shape[1:])


def corners_of(
    vertices: Tensor, transforms: Tensor | None, located: Located, dtype: torch.dtype
) -> Tensor:
    """[*ids, 3 * corners], in the world."""
    points = at_corners(vertices, located)
    if transforms is not None:
        # In float64, since a transform may cancel most of a vertex.
        identity = torch.eye(3, 4, dtype=torch.float64, device=points.device)
        table = torch.cat([identity[None], transforms.double()])
        maps = table.index_select(0, located.transform.flatten() + 1)
        maps = maps.view(*located.transform.shape, 1, 3, 4)
        # Summed in the kernel's order. A matrix product would also be open to autocast and TF32.
        x, y, z = (maps[..., :3] * points[..., None, :]).unbind(-1)
        points = x + y + z + maps[..., 3]
    return points.flatten(-2).to(dtype)


def apply_measure(how: Measure, inputs: Tensor, found: Tensor) -> dict[str, Tensor]:
    """Rows that found nothing may hold anything, and get no gradient."""
    sizes = list(how.fields.values())
    outputs = row_map("mesh_measure", inputs.where(found[..., None], 0), sum(sizes), how.number)
    fields = {}
    for place, (name, field) in enumerate(zip(how.fields, outputs.split(sizes, -1), strict=True)):
        fields[name] = field.where(found[..., None], 0 if place else math.inf).squeeze(-1)
    return fields


def _as_row_maps(how: Measure, rows: Rows, corners: Tensor, found: Tensor) -> dict[str, Tensor]:
    query = [t for t in (rows.first, rows.second) if t is not None]
    if how.number == HIT.number:
        legs = []
        for leg in range(corners.shape[1]):
            legs.append(apply_measure(how, torch.cat([*query, corners[:, leg]], 1), found[:, leg]))
            query = [legs[-1]["position"], legs[-1]["direction"]]
        return {name: torch.stack([leg[name] for leg in legs], 1) for name in how.fields}
    if how.number == RAY_TO_EDGE.number:
        high = (
            rows.first.new_full((rows.first.shape[0],), rows.high)
            if rows.each_high is None
            else rows.each_high
        )
        query.append(high[:, None].to(corners.dtype))
    repeated = [t[:, None].expand(-1, corners.shape[1], -1) for t in query]
    return apply_measure(how, torch.cat([*repeated, corners], 2), found)
