"""A field's architecture, and how it is laid out in a scene."""

import json
from dataclasses import asdict, dataclass, replace

from raygrid._core.checks import check_choice, check_range
from raygrid._core.native import ops
from raygrid.encoding.grid_layout import GridLayout, GridLevel, index_level, round_up, to_float32
from raygrid.encoding.hash_grid import growth_between
from raygrid.nerf.model.space import SceneSpace

BUILT_SIZES: dict[str, dict[str, int]] = json.loads(ops.field_sizes())
"""The architectures that have fused kernels, by name. The first is the default."""
_DEFAULT = next(iter(BUILT_SIZES.values()))
_RANGES = {
    "levels": (1, 64),
    "width": (1, 128),
    "latent": (1, 128),
    "density_layers": (1, 16),
    "colour_layers": (1, 16),
    "view_degree": (1, 8),
}


@dataclass(frozen=True)
class FieldConfig:
    """A radiance field's architecture. The sizes of `named` have fused kernels, and any other
    trains on the autograd engine.

    Args:
        levels: the hash grid's levels.
        features: each level's features: 1, 2, 4 or 8.
        width: the width of every hidden layer.
        latent: the density network's outputs, of which the first is the log density.
        density_layers: the density network's hidden layers.
        colour_layers: the colour network's hidden layers.
        view_degree: the degree of the view direction's spherical harmonics.
        log2_table_size: the most rows of a level, as a power of two. By default it follows from
            the photos and the device.

    >>> FieldConfig.named("large").levels > FieldConfig().levels
    True
    """

    levels: int = _DEFAULT["levels"]
    features: int = _DEFAULT["features"]
    width: int = _DEFAULT["width"]
    latent: int = _DEFAULT["latent"]
    density_layers: int = _DEFAULT["density_layers"]
    colour_layers: int = _DEFAULT["colour_layers"]
    view_degree: int = _DEFAULT["view_degree"]
    log2_table_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int and (value, name) != (None, "log2_table_size"):
                raise ValueError(f"{name} must be a whole number, not {value!r}")
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        check_choice("features", self.features, (1, 2, 4, 8))
        if self.log2_table_size is not None:
            check_range("log2_table_size", self.log2_table_size, 3, 28)

    @classmethod
    def named(cls, name: str) -> "FieldConfig":
        """One of the sizes that have fused kernels.

        Args:
            name: "base", the default, or "large".
        """
        check_choice("the field's size", name, tuple(BUILT_SIZES))
        return cls(**BUILT_SIZES[name])

    @property
    def size(self) -> str | None:
        """Its name, if it has fused kernels."""
        return next((k for k, size in BUILT_SIZES.items() if replace(self, **size) == self), None)


@dataclass(frozen=True)
class FieldLayout:
    """A config as it is fitted to one capture. Lengths are in scene space.

    Args:
        config: the architecture.
        space: where the scene is in the capture's world.
        grid_levels: each level's resolution, and its rows of the table.
        occupancy_resolution: the cells along each axis of each occupancy level.
        step: the shortest marching step.
        cone: a step at distance t is at least `cone * t` long.
        near: the distance at which rays start.
    """

    config: FieldConfig
    space: SceneSpace
    grid_levels: tuple[GridLevel, ...]
    occupancy_resolution: int
    step: float
    cone: float
    near: float

    @property
    def grid(self) -> GridLayout:
        """The hash grid's layout."""
        return GridLayout(3, self.config.features, self.grid_levels)


def plan_levels(
    count: int, coarsest: float, finest: float, log2_table_size: int
) -> tuple[GridLevel, ...]:
    """Levels that hold every vertex, or else are hashed into a power of two of rows."""
    growth = growth_between(coarsest, finest, count)
    levels, first = [], 0
    for level in range(count):
        scale = float(round(coarsest * growth**level) - 1)
        side = int(scale) + 2
        rows = min(round_up(side**3, 8), 2**log2_table_size)
        levels.append(index_level(3, to_float32(scale), side, range(first, first + rows)))
        first += rows
    return tuple(levels)
