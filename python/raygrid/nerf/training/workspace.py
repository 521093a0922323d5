"""The buffers that a trainer's engines work on. Their addresses never change, so that a CUDA graph
can replay a step."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from raygrid._core.structs import Structs
from raygrid.nerf.model.base import Field
from raygrid.nerf.training.exposure import Exposures
from raygrid.nerf.training.parameters import FlatParameters
from raygrid.nerf.training.residency import ResidentPhotos
from raygrid.nerf.training.settings import Settings

ROUND_STEPS = 16
"""The occupancy grid is refreshed after this many steps, and a CUDA graph holds that much."""
FULL_REFRESH_STEPS = 256
EMPTY_PERIOD = 8
"""After `FULL_REFRESH_STEPS`, an empty cell is looked at in one refresh of this many."""


@dataclass(frozen=True)
class StepStatistics:
    """The native TrainingState. From `rays` on, the members describe the last step."""

    step: int
    ray_count: int
    skipped_steps: int
    loss_scale: float
    rays: int
    dropped_rays: int
    samples: int
    loss: float
    squared_error: float

    @property
    def psnr(self) -> float:
        return -10 * math.log10(max(self.squared_error, 1e-10))


@dataclass
class Workspace:
    settings: Settings
    field: Field
    parameters: FlatParameters
    photos: ResidentPhotos
    exposures: Exposures
    occupancy_density: Tensor
    """As `OccupancyGrid.density`."""
    state: Structs
    """The TrainingState."""
    control: Structs
    """The AdamControl. A step's mean gradient is `parameters.gradients` times its scale."""
    rays: Structs
    """The last step's TrainingRays."""
    feedback: Structs
    """Their RayFeedback, after a step that was asked for it."""
    depth: dict[str, Any]
    """The depth maps, as the native operators take them."""
    seed: int
    """This rank's own."""
    sample_budget: int
    sample_capacity: int

    @property
    def sampler_arguments(self) -> dict[str, Any]:
        """For the native operators that draw rays."""
        buffers = {"state": self.state.data, "rays": self.rays.data}
        return self.photos.arguments | buffers | self.depth | {"seed": self.seed}

    @property
    def occupancy_threshold(self) -> float:
        return self.settings.occupancy_opacity / self.field.layout.step
