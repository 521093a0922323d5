"""Keeps a scene's BVHs in step with its shapes."""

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
from raygrid.mesh.bvh import SceneBvh
from raygrid.mesh.layout import EDGES, FACES, Layout
from raygrid.mesh.shapes import Shapes

Joined = tuple[Tensor, Tensor | None]

_numbers = count()
_alive: "weakref.WeakValueDictionary[int, BvhCache]" = weakref.WeakValueDictionary()


def cache_for(handle: Tensor) -> "BvhCache":
    return _alive[int(handle)]


def _is_parameter(tensor: Tensor) -> bool:
    """Or a view of one."""
    return any(t is not None and t.requires_grad and t.is_leaf for t in (tensor, tensor._base))


def _versions(tensors: list[Tensor]) -> list[int] | None:
    """None if they are likely to miss changes: optimisers may write through `data`."""
    if any(t.is_inference() or _is_parameter(t) for t in tensors):
        return None
    return [t._version for t in tensors]


@dataclass
class _Fitted:
    """A BVH, and what is known of the changes since it was fitted.

    Attributes:
        stream, event: on CUDA, where it was last written to, and when that is done.
        optix_versions: those of the vertices and of the transforms when OptiX last took them.
    """

    bvh: SceneBvh
    vertices_replaced: bool = False
    transforms_replaced: bool = False
    stream: torch.cuda.Stream | None = None
    event: torch.cuda.Event | None = None
    optix_versions: tuple[list[int] | None, list[int] | None] = None, None


class BvhCache:
    """Builds each BVH when it is first needed, and keeps it fitted to the shapes.

    PyTorch does not count every write to a tensor, so each query compares the caller's tensors with
    the BVH's own copies.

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
        self._captured: set[SceneBvh] = set()
        self._lock = threading.RLock()
        self.handle = torch.tensor(next(_numbers), device="cpu")
        _alive[int(self.handle)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy builds its own BVHs."""
        return BvhCache, (self.shapes, self.build, self.backend), {"edge_mask": self.edge_mask}

    def forget_bvhs(self, *kinds: int) -> None:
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

    def bvh(self, kind: int, device: torch.device, joined: Joined | None = None) -> SceneBvh:
        """Fitted to the shapes, or to `joined`, and ready for the current stream."""
        with self._lock:
            if self.vertices_replaced or self.transforms_replaced:
                self._note_replacements()
            on_cuda = device.type == "cuda"
            capturing = on_cuda and torch.cuda.is_current_stream_capturing()
            stream = torch.cuda.current_stream(device) if on_cuda and not capturing else None
            fitted = self._fitted.get((kind, device))
            if fitted and stream is not None and fitted.event and stream != fitted.stream:
                stream.wait_event(fitted.event)
                fitted.bvh.record_stream(stream)
            # Compiled code and graphs change vertices without telling the scene in time.
            untold = joined is not None or capturing or bool(self._captured)
            if fitted:
                vertices, transforms = joined or self._suspects(fitted, untold, device)
                if vertices is None and transforms is None:
                    return fitted.bvh
            if fitted and fitted.bvh.can_follow(vertices, transforms):
                self._update(fitted, vertices, transforms, joined is None)
                if capturing:
                    self._captured.add(fitted.bvh)
                    # OptiX does not promise that a graph can hold its work.
                    fitted.bvh.optix = 0
                elif fitted.bvh.optix_memory:
                    self._refit_optix(fitted, untold)
                fitted.vertices_replaced = fitted.transforms_replaced = False
            elif capturing:
                call = "build(edges=True)" if kind == EDGES else "build()"
                raise RuntimeError(f"call the scene's {call} before capturing a CUDA graph")
            else:
                fitted = self._fitted[kind, device] = self._build(kind, device, joined)
            if stream is not None:
                fitted.stream, fitted.event = stream, stream.record_event(fitted.event)
            return fitted.bvh

    def _suspects(
        self, fitted: _Fitted, untold: bool, device: torch.device
    ) -> tuple[Tensor | None, Tensor | None]:
        """The vertices and the transforms, each only if it may have changed."""
        shapes, vertices, transforms = self.shapes, None, None
        if untold or fitted.vertices_replaced or shapes.watches_vertices():
            vertices = shapes.joined_vertices(device).detach()
        if fitted.bvh.transforms is not None and (
            untold or fitted.transforms_replaced or shapes.watches_transforms()
        ):
            transforms = shapes.joined_transforms()
        return vertices, None if transforms is None else transforms.detach()

    def _update(
        self, fitted: _Fitted, vertices: Tensor | None, transforms: Tensor | None, check: bool
    ) -> None:
        bvh = fitted.bvh
        bvh.update(vertices, transforms)
        # The flag stays up until the values pass, so that every query until then raises.
        if check and self.shapes.check and bvh.unchecked:
            self.shapes.check_values()
            bvh.unchecked.fill_(False)

    def _refit_optix(self, fitted: _Fitted, untold: bool) -> None:
        """The host must decide this, so it goes by PyTorch's count of writes. After a write that
        was not counted, the device sees that OptiX is behind, and rays traverse the BVH instead."""
        before, now = fitted.optix_versions, (None, None) if untold else self._both_versions()
        meshes = fitted.vertices_replaced or now[0] is None or now[0] != before[0]
        if meshes or fitted.transforms_replaced or now[1] is None or now[1] != before[1]:
            fitted.bvh.refit_optix(meshes)
        fitted.optix_versions = now

    def _both_versions(self) -> tuple[list[int] | None, list[int] | None]:
        tensors, meshes = self.shapes.tensors(), len(self.shapes.meshes)
        return _versions(tensors[:meshes]), _versions(tensors[meshes:])

    def _note_replacements(self) -> None:
        for fitted in self._fitted.values():
            fitted.vertices_replaced |= self.vertices_replaced
            fitted.transforms_replaced |= self.transforms_replaced
        self.vertices_replaced = self.transforms_replaced = False

    def _build(self, kind: int, device: torch.device, joined: Joined | None) -> _Fitted:
        if self.shapes.check and device.type == "cpu" and joined is None:
            self.shapes.check_values()
        vertices, transforms = joined or self.shapes.joined(device)
        self._check_sizes(kind, vertices, transforms)
        geometry = vertices.detach(), None if transforms is None else transforms.detach()
        mask = self.full_edge_mask(device) if kind == EDGES else None
        # An inference tensor could not be refitted outside inference mode.
        with torch.inference_mode(False):
            fitted = _Fitted(SceneBvh(self.layout(kind, device), mask, *geometry, self.build))
            if kind == FACES and self.uses_optix(device):
                fitted.bvh.build_optix(self.build)
                fitted.optix_versions = (None, None) if joined else self._both_versions()
        return fitted

    def _check_sizes(self, kind: int, vertices: Tensor, transforms: Tensor | None) -> None:
        layout = self.layout(kind, vertices.device)
        found = len(vertices), 0 if transforms is None else len(transforms)
        if found != (expected := (layout.vertex_starts[-1], layout.transform_count)):
            raise ValueError(
                f"a tensor of the scene was resized in place: it had {expected[0]} vertices and "
                f"{expected[1]} transforms, and now has {found[0]} and {found[1]}"
            )
