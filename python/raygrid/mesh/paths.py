"""The specular paths between points, by the image method (Allen and Berkley, 1979).

A candidate is a row of int64: a pair of points, or -1 if the row is unused, and then its faces.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from raygrid._core.native import fake, ops
from raygrid.mesh._operators import Query
from raygrid.mesh.bvh import SceneBvh
from raygrid.mesh.cache import BvhCache, cache_for
from raygrid.mesh.layout import FACES
from raygrid.mesh.measure import FACE, HIT, apply_measure, corners_of, result_dtype
from raygrid.mesh.records import SpecularPaths
from raygrid.mesh.rows import Rows
from raygrid.mesh.search import detached, locate, opaque, search_bvh

MAX_ORDER = 10
_CHUNK = 2**20
"""About this many candidates of each order are held at once."""


def specular_paths(
    cache: BvhCache, ends: Rows, order: int, rays: int, capacity: int
) -> SpecularPaths:
    """`rays` and `capacity` are 0 for none."""
    assert ends.second is not None
    sources, targets = ends.first.double(), ends.second.double()
    settings = sources.detach(), targets.detach(), order, rays, capacity
    joined = cache.shapes.joined(sources.device)
    if torch.compiler.is_compiling():
        rows, overflowed = ops.scene_paths(cache.handle, *detached(*joined), *settings)
    else:
        rows, overflowed = _Finder(cache.bvh(FACES, sources.device), *settings).find()
    corners = corners_of(*joined, locate(cache, FACES, rows[:, 1:]), torch.float64)
    points, normals = _trace_back(sources, targets, rows, corners)
    used, mirrored = rows[:, 0] >= 0, rows[:, 1:] >= 0
    legs = points.diff(dim=1).where(used[:, None, None], 0)
    length = legs.norm(dim=2).sum(1).where(used, math.inf)
    position = points[:, 1:-1].where(mirrored[..., None], 0)
    length, position, normals = (
        t.to(result_dtype(cache, ends)) for t in (length, position, normals)
    )
    return SpecularPaths(
        rows[:, 0], mirrored.sum(1), length, rows[:, 1:], position, normals, overflowed
    )


def _trace_back(
    sources: Tensor, targets: Tensor, rows: Tensor, corners: Tensor
) -> tuple[Tensor, Tensor]:
    """Each path's points [rows, order + 2, 3], of which the spare ones are its target, and its
    faces' normals."""
    mirrored = rows[:, 1:] >= 0
    first_corners = corners[..., :3]
    normals = apply_measure(FACE, torch.cat([first_corners, corners], 2), mirrored)["normal"]
    # Unused rows read the row of zeros at the end.
    images, points = ([pad(ends, (0, 0, 0, 1))[rows[:, 0]]] for ends in (sources, targets))
    for normal, corner in zip(normals.unbind(1), first_corners.unbind(1), strict=True):
        images.append(images[-1] - 2 * normal * (normal * (images[-1] - corner)).sum(1, True))
    for step in reversed(range(mirrored.shape[1])):
        ray = torch.cat([points[0], images[step + 1] - points[0], corners[:, step]], 1)
        position = apply_measure(HIT, ray, mirrored[:, step])["position"]
        points.insert(0, position.where(mirrored[:, step, None], points[0]))
    return torch.stack([images[0], *points], 1), normals


