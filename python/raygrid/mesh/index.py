"""Keeps a scene's trees in step with its shapes."""

import os
import threading
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid.mesh._operators import Build
from raygrid.mesh.forest import Forest
from raygrid.mesh.layout import EDGES, FACES, Layout
from raygrid.mesh.shapes import Shapes

Joined = tuple[Tensor, Tensor | None]

_numbers = count()
_alive: "weakref.WeakValueDictionary[int, Index]" = weakref.WeakValueDictionary()


def index_for(handle: Tensor) -> "Index":
    return _alive[int(handle)]


def _is_parameter(tensor: Tensor) -> bool:
    """Or a view of one."""
    return any(t is not None and t.requires_grad and t.is_leaf for t in (tensor, tensor._base))


def _versions(tensors: list[Tensor]) -> list[int] | None:
    """None if they would not show every change: optimisers may write through `data`."""
    if any(t.is_inference() or _is_parameter(t) for t in tensors):
        return None
    return [t._version for t in tensors]


@dataclass
class _Fitted:
    forest: Forest
    mesh_versions: list[int] | None
    transform_versions: list[int] | None
    ready: tuple[torch.cuda.Stream, torch.cuda.Event] | None


class Index:
    """Builds each forest when it is first needed, and refits it when it may be stale.

    Attributes:
        handle: names it to an operator. As a tensor, it does not make each scene compile anew.
        vertices_replaced, transforms_replaced: plain flags, which a compiled function can set.
    """

    def __init__(self, shapes: Shapes, build: Build, backend: str) -> None:
        self.shapes, self.build, self.backend = shapes, build, backend
        self.edge_mask: Tensor | None = None
        self.vertices_replaced = self.transforms_replaced = False
        self._layouts: dict[tuple[int, torch.device], Layout] = {}
        self._fitted: dict[tuple[int, torch.device], _Fitted] = {}
        # A CUDA graph writes to these whenever it is replayed, so they outlive their shapes.
        self._captured: set[Forest] = set()
        self._lock = threading.RLock()
        self.handle = torch.tensor(next(_numbers), device="cpu")
        _alive[int(self.handle)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy builds its own trees."""
        return Index, (self.shapes, self.build, self.backend), {"edge_mask": self.edge_mask}

    def forget_trees(self, *kinds: int) -> None:
        self._fitted = {key: kept for key, kept in self._fitted.items() if key[0] not in kinds}

    def forget_layouts(self) -> None:
        self._layouts, self._fitted = {}, {}

    def uses_optix(self, device: torch.device) -> bool:
        if device.type != "cuda" or self.backend == "cuda":
            return False
        obstacle, has_rt_cores = "RAYGRID_DISABLE_OPTIX is set", False
        if os.environ.get("RAYGRID_DISABLE_OPTIX", "0") in ("", "0"):
            obstacle, has_rt_cores = ops.optix_support(torch.empty(0, device=device))
        if obstacle and self.backend == "optix":
            raise RuntimeError(f"the OptiX backend is not available: {obstacle}")
        return not obstacle and (has_rt_cores or self.backend == "optix")

    def layout(self, kind: int, device: torch.device) -> Layout:
        with self._lock:
            if (kind, device) not in self._layouts:
                # Its tensors may later index ones that need gradients.
                with torch.inference_mode(False):
                    self._layouts[kind, device] = Layout(self.shapes, kind, device)
            return self._layouts[kind, device]

    def full_edge_mask(self, device: torch.device) -> Tensor | None:
        """The edges of shapes that were added after the mask are searchable."""
        if self.edge_mask is None:
            return None
        added = self.layout(EDGES, device).count - len(self.edge_mask)
        return torch.cat(
            [self.edge_mask.to(device), torch.ones(added, dtype=torch.bool, device=device)]
        )

    def forest(self, kind: int, device: torch.device, joined: Joined | None = None) -> Forest:
        """Fitted to the shapes, or to `joined`, and ready for the current stream."""
        with self._lock:
            self._note_replacements()
            tensors, meshes = self.shapes.tensors(), len(self.shapes.meshes)
            versions = _versions(tensors[:meshes]), _versions(tensors[meshes:])
            # A replay neither reads versions nor counts its own writes in them.
            capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if joined is not None or capturing or self._captured:
                versions = None, None
            last = self._fitted.get((kind, device))
            if capturing and not last:
                call = "build(edges=True)" if kind == EDGES else "build()"
                raise RuntimeError(f"call the scene's {call} before capturing a CUDA graph")
            if last and last.ready and not capturing:
                stream = torch.cuda.current_stream(device)
                if stream != last.ready[0]:
                    stream.wait_event(last.ready[1])
                    last.forest.record_stream(stream)
            same_vertices = bool(
                last and versions[0] is not None and versions[0] == last.mesh_versions
            )
            if (
                last
                and same_vertices
                and versions[1] is not None
                and versions[1] == last.transform_versions
            ):
                return last.forest

            if self.shapes.check and device.type == "cpu" and joined is None:
                self.shapes.check_values()
            forest = last.forest if last else self._plant(kind, device)
            vertices, transforms = joined or self.shapes.joined(device)
            transforms = None if transforms is None else transforms.detach()
            how = Build.REFIT if last else self.build
            forest.fit(vertices.detach(), transforms, how, same_vertices, capturing)
            ready = None
            if capturing:
                self._captured.add(forest)
            elif device.type == "cuda":
                stream = torch.cuda.current_stream(device)
                ready = stream, stream.record_event()
            self._fitted[kind, device] = _Fitted(forest, *versions, ready)
            return forest

    def _note_replacements(self) -> None:
        for fitted in self._fitted.values():
            if self.vertices_replaced:
                fitted.mesh_versions = None
            if self.transforms_replaced:
                fitted.transform_versions = None
        self.vertices_replaced = self.transforms_replaced = False

    def _plant(self, kind: int, device: torch.device) -> Forest:
        mask = self.full_edge_mask(device) if kind == EDGES else None
        return Forest(self.layout(kind, device), mask, kind == FACES and self.uses_optix(device))
