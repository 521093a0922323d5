"""The native trees over one kind of element, held in ordinary tensors."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid.mesh._operators import Build
from raygrid.mesh.layout import Layout, to_device


def _memory(size: int, device: torch.device) -> Tensor:
    # An inference tensor could not be refitted outside inference mode.
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device=device)


class Forest:
    """Attributes:
    vertices, transforms: what the trees were last fitted to, without gradients.
    optix: the handle of the OptiX scene, or 0.
    """

    vertices: Tensor
    transforms: Tensor | None

    def __init__(self, layout: Layout, searchable: Tensor | None, with_optix: bool) -> None:
        self.layout, self.searchable = layout, searchable
        self._elements = layout.elements
        device, corners = layout.elements.device, layout.elements.shape[1]
        sizes = [ops.mesh_tree_bytes(len(part.elements), corners) for part in layout.parts]
        starts = [0, *accumulate(sizes)]
        self.tree = _memory(starts[-1], device)
        self.parts: Tensor | None = None
        self._trees = [self.tree[start:end] for start, end in pairwise(starts)]
        if layout.instances is not None:
            top = _memory(ops.mesh_tree_bytes(len(layout.instances), 0), device)
            self.tree, self.parts = top, self.tree
            table = layout.instances.copy()
            table[:, 0] = np.array(starts)[table[:, 0]]
            self._instances = to_device(table, device)
        elif searchable is not None:
            # Edges that are left out of the tree's boxes cost a search nothing.
            self._elements, self.searchable = layout.elements.where(searchable[:, None], -1), None
        self.optix = 0
        self._optix_memory = self._reserve_for_optix() if with_optix else []

    @property
    def bytes(self) -> int:
        return sum(len(t) for t in (self.tree, self.parts, *self._optix_memory) if t is not None)

    def frame(self) -> tuple[Tensor, Tensor]:
        """The centre, and a length of about the scene's size, in float64."""
        numbers = self.tree[:32].view(torch.float64)
        return numbers[:3], 1 / numbers[3]

    def geometry(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.vertices, self.layout.elements, self.layout.spans, self.transforms

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """Keeps its memory from being reused while that stream still reads it."""
        for held in (*vars(self).values(), *vars(self.layout).values(), *self._optix_memory):
            if isinstance(held, Tensor):
                held.record_stream(stream)

    def fit(
        self,
        vertices: Tensor,
        transforms: Tensor | None,
        how: Build,
        only_placed: bool,
        capturing: bool,
    ) -> None:
        """With `only_placed`, no vertex has moved since the last time."""
        self.vertices, self.transforms = vertices, transforms
        for tree, (own, elements) in zip(self._trees, self.layout.parts, strict=True):
            if not only_placed:
                corners = self._elements[elements.start : elements.stop]
                ops.mesh_build(tree, vertices[own.start : own.stop], corners, own.start, how)
        if self.parts is not None:
            ops.mesh_build_top(self.tree, self.parts, self._instances, transforms, how)
        if capturing:
            # OptiX does not promise that a graph can hold its work.
            self.optix = 0
        elif self._optix_memory:
            self._fit_optix(how, only_placed)

    def _reserve_for_optix(self) -> list[Tensor]:
        instances = 1 if self.layout.instances is None else len(self.layout.instances)
        sizes = [
            ops.optix_bytes(self.tree, len(part.elements), False) for part in self.layout.parts
        ]
        sizes.append(ops.optix_bytes(self.tree, instances, True))
        return [_memory(max(size, 128), self.tree.device) for size in sizes]

    def _fit_optix(self, how: Build, only_placed: bool) -> None:
        *meshes, scene = self._optix_memory
        if not only_placed:
            each = zip(meshes, self._trees, self.layout.parts, strict=True)
            handles = [
                ops.optix_build_mesh(m, tree, len(part.elements), how) for m, tree, part in each
            ]
            # An update in place keeps its handle.
            if how != Build.REFIT:
                used = [0] if self.layout.instances is None else self.layout.instances[:, 0]
                self._handles = to_device([handles[part] for part in used], scene.device)
        self.optix = ops.optix_build_scene(scene, self.tree, self.parts, self._handles)