class _Finder:
    def __init__(
        self, bvh: SceneBvh, sources: Tensor, targets: Tensor, order: int, rays: int, capacity: int
    ) -> None:
        self.bvh, self.sources, self.targets = bvh, sources, targets
        self.order, self.rays, self.capacity = order, rays, capacity
        self.scene = bvh.tree, bvh.blases, *bvh.geometry(), sources, targets
        self.overflowed = sources.new_zeros((), dtype=torch.bool)

    def find(self) -> tuple[Tensor, Tensor]:
        direct = torch.arange(len(self.sources), device=self.sources.device)[:, None]
        found = [pad(direct, (0, self.order), value=-1)]
        for rows in self._candidates():
            rows = self._keep(rows, ops.mesh_check_paths(*self.scene, rows))
            found.append(pad(rows, (0, 1 + self.order - rows.shape[1]), value=-1))
        rows = torch.cat(found)
        for column in range(self.order, 0, -1):
            rows = rows[rows[:, column].argsort(stable=True)]
        rows = rows[_family(rows).argsort(stable=True)]

        bvh = self.bvh
        located = bvh.layout.locate(rows[:, 1:])
        corners = corners_of(bvh.vertices, bvh.transforms, located, torch.float64)
        points, _ = _trace_back(self.sources, self.targets, rows, corners)
        chosen = self._first_of_equals(rows, points, self._clear(rows, points))
        return self._keep(rows, chosen), self.overflowed

    def _candidates(self) -> Iterator[Tensor]:
        faces = self.bvh.layout.count if self.order else 0
        total = len(self.sources) * faces
        for start in range(0, total, _CHUNK):
            each = torch.arange(start, min(start + _CHUNK, total), device=self.sources.device)
            yield from self._with_longer(
                torch.stack([each // faces, each % faces], 1), 1 if self.rays else self.order
            )
        for pair in range(len(self.sources) if self.rays and self.order > 1 else 0):
            for rows in self._met_by_rays(pair):
                yield from self._extended(rows)

    def _with_longer(self, rows: Tensor, order: int) -> Iterator[Tensor]:
        yield rows
        if rows.shape[1] <= order:
            for longer in self._extended(rows):
                yield from self._with_longer(longer, order)

    def _extended(self, rows: Tensor) -> Iterator[Tensor]:
        """The rows with each face that could come next, in chunks."""
        counts = ops.mesh_count_next_faces(*self.scene, rows)
        starts = counts.cumsum(0) - counts
        if self.capacity:
            self.overflowed |= counts.sum() > self.capacity
            chunks = [(rows, starts, self.capacity)]
        else:
            sizes = (starts // _CHUNK).unique_consecutive(return_counts=True)[1].tolist()
            pieces = zip(rows.split(sizes), starts.split(sizes), counts.split(sizes), strict=True)
            chunks = [(some, first - first[0], int(each.sum())) for some, first, each in pieces]
        for some, first, size in chunks:
            longer = rows.new_full((size, rows.shape[1] + 1), -1)
            ops.mesh_list_next_faces(*self.scene, some, first, longer)
            yield longer

    def _met_by_rays(self, pair: int) -> Iterator[Tensor]:
        """The sequences, of each length below the order, that rays from the source follow."""
        steps = torch.arange(self.rays, dtype=torch.float64, device=self.sources.device)
        height, turn = 1 - (2 * steps + 1) / self.rays, steps * math.pi * (3 - 5**0.5)
        radius = (1 - height**2).sqrt()
        directions = torch.stack([radius * turn.cos(), radius * turn.sin(), height], 1)
        rays = Rows(self.sources[pair].expand_as(directions), directions)
        faces, _ = search_bvh(self.bvh, Query.REFLECTIONS, self.order - 1, rays)
        sequence = torch.zeros_like(faces[:, 0])
        for length in range(1, self.order):
            going = faces[:, length - 1] >= 0
            faces, sequence = faces[going], sequence[going]
            # Numbering the sequences leg by leg is far faster than unique over rows.
            keys = sequence * self.bvh.layout.count + faces[:, length - 1]
            kinds, sequence = keys.unique(return_inverse=True)
            rows = faces.new_full((len(kinds), 1 + length), pair)
            rows[sequence, 1:] = faces[:, :length]
            yield rows

    def _keep(self, rows: Tensor, chosen: Tensor) -> Tensor:
        if not self.capacity:
            return rows[chosen]
        self.overflowed |= chosen.sum() > self.capacity
        first = (~chosen).byte().argsort(stable=True)[: self.capacity]
        kept = rows[first].where(chosen[first, None], -1)
        return pad(kept, (0, 0, 0, self.capacity - len(kept)), value=-1)

    def _clear(self, rows: Tensor, points: Tensor) -> Tensor:
        """Each bend is cut a little short. A wall that stands on a mirror, just where the path
        bends, then blocks the path, where it would only have touched the ends of two legs."""
        centre, size = self.bvh.frame()
        legs = points.diff(dim=1)
        # Eight times the margin within which a segment's end lies on a face.
        reach = 2**-17 * (points - centre).abs().amax((1, 2), keepdim=True).clamp(size, 16 * size)
        cuts = legs * (reach / legs.norm(dim=2, keepdim=True)).clamp(max=0.5)
        bends = pad(rows[:, 1:] >= 0, (1, 1))[..., None]
        starts, ends = points[:, :-1] + cuts * bends[:, :-1], points[:, 1:] - cuts * bends[:, 1:]
        line = torch.stack([starts, ends], 2).flatten(1, 2)
        used = (rows[:, :1] >= 0).expand(-1, line.shape[1] - 1)
        segments = Rows(
            line[:, :-1].flatten(0, 1), line[:, 1:].flatten(0, 1), active=used.flatten(), high=1.0
        )
        blockers, _ = search_bvh(self.bvh, Query.ANY_ON_SEGMENT, 1, segments)
        return (blockers.view(used.shape) == -1).all(1)

    def _first_of_equals(self, rows: Tensor, points: Tensor, chosen: Tensor) -> Tensor:
        """A path through an edge is found once for each face there."""
        centre, size = self.bvh.frame()
        places = ((points - centre) / size).flatten(1)
        family = _family(rows).where(chosen, -1)
        # Any mixture of the coordinates with no symmetry sorts equal paths next to each other.
        mixture = torch.arange(2, places.shape[1] + 2, device=rows.device).double().sqrt().cos()
        order = (places * mixture).sum(1).argsort(stable=True)
        order = order[family[order].argsort(stable=True)]
        apart = (places[order].diff(dim=0).abs().amax(1) > 2**-18) | (family[order].diff() != 0)
        group = pad(apart, (1, 0))[: len(order)].cumsum(0)
        first = torch.full_like(order, len(order)).scatter_reduce(0, group, order, "amin")
        return chosen & (first[group] == order)[order.argsort()]


def _family(rows: Tensor) -> Tensor:
    """A number for each pair and order."""
    return rows[:, 0] * (MAX_ORDER + 2) + (rows >= 0).sum(1)


def _find(
    handle: Tensor, vertices: Tensor, transforms: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    bvh = cache_for(handle).bvh(FACES, vertices.device, (vertices, transforms))
    return _Finder(bvh, *settings).find()


opaque(
    "scene_paths(Tensor handle, Tensor vertices, Tensor? transforms, Tensor sources, "
    "Tensor targets, int order, int rays, int capacity) -> (Tensor, Tensor)",
    _find,
)


@fake("scene_paths")
def _(handle: Tensor, vertices: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    order, _, capacity = others[-3:]
    count = capacity or torch.library.get_ctx().new_dynamic_size()
    rows = vertices.new_empty(count, 1 + order, dtype=torch.int64)
    return rows, vertices.new_empty((), dtype=torch.bool)
