"""A radiance field and its renderer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid.encoding.grid_layout import GridLayout, GridLevel, index_level, round_up, to_float32
from raygrid.encoding.hash_grid import growth_between
from raygrid.nerf.model.space import SceneSpace
from raygrid.rendering.camera import Camera

GRID_LEVELS = 8
GRID_FEATURES = 4
LAYER_SHAPES = ((64, 32), (16, 64), (64, 32), (64, 64), (3, 64))
"""Density from the grid's features; then colour from density's 16 outputs and 16 harmonics."""
WEIGHT_COUNT = sum(outputs * inputs for outputs, inputs in LAYER_SHAPES)
WHITE = (1.0, 1.0, 1.0)
_BAND_PIXELS = 2**21


def plan_levels(coarsest: float, finest: float, log2_table_size: int) -> tuple[GridLevel, ...]:
    """Levels that hold every vertex, or else are hashed into a power of two of rows."""
    growth = growth_between(coarsest, finest, GRID_LEVELS)
    levels, first = [], 0
    for level in range(GRID_LEVELS):
        scale = float(round(coarsest * growth**level) - 1)
        side = int(scale) + 2
        rows = min(round_up(side**3, 8), 2**log2_table_size)
        levels.append(index_level(3, to_float32(scale), side, range(first, first + rows)))
        first += rows
    return tuple(levels)


@dataclass(frozen=True)
class FieldShape:
    """Lengths are in scene space."""

    levels: tuple[GridLevel, ...]
    occupancy_resolution: int
    step: float
    cone: float
    near: float

    @property
    def grid(self) -> GridLayout:
        return GridLayout(3, GRID_FEATURES, self.levels)

    @property
    def parameter_count(self) -> int:
        return WEIGHT_COUNT + self.grid.rows * GRID_FEATURES

    def split(self, parameters: Tensor) -> tuple[list[Tensor], Tensor]:
        """Views of each layer's weights, and of the table."""
        parts = parameters[:WEIGHT_COUNT].split([math.prod(shape) for shape in LAYER_SHAPES])
        weights = [part.view(shape) for part, shape in zip(parts, LAYER_SHAPES, strict=True)]
        return weights, parameters[WEIGHT_COUNT:].view(-1, GRID_FEATURES)

    def initial_parameters(self, seed: int, device: torch.device | str = "cpu") -> Tensor:
        generator = torch.Generator(device).manual_seed(seed)
        parameters = torch.empty(self.parameter_count, device=device)
        weights, table = self.split(parameters)
        for weight in weights:
            torch.nn.init.xavier_uniform_(weight, generator=generator)
        table.uniform_(-1e-4, 1e-4, generator=generator)
        return parameters


class Render(NamedTuple):
    colour: Tensor
    """[height, width, 3]: sRGB in [0, 1], over the background."""
    opacity: Tensor
    """[height, width]"""
    depth: Tensor
    """[height, width]: distance along the ray in the capture's units, times the opacity."""


class Renderer(Protocol):
    """A field, alone or with meshes in it."""

    @property
    def device(self) -> torch.device: ...

    @property
    def space(self) -> SceneSpace: ...

    def render(
        self,
        camera: Camera,
        background: Sequence[float] = WHITE,
        min_transmittance: float = 0.01,
        out_device: torch.device | str | None = None,
    ) -> Render: ...


class RadianceField:
    """All that rendering needs. `parameters` holds the layers' weights and then the grid's table,
    and `bricks` is as in `OccupancyGrid`."""

    def __init__(
        self, space: SceneSpace, shape: FieldShape, parameters: Tensor, bricks: Tensor
    ) -> None:
        self.space, self.shape = space, shape
        self.parameters, self.bricks = parameters, bricks
        self.half_parameters = parameters.half() if parameters.is_cuda else None
        cells = [space.levels, *[shape.occupancy_resolution] * 3]
        self.arguments = (
            parameters,
            self.half_parameters,
            *shape.grid.arguments(),
            space.aabb,
            cells,
            shape.step,
            shape.cone,
            shape.near,
            bricks,
        )
        """What every native operator on a field begins with."""

    @property
    def device(self) -> torch.device:
        return self.parameters.device

    def to(self, device: torch.device | str) -> "RadianceField":
        return RadianceField(
            self.space, self.shape, self.parameters.to(device), self.bricks.to(device)
        )

    def render(
        self,
        camera: Camera,
        background: Sequence[float] = WHITE,
        min_transmittance: float = 0.01,
        out_device: torch.device | str | None = None,
        far: Tensor | None = None,
    ) -> Render:
        """One sample a pixel, from a camera in the capture's own world.

        Working memory is bounded, whatever the picture's size. The result is on `out_device`, or
        else on the field's.

        Args:
            min_transmittance: a ray stops, and counts as opaque, once less light than this is left.
            far: [height, width]: the distance along each ray, in the capture's units, at which it
                ends. Infinity is no limit, and NaN gives the background.
        """
        row = self.space.camera_row(camera)
        width, height = camera.width, camera.height
        if far is not None and far.shape != (height, width):
            raise ValueError(f"far must have shape {[height, width]}, not {list(far.shape)}")
        rest = list(background), min_transmittance, self.space.scale

        def render_rows(first: int, rows: int) -> Sequence[Tensor]:
            ends = None if far is None else far[first : first + rows].detach().to(self.parameters)
            return tuple(ops.field_render(*self.arguments, row, width, first, rows, *rest, ends))

        device = self.device if out_device is None else out_device
        band = max(_BAND_PIXELS // width, 1)
        if height <= band:
            return Render(*(part.to(device) for part in render_rows(0, height)))
        sizes = (height, width, 3), (height, width), (height, width)
        result = Render(*(torch.empty(size, device=device) for size in sizes))
        for first in range(0, height, band):
            rows = min(band, height - first)
            for target, part in zip(result, render_rows(first, rows), strict=True):
                target[first : first + rows] = part
        return result
