"""The discrete half of a query: which faces or edges. It has no gradient.

While a function is being compiled, these steps become opaque operators that find the scene's cache
by its handle. The BVHs are then built and refitted as the graph runs, not as it is traced.
"""

from typing import Any

import torch
from torch import Tensor

from raygrid._core.checks import working_dtype
from raygrid._core.native import fake, ops
from raygrid.mesh._operators import Query, search_results
from raygrid.mesh.bvh import SceneBvh
from raygrid.mesh.cache import BvhCache, cache_for
from raygrid.mesh.layout import EDGES, FACES, Located
from raygrid.mesh.rows import Rows

_library = torch.library.Library("raygrid", "FRAGMENT")


def opaque(schema: str, function: Any) -> None:
    _library.define(schema, tags=[torch.Tag.cudagraph_unsafe])
    _library.impl(schema.split("(", maxsplit=1)[0], function, "CompositeExplicitAutograd")


def detached(*values: Any) -> list[Any]:
    return [v.detach() if isinstance(v, Tensor) else v for v in values]


def kind_for(query: int) -> int:
    return EDGES if query >= Query.NEAREST_EDGES else FACES


def _result_dtype(rows: Rows, vertices: Tensor, transforms: Tensor | None) -> torch.dtype:
    return working_dtype(rows.first, vertices, vertices if transforms is None else transforms)


def search_bvh(bvh: SceneBvh, query: int, width: int, rows: Rows) -> tuple[Tensor, Tensor]:
    """Ids [rows, width], and for the first face on a ray its t.

    That t is in float32, unless there are limits: then it has the result's dtype, and obeys them.
    """
    optix = bvh.optix if query <= Query.REFLECTIONS else 0
    call = query, width, *detached(*rows)
    ids, t = ops.mesh_search.default(bvh.tree, bvh.blases, bvh.searchable, optix, *call)
    if query in (Query.FIRST_ON_RAY, Query.REFLECTIONS) and rows.has_limits():
        dtype = _result_dtype(rows, bvh.vertices, bvh.transforms)
        measured = query == Query.REFLECTIONS or dtype == torch.float64
        reported = t.new_empty(len(ids), dtype=dtype) if measured else t
        scene = bvh.tree, bvh.blases, *bvh.geometry()
        ops.mesh_enforce_limits.default(*scene, *call, measured, ids, reported)
        t = reported if query == Query.FIRST_ON_RAY else t
    return ids, t


def search(
    cache: BvhCache, query: Query, rows: Rows, width: int = 1
) -> tuple[Tensor, Tensor, SceneBvh | None]:
    """Also gives the BVH that was searched, unless compiling."""
    device = rows.first.device
    if torch.compiler.is_compiling():
        arguments = detached(*cache.shapes.joined(device), query.value, width, *rows)
        ids, t = ops.scene_search(cache.handle, *arguments)
        return ids, t, None
    bvh = cache.bvh(kind_for(query), device)
    return *search_bvh(bvh, query, width, rows), bvh


def _search(
    handle: Tensor, vertices: Tensor, transforms: Tensor | None, query: int, width: int, *rows: Any
) -> tuple[Tensor, Tensor]:
    bvh = cache_for(handle).bvh(kind_for(query), vertices.device, (vertices, transforms))
    return search_bvh(bvh, query, width, Rows(*rows))


opaque(
    "scene_search(Tensor handle, Tensor vertices, Tensor? transforms, int query, int width, "
    "Tensor first, Tensor? second, Tensor? each_low, Tensor? each_high, Tensor? active, "
    "Tensor? skip, float low, float high) -> (Tensor, Tensor)",
    _search,
)


@fake("scene_search")
def _(
    handle: Tensor, vertices: Tensor, transforms: Tensor | None, query: int, width: int, *rows: Any
) -> tuple[Tensor, Tensor]:
    ids, t = search_results(query, width, rows[0])
    if query == Query.FIRST_ON_RAY and Rows(*rows).has_limits():
        t = t.to(_result_dtype(Rows(*rows), vertices, transforms))
    return ids, t


def locate(cache: BvhCache, kind: int, ids: Tensor) -> Located:
    if torch.compiler.is_compiling():
        return Located(*ops.scene_locate(cache.handle, kind, ids))
    return cache.layout(kind, ids.device).locate(ids)


def _locate(handle: Tensor, kind: int, ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(cache_for(handle).layout(kind, ids.device).locate(ids.contiguous()))


opaque(
    "scene_locate(Tensor handle, int kind, Tensor ids) -> (Tensor, Tensor, Tensor, Tensor)", _locate
)


@fake("scene_locate")
def _(handle: Tensor, kind: int, ids: Tensor) -> tuple[Tensor, ...]:
    size = ids.shape
    return (
        ids.new_empty(size),
        ids.new_empty((*size, kind)),
        ids.new_empty(size),
        ids.new_empty(size, dtype=torch.bool),
    )
