"""The queries."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral

import torch
from torch import Tensor

from raygrid._core.checks import broadcast_batches, check_rows, check_same_device, working_dtype
from raygrid.mesh import paths
from raygrid.mesh._operators import Query
from raygrid.mesh.editing import EditableScene
from raygrid.mesh.layout import FACES
from raygrid.mesh.measure import (
    EDGE,
    FACE,
    HIT,
    RAY_TO_EDGE,
    Measure,
    at_corners,
    measure,
    result_dtype,
    wants_gradients,
)
from raygrid.mesh.records import (
    ChainVisibility,
    ClosestPoints,
    Hits,
    NearestEdges,
    NearestEdgeToRay,
    Reflections,
    SpecularPaths,
)
from raygrid.mesh.rows import Limit, Rows, as_rows, batch_of, check_integers, check_mask
from raygrid.mesh.search import locate, search

_MAX_K = 16
_ALL_FIELDS = ("position", "normal", "barycentric", "shape")


def _check_count(name: str, value: int, low: int, high: int = 2**31 - 1) -> None:
    if not isinstance(value, int | Integral) or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def _batched(fields: dict[str, Tensor], batch: tuple[int, ...]) -> dict[str, Tensor]:
    """Gives [rows, width, ...] the shape [*batch, ...]."""
    return {name: field.view((*batch, *field.shape[2:])) for name, field in fields.items()}


class Scene(EditableScene):
    """Triangle meshes and their instances, on the CPU or on CUDA, and questions to ask of them.

    The scene keeps the tensors of vertices and transforms that it is given. Gradients reach them,
    with what was found held fixed, and a query sees any change that was made to them in place.
    Each query takes `active`, a mask of the rows to work on, and its arguments broadcast.

    Args:
        vertices, faces: a first mesh, as for `add_mesh`.
        quality: "best" builds trees that are faster to search, and "fast" builds them sooner.
        backend: "auto" takes OptiX on a card with RT cores. Or "cpu", "cuda" or "optix".
        check: whether to check values as they are given, which waits for the GPU. Without it, a
            face with a bad corner is never found.

    >>> scene = Scene(torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]]), torch.tensor([[0, 1, 2]]))
    >>> hits = scene.intersect(torch.tensor([[0.2, 0.2, 3], [2, 2, 3]]), torch.tensor([0.0, 0, -1]))
    >>> hits.t, hits.face
    (tensor([3., inf]), tensor([ 0, -1]))
    """

    def intersect(
        self,
        origins: Tensor,
        directions: Tensor,
        t_min: Limit = 0.0,
        t_max: Limit = math.inf,
        *,
        active: Tensor | None = None,
        skip: Tensor | None = None,
        fields: Collection[str] = _ALL_FIELDS,
    ) -> Hits:
        """The first face, from either side, with t_min < t < t_max; of equals, the lowest.

        `skip` has a face for each ray to pass, or several in one more dimension. `fields` names
        what to work out beside `t` and `face`.
        """
        fields = [fields] if isinstance(fields, str) else fields
        if unknown := [name for name in fields if name not in Hits._fields]:
            raise ValueError(f"fields must be among {', '.join(Hits._fields)}, not {unknown[0]!r}")
        rows, batch = self._rays(origins, directions, t_min, t_max, active, skip)
        faces, t, forest = search(self._index, Query.FIRST_ON_RAY, rows)
        wanted = [name for name in _ALL_FIELDS if name in fields]
        if result_dtype(self._index, rows) != t.dtype or wants_gradients(self._index, rows):
            wanted.append("t")
        found = measure(self._index, forest, HIT, rows, faces, wanted) if wanted else {}
        return Hits(**_batched({"t": t, "face": faces} | found, batch))

    def occluded(
        self,
        origins: Tensor,
        directions: Tensor,
        t_min: Limit = 0.0,
        t_max: Limit = math.inf,
        *,
        active: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Tensor:
        """Whether `intersect` would find a face. It stops at any, and so is faster."""
        rows, batch = self._rays(origins, directions, t_min, t_max, active, skip)
        return search(self._index, Query.ANY_ON_RAY, rows)[0].view(batch) >= 0

    def interpolate(
        self, found: Hits | ClosestPoints, attributes: Tensor | Sequence[Tensor]
    ) -> Tensor:
        """Attributes [V, ...] of the vertices, at the points found; zero where there is none.

        With several meshes, give a tensor for each, or those joined. Instances share their mesh's.
        """
        if not isinstance(found, Hits | ClosestPoints):
            raise TypeError(f"found must be Hits or ClosestPoints, not {type(found).__name__}")
        if found.barycentric is None:
            raise ValueError("interpolate needs the field 'barycentric'")
        values = self._shapes.joined_attributes(attributes)
        check_same_device(found=found.face, attributes=values)
        spare = (None,) * (values.dim() - 1)
        corners = at_corners(values, locate(self._index, FACES, found.face))
        corners = corners.where((found.face >= 0)[(..., None, *spare)], 0)
        weighted = corners * found.barycentric[(..., *spare)]
        return weighted.sum(found.face.dim()).to(values.dtype)

    def visible(
        self,
        start: Tensor,
        end: Tensor,
        *,
        active: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Tensor:
        """Whether no face lies between the points; False if inactive or not finite.

        A face through either point, to within rounding, is passed: points may lie on surfaces.
        """
        rows, batch = self._segments(start, end, active, skip)
        return search(self._index, Query.ANY_ON_SEGMENT, rows)[0].view(batch) == -1

    def visible_chain(
        self,
        points: Tensor,
        segments: Tensor | None = None,
        *,
        active: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> ChainVisibility:
        """`visible` along polylines [..., P, 3], or along the first `segments` [...] of each.

        `skip` is [..., P - 1], or has one more dimension.
        """
        check_rows("points", points, 3)
        if points.dim() < 2 or points.shape[-2] < 2:
            raise ValueError(
                f"points must have shape [..., 2 or more, 3], not {list(points.shape)}"
            )
        start, end = points[..., :-1, :], points[..., 1:, :]
        places = torch.arange(start.shape[-2], device=points.device)
        used = torch.ones_like(places, dtype=torch.bool)
        each = {}
        if segments is not None:
            check_integers("segments", segments)
            each["segments"] = segments
        if active is not None:
            check_mask("active", active)
            each["active"] = active
        check_same_device(points=points, **each)
        batch_of([points.shape[:-2], *(t.shape for t in each.values())], {"points": points} | each)
        if segments is not None:
            used = places < segments[..., None]
        asked = used if active is None else used & active[..., None]
        rows, batch = self._segments(start, end, asked, skip)
        faces = search(self._index, Query.FIRST_ON_SEGMENT, rows)[0].view(batch)
        blocked = faces >= 0
        first = blocked.byte().argmax(-1, keepdim=True)
        face = faces.gather(-1, first)[..., 0]
        finite = (start.isfinite() & end.isfinite()).all(-1) | ~used
        clear = (finite & ~blocked).all(-1)
        return ChainVisibility(
            clear if active is None else clear & active, first[..., 0].where(face >= 0, -1), face
        )

    def visible_edge(
        self,
        source: Tensor,
        start: Tensor,
        end: Tensor,
        fractions: Sequence[float] = (0.0, 0.25, 0.5, 0.75, 1.0),
        *,
        active: Tensor | None = None,
    ) -> Tensor:
        """Whether `source` sees any point at these fractions of the way from start to end."""
        named = {"source": source, "start": start, "end": end}
        for name, vector in named.items():
            check_rows(name, vector, 3)
        if len(fractions) == 0 or not all(0 <= fraction <= 1 for fraction in fractions):
            raise ValueError(f"fractions must be one or more numbers in [0, 1], not {fractions}")
        if active is not None:
            check_mask("active", active)
        dtype = working_dtype(*named.values())
        source, start, end = (t.detach().to(dtype) for t in broadcast_batches(**named))
        points = torch.stack([start.lerp(end, float(fraction)) for fraction in fractions], -2)
        return self.visible(
            source[..., None, :], points, active=None if active is None else active[..., None]
        ).any(-1)

    def trace_reflections(
        self,
        origins: Tensor,
        directions: Tensor,
        bounces: int,
        t_min: Limit = 0.0,
        t_max: Limit = math.inf,
        *,
        active: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Reflections:
        """Mirrors each ray in the faces that it meets. Limits and `skip` are the first leg's."""
        _check_count("bounces", bounces, 1)
        rows, batch = self._rays(origins, directions, t_min, t_max, active, skip)
        found = self._find(Query.REFLECTIONS, HIT, rows, Reflections._fields, bounces)
        return Reflections(**_batched(found, (*batch, bounces)))

    def specular_paths(
        self,
        sources: Tensor,
        targets: Tensor,
        order: int,
        *,
        rays: int | None = None,
        capacity: int | None = None,
    ) -> SpecularPaths:
        """Every clear path from a source to its target with up to `order` mirror reflections.

        The work grows steeply with the order. With `rays`, a path's faces before its last must be
        ones that one of so many rays from the source follows: each path is still exact, but narrow
        ones may be missed. With `capacity`, there are that many rows, and the host never waits.
        """
        _check_count("order", order, 0, paths.MAX_ORDER)
        for name, value in (("rays", rays), ("capacity", capacity)):
            if value is not None:
                _check_count(name, value, 1)
        if rays and capacity:
            raise ValueError("rays and capacity cannot be given together")
        ends, _ = as_rows(self._shapes.device, {"sources": sources, "targets": targets})
        return paths.specular_paths(self._index, ends, order, rays or 0, capacity or 0)

    def nearest_edges(
        self,
        points: Tensor,
        k: int = 1,
        *,
        max_distance: Limit = math.inf,
        active: Tensor | None = None,
    ) -> NearestEdges:
        """The k nearest edges, [..., k], by distance and then by id."""
        _check_count("k", k, 1, _MAX_K)
        rows, batch = self._points(points, max_distance, active)
        found = self._find(Query.NEAREST_EDGES, EDGE, rows, NearestEdges._fields, k)
        instanced = len(self._shapes.tensors()) > len(self._shapes.meshes)
        if k > 1 and (instanced or found["distance"].dtype != torch.float32):
            # These distances are rounded differently from the search's.
            order = found["edge"].argsort(dim=1, stable=True)
            order = order.gather(1, found["distance"].gather(1, order).argsort(dim=1, stable=True))
            found = {
                name: field.take_along_dim(order if field.dim() == 2 else order[..., None], 1)
                for name, field in found.items()
            }
        return NearestEdges(**_batched(found, (*batch, k)))

    def nearest_edge_to_ray(
        self,
        origins: Tensor,
        directions: Tensor,
        t_max: Limit = math.inf,
        *,
        active: Tensor | None = None,
    ) -> NearestEdgeToRay:
        """The edge that each ray comes closest to, from t = 0 to t_max; of equals, the lowest."""
        vectors = {"origins": origins, "directions": directions}
        rows, batch = as_rows(self._shapes.device, vectors, {"t_max": t_max}, active)
        found = self._find(Query.EDGE_NEAREST_RAY, RAY_TO_EDGE, rows, NearestEdgeToRay._fields)
        return NearestEdgeToRay(**_batched(found, batch))

    def closest_point(
        self, points: Tensor, *, max_distance: Limit = math.inf, active: Tensor | None = None
    ) -> ClosestPoints:
        """The nearest point of any face."""
        rows, batch = self._points(points, max_distance, active)
        return ClosestPoints(
            **_batched(self._find(Query.NEAREST_FACE, FACE, rows, ClosestPoints._fields), batch)
        )

    def contains(self, points: Tensor, *, active: Tensor | None = None) -> Tensor:
        """Whether each point is inside a closed surface, by the faces that rays from it cross."""
        rows, batch = self._points(points, math.inf, active)
        return search(self._index, Query.INSIDE, rows)[0].view(batch) == 1

    def signed_distance(self, points: Tensor, *, active: Tensor | None = None) -> Tensor:
        """The distance to the nearest face, negative where `contains` holds."""
        rows, batch = self._points(points, math.inf, active)
        distance = self._find(Query.NEAREST_FACE, FACE, rows, ("distance",))["distance"].view(batch)
        return torch.where(self.contains(points, active=active), -distance, distance)

    def _rays(
        self,
        origins: Tensor,
        directions: Tensor,
        t_min: Limit,
        t_max: Limit,
        active: Tensor | None,
        skip: Tensor | None,
    ) -> tuple[Rows, tuple[int, ...]]:
        vectors = {"origins": origins, "directions": directions}
        return as_rows(self._shapes.device, vectors, {"t_min": t_min, "t_max": t_max}, active, skip)

    def _segments(
        self, start: Tensor, end: Tensor, active: Tensor | None, skip: Tensor | None
    ) -> tuple[Rows, tuple[int, ...]]:
        return as_rows(
            self._shapes.device, {"start": start, "end": end}, {"end": 1.0}, active, skip
        )

    def _points(
        self, points: Tensor, max_distance: Limit, active: Tensor | None
    ) -> tuple[Rows, tuple[int, ...]]:
        return as_rows(
            self._shapes.device, {"points": points}, {"max_distance": max_distance}, active
        )

    def _find(
        self, query: Query, how: Measure, rows: Rows, fields: Collection[str], width: int = 1
    ) -> dict[str, Tensor]:
        ids, _, forest = search(self._index, query, rows, width)
        element = "face" if how.kind == FACES else "edge"
        wanted = [name for name in fields if name != element]
        return {element: ids} | measure(self._index, forest, how, rows, ids, wanted)
