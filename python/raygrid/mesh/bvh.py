"""The native BVHs over one kind of element, held in ordinary tensors."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid.mesh._operators import Build
from raygrid.mesh.layout import Layout, to_device


def _memory(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class SceneBvh:
    """One BVH, or with instances a TLAS and a BLAS for each mesh.

    Attributes:
        tree: the only BVH, or the TLAS.
        vertices, transforms: copies of what it was last fitted to.
        unchecked: on the CPU, a flag that each refit sets.
        optix: the handle of the OptiX scene, or 0.
    """

    def __init__(
        self,
        layout: Layout,
        searchable: Tensor | None,
        vertices: Tensor,
        transforms: Tensor | None,
        how: Build,
    ) -> None:
        self.layout, self.searchable, self._elements = layout, searchable, layout.elements
        self.vertices = _snapshot(vertices)
        self.transforms = None if transforms is None else _snapshot(transforms)
        device, corners = layout.elements.device, layout.elements.shape[1]
        self.unchecked = torch.tensor(False, device=device) if device.type == "cpu" else None
        if layout.instances is None and searchable is not None:
            # Edges that are left out of the BVH's boxes cost a search nothing.
            self._elements, self.searchable = layout.elements.where(searchable[:, None], -1), None

        sizes = [ops.mesh_tree_bytes(len(blas.elements), corners) for blas in layout.blases]
        starts = [0, *accumulate(sizes)]
        self.tree = _memory(starts[-1], device)
        self._each_blas = [self.tree[start:end] for start, end in pairwise(starts)]
        for memory, (own, elements) in zip(self._each_blas, layout.blases, strict=True):
            mesh = (
                self.vertices[own.start : own.stop],
                self._elements[elements.start : elements.stop],
            )
            ops.mesh_build(memory, *mesh, own.start, how)
        self.blases: Tensor | None = None
        self._spans: Tensor | None = None
        self._instances: Tensor | None = None
        if layout.instances is not None:
            self._build_tlas(layout.instances, starts[:-1], how)
        self.optix = 0
        self.optix_memory: list[Tensor] = []

    @property
    def bytes(self) -> int:
        return sum(len(t) for t in (self.tree, self.blases, *self.optix_memory) if t is not None)

    def frame(self) -> tuple[Tensor, Tensor]:
        """The centre, and a length of about the scene's size, in float64."""
        numbers = self.tree[:32].view(torch.float64)
        return numbers[:3], 1 / numbers[3]

    def geometry(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.vertices, self.layout.elements, self.layout.spans, self.transforms

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """Keeps its memory from being reused while that stream still reads it."""
        for held in (*vars(self).values(), *vars(self.layout).values(), *self.optix_memory):
            if isinstance(held, Tensor):
                held.record_stream(stream)

    def can_follow(self, vertices: Tensor | None, transforms: Tensor | None) -> bool:
        """Whether `update` can take these, which is so if their dtypes and shapes are the same."""
        for new, old in ((vertices, self.vertices), (transforms, self.transforms)):
            if new is not None and (
                old is None or new.dtype != old.dtype or new.shape != old.shape
            ):
                return False
        return True

    def update(self, vertices: Tensor | None, transforms: Tensor | None) -> None:
        """Refits it if either differs from its copy. None stands for one that has not changed."""
        ops.mesh_update.default(
            self.tree,
            self.vertices if vertices is None else vertices,
            self._elements,
            None if vertices is None else self.vertices,
            self.unchecked,
            self.blases,
            self._spans,
            self._instances,
            self.transforms if transforms is None else transforms,
            None if transforms is None else self.transforms,
        )

    def build_optix(self, how: Build) -> None:
        instances = self.layout.instances
        used = [0] if instances is None else instances[:, 0]
        sizes = [ops.optix_bytes(self.tree, len(b.elements), False) for b in self.layout.blases]
        sizes.append(ops.optix_bytes(self.tree, len(used), True))
        self.optix_memory = [_memory(max(size, 128), self.tree.device) for size in sizes]
        handles = self._fit_optix_meshes(how)
        # A refit keeps each handle.
        self._handles = to_device([handles[blas] for blas in used], self.tree.device)
        self.refit_optix(meshes=False)

    def refit_optix(self, meshes: bool) -> None:
        if meshes:
            self._fit_optix_meshes(Build.REFIT)
        memory = self.optix_memory[-1]
        self.optix = ops.optix_build_scene(memory, self.tree, self.blases, self._handles)

    def _fit_optix_meshes(self, how: Build) -> list[int]:
        each = zip(self.optix_memory[:-1], self._each_blas, self.layout.blases, strict=True)
        return [ops.optix_build_mesh(m, own, len(blas.elements), how) for m, own, blas in each]

    def _build_tlas(self, instances: np.ndarray, starts: list[int], how: Build) -> None:
        device, table = self.tree.device, instances.copy()
        table[:, 0] = np.array(starts)[table[:, 0]]
        spans = [
            (start, own.start, len(own), elements.start, len(elements))
            for start, (own, elements) in zip(starts, self.layout.blases, strict=True)
        ]
        self._instances, self._spans = to_device(table, device), to_device(np.array(spans), device)
        self.tree, self.blases = _memory(ops.mesh_tree_bytes(len(table), 0), device), self.tree
        ops.mesh_build_tlas(self.tree, self.blases, self._instances, self.transforms, how)
