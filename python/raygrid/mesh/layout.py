"""The faces or the edges of all a scene's meshes in one table, and the ids of each shape's."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raygrid.mesh.shapes import Shapes

FACES, EDGES = 3, 2
"""The two kinds of element, by their number of corners."""


class Blas(NamedTuple):
    """Consecutive meshes that share a BVH."""

    vertices: range
    elements: range


class Located(NamedTuple):
    """Where elements are. For a negative id the shape is -1, and the rest is some valid place."""

    shape: Tensor
    corners: Tensor
    transform: Tensor
    """A row of the scene's transforms, or -1."""
    boundary: Tensor


def to_device(table: list[int] | np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the GPU."""
    return torch.tensor(table, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def _edges_of(faces: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair of different vertices once, in ascending order, and whether one face has it."""
    low, middle, high = faces.long().sort(1).values.unbind(1)
    sides = torch.cat([low << 32 | middle, middle << 32 | high, low << 32 | high])
    first, second = (low >= 0) & (low < middle), (low >= 0) & (middle < high)
    keys, uses = sides[torch.cat([first, second, first & second])].unique(return_counts=True)
    return torch.stack([keys >> 32, keys & 0xFFFFFFFF], 1).int(), uses == 1


class Layout:
    """How the elements of all meshes are numbered, and which meshes share a BLAS.

    Attributes:
        elements: int32 [*, corners], numbering the joined vertices.
        boundary: for edges, a flag for each and a last one that is false.
        spans: [shapes, 3], the native ShapeSpan.
        instances: rows of a BLAS, its first id and its transform; None if there is one BVH.
    """

    def __init__(self, shapes: Shapes, corners: int, device: torch.device) -> None:
        self.vertex_starts = starts = [0, *accumulate(len(m.vertices) for m in shapes.meshes)]
        if starts[-1] >= 2**31:
            raise ValueError(f"a scene holds fewer than 2^31 vertices, not {starts[-1]}")
        self.elements, element_starts = self._join_faces(shapes, device)
        self.boundary: Tensor | None = None
        if corners == EDGES:
            self.elements, boundary = _edges_of(self.elements)
            self.boundary = torch.cat([boundary, boundary.new_zeros(1)])
            lower = self.elements[:, 0].contiguous()
            element_starts = torch.searchsorted(lower, to_device(starts, device).int()).tolist()
        self.blases: list[Blas] = []
        self._lay_out(shapes, element_starts, device)

    def _join_faces(self, shapes: Shapes, device: torch.device) -> tuple[Tensor, list[int]]:
        faces = [mesh.faces for mesh in shapes.meshes]
        counts = [len(f) for f in faces]
        if len(faces) < 2:
            joined = faces[0] if faces else torch.empty(0, 3, dtype=torch.int32, device=device)
        else:
            shifts = to_device(self.vertex_starts[:-1], device).int()
            shifts = shifts.repeat_interleave(to_device(counts, device), output_size=sum(counts))
            joined = torch.cat(faces)
            joined = torch.where(joined < 0, joined, joined + shifts[:, None])
        return joined, [0, *accumulate(counts)]

    def _lay_out(self, shapes: Shapes, element_starts: list[int], device: torch.device) -> None:
        uses = Counter(entry.mesh for entry in shapes.entries)
        spans, instances, blas_of = [], [], {}
        first_id = first_transform = 0
        may_join = False
        for entry in shapes.entries:
            mesh, placed = entry.mesh, entry.transforms is not None
            own = Blas(
                range(*self.vertex_starts[mesh : mesh + 2]), range(*element_starts[mesh : mesh + 2])
            )
            each = np.arange(entry.count)
            ids = first_id + len(own.elements) * each
            transforms = first_transform + each if placed else each - 1
            spans.append(np.stack([ids, np.full_like(ids, own.elements.start), transforms], 1))
            plain = not placed and uses[mesh] == 1
            if plain and may_join:
                self.blases[-1] = Blas(
                    *(range(a.start, b.stop) for a, b in zip(self.blases[-1], own, strict=True))
                )
            else:
                if mesh not in blas_of:
                    blas_of[mesh] = len(self.blases)
                    self.blases.append(own)
                instances.append(np.stack([np.full_like(ids, blas_of[mesh]), ids, transforms], 1))
            may_join = plain
            first_id += len(own.elements) * entry.count
            first_transform += entry.count * placed
        self.count, self.transform_count = first_id, first_transform
        self.blases = self.blases or [Blas(range(0), range(0))]
        self.spans = to_device(np.concatenate(spans or [np.array([[0, 0, -1]])]), device)
        self.instances = np.concatenate(instances) if first_transform else None

    def shapes_of(self, ids: Tensor) -> Tensor:
        return torch.searchsorted(self.spans[:, 0].contiguous(), ids.contiguous(), right=True) - 1

    def rows_of(self, ids: Tensor, shapes: Tensor) -> Tensor:
        """In `elements`; -1 for an id of -1."""
        if self.instances is None:
            return ids
        return torch.where(ids < 0, ids, ids + (self.spans[:, 1] - self.spans[:, 0])[shapes])

    def locate(self, ids: Tensor) -> Located:
        shapes = self.shapes_of(ids)
        rows = self.rows_of(ids, shapes)
        if len(self.elements):
            # Were all misses to stand in for one element, their gradients would queue at it.
            spread = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
            corners = self.elements[rows.where(ids >= 0, spread % len(self.elements))].clamp(min=0)
        else:
            corners = self.elements.new_zeros(*ids.shape, self.elements.shape[1])
        boundary = (
            torch.zeros_like(ids, dtype=torch.bool)
            if self.boundary is None
            else self.boundary[rows]
        )
        # A stand-in's corner may be NaN, which would spoil a transform's gradient.
        transforms = self.spans[:, 2][shapes].where(ids >= 0, -1)
        return Located(shapes, corners.long(), transforms, boundary)
