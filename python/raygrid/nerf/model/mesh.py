"""A coloured triangle mesh, and the ways in which one is tidied and placed."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

_GREY = 0.8


def axes_about(direction: Sequence[float] | Tensor, name: str) -> Tensor:
    """A rotation whose last column is along the direction."""
    z = torch.as_tensor(direction, dtype=torch.float64, device="cpu")
    if z.shape != (3,) or not 0 < z.norm() < math.inf:
        raise ValueError(f"{name} must be three finite numbers, not all zero, not {z.tolist()}")
    z = z / z.norm()
    y = torch.linalg.cross(z, z.new_tensor([1, 0, 0] if z[0].abs() < 0.9 else [0, 1, 0]))
    y /= y.norm()
    return torch.stack([torch.linalg.cross(y, z), y, z], 1)


@dataclass(frozen=True, eq=False)
class Mesh:
    """A triangle mesh on the CPU, in the capture's coordinates."""

    vertices: Tensor
    """float64 [V, 3]"""
    faces: Tensor
    """int64 [F, 3], anticlockwise seen from outside."""
    colours: Tensor | None = None
    """float32 [V, 3]: sRGB in [0, 1]."""

    def __post_init__(self) -> None:
        for name, dtype in (
            ("vertices", torch.float64),
            ("faces", torch.int64),
            ("colours", torch.float32),
        ):
            if (value := getattr(self, name)) is not None:
                rows = torch.as_tensor(value, dtype=dtype, device="cpu").detach()
                if rows.dim() != 2 or rows.shape[1] != 3:
                    raise ValueError(f"{name} must have shape [N, 3], not {list(rows.shape)}")
                if not rows.isfinite().all():
                    raise ValueError(f"{name} has a number that is not finite")
                object.__setattr__(self, name, rows)
        if ((self.faces < 0) | (self.faces >= len(self.vertices))).any():
            raise ValueError(f"faces has an index outside the {len(self.vertices)} vertices")
        if self.colours is not None and len(self.colours) != len(self.vertices):
            raise ValueError(
                f"colours has {len(self.colours)} rows, for {len(self.vertices)} vertices"
            )

    def normals(self) -> Tensor:
        """[V, 3]: of unit length, from the faces around each vertex by their areas."""
        a, b, c = self.vertices[self.faces].unbind(1)
        areas = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
        sums = torch.zeros_like(self.vertices).index_add_(0, self.faces.flatten(), areas)
        return normalize(sums, dim=1, eps=1e-300)

    def paint(self) -> Tensor:
        """The colours, or grey if there are none."""
        return torch.full((len(self.vertices), 3), _GREY) if self.colours is None else self.colours

    def placed(self, centre: Sequence[float] | None = None, size: float | None = None) -> "Mesh":
        """The mesh, moved and scaled.

        Args:
            centre: where the centre of its box goes. By default it stays.
            size: the length of its box's longest side. By default it stays.
        """
        if size is not None and not 0 < size < math.inf:
            raise ValueError(f"the mesh's size must be positive, not {size}")
        if centre is not None and not (len(centre) == 3 and all(map(math.isfinite, centre))):
            raise ValueError(f"the mesh's centre must be three finite numbers, not {list(centre)}")
        low, high = self.vertices[self.faces.unique()].aminmax(dim=0)
        middle, longest = (low + high) / 2, float((high - low).max())
        zoom = size / longest if size and longest else 1.0
        target = middle if centre is None else middle.new_tensor(centre)
        return replace(self, vertices=(self.vertices - middle) * zoom + target)

    def turned(self, axis: Sequence[float] | Tensor, up: Sequence[float] | Tensor) -> "Mesh":
        """The mesh, turned about the centre of its box.

        Args:
            axis: a direction in the mesh as it is.
            up: the direction that `axis` is turned to.
        """
        rotation = axes_about(axis, "axis") @ axes_about(up, "up").T
        middle = sum(self.vertices[self.faces.unique()].aminmax(dim=0)) / 2
        return replace(self, vertices=(self.vertices - middle) @ rotation + middle)

    def without_small_pieces(self, share: float) -> "Mesh":
        """The mesh without its small connected pieces.

        Args:
            share: a piece stays if it has at least this share of the largest's faces.
        """
        from scipy.sparse import coo_matrix, csgraph  # noqa: PLC0415  Slow to import.

        starts, ends = self._edges()
        links = np.ones(len(starts), bool), (starts.numpy(), ends.numpy())
        labels = csgraph.connected_components(coo_matrix(links, (len(self.vertices),) * 2), False)[
            1
        ]
        pieces = torch.from_numpy(labels).long()[self.faces[:, 0]]
        sizes = pieces.bincount()
        used, faces = self.faces[sizes[pieces] >= share * sizes.max()].unique(return_inverse=True)
        return Mesh(
            self.vertices[used], faces, None if self.colours is None else self.colours[used]
        )

    def smoothed(self, rounds: int = 4) -> "Mesh":
        """The mesh with less noise, and no smaller: the filter of Taubin, "A Signal Processing
        Approach to Fair Surface Design", 1995.

        Args:
            rounds: how many times it is applied.
        """
        starts, ends = self._edges()
        starts, ends = torch.cat([starts, ends]), torch.cat([ends, starts])
        degrees = starts.bincount(minlength=len(self.vertices)).clamp_min(1)[:, None]
        vertices = self.vertices
        for gain in (0.5, -0.53) * rounds:
            laplacian = torch.zeros_like(vertices).index_add_(
                0, starts, vertices[ends] - vertices[starts]
            )
            vertices = vertices + gain * laplacian / degrees
        return replace(self, vertices=vertices)

    def _edges(self) -> tuple[Tensor, Tensor]:
        return self.faces.flatten(), self.faces.roll(-1, 1).flatten()


def join_meshes(meshes: Sequence[Mesh]) -> Mesh:
    firsts = itertools.accumulate((len(mesh.vertices) for mesh in meshes), initial=0)
    faces = torch.cat([mesh.faces + first for mesh, first in zip(meshes, firsts, strict=False)])
    has_colours = any(mesh.colours is not None for mesh in meshes)
    colours = torch.cat([mesh.paint() for mesh in meshes]) if has_colours else None
    return Mesh(torch.cat([mesh.vertices for mesh in meshes]), faces, colours)


def to_linear(srgb: Tensor) -> Tensor:
    return torch.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def to_srgb(linear: Tensor) -> Tensor:
    return torch.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
