"""The discrete half of a query: which faces or edges. It has no gradient.

While a function is being compiled, these steps become opaque operators that find the scene's index
by its handle. The trees are then built and refitted as the graph runs, not as it is traced.
"""

from typing import Any

import torch
from torch import Tensor

from raygrid._core.native import fake, ops
from raygrid.mesh._operators import Query, search_results
from raygrid.mesh.forest import Forest
from raygrid.mesh.index import Index, index_for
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


def search_forest(forest: Forest, query: int, width: int, rows: Rows) -> tuple[Tensor, Tensor]:
    """Ids [rows, width], and for the first face on a ray its t in float32."""
    optix = forest.optix if query <= Query.REFLECTIONS else 0
    trees = forest.tree, forest.parts, forest.searchable, optix
    found: tuple[Tensor, Tensor] = ops.mesh_search(*trees, query, width, *detached(*rows))
    return found


def search(
    index: Index, query: Query, rows: Rows, width: int = 1
) -> tuple[Tensor, Tensor, Forest | None]:
    """Also gives the forest that was searched, unless compiling."""
    device = rows.first.device
    if torch.compiler.is_compiling():
        arguments = detached(*index.shapes.joined(device), query.value, width, *rows)
        ids, t = ops.scene_search(index.handle, *arguments)
        return ids, t, None
    forest = index.forest(kind_for(query), device)
    return *search_forest(forest, query, width, rows), forest


def _search(
    handle: Tensor, vertices: Tensor, transforms: Tensor | None, query: int, width: int, *rows: Any
) -> tuple[Tensor, Tensor]:
    forest = index_for(handle).forest(kind_for(query), vertices.device, (vertices, transforms))
    return search_forest(forest, query, width, Rows(*rows))


opaque(
    "scene_search(Tensor handle, Tensor vertices, Tensor? transforms, int query, int width, "
    "Tensor first, Tensor? second, Tensor? each_low, Tensor? each_high, Tensor? active, "
    "Tensor? skip, float low, float high) -> (Tensor, Tensor)",
    _search,
)
fake("scene_search")(lambda *arguments: search_results(*arguments[3:6]))


def locate(index: Index, kind: int, ids: Tensor) -> Located:
    if torch.compiler.is_compiling():
        return Located(*ops.scene_locate(index.handle, kind, ids))
    return index.layout(kind, ids.device).locate(ids)


def _locate(handle: Tensor, kind: int, ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(index_for(handle).layout(kind, ids.device).locate(ids.contiguous()))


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
