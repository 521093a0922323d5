"""What a training run may vary, and the defaults that it takes from the capture and the device."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from raygrid._core.checks import check_range
from raygrid.nerf.model.field import FieldShape, plan_levels
from raygrid.nerf.model.space import SceneSpace
from raygrid.rendering.camera import Camera

_RANGES = {
    "seed": (0, 2**63 - 1),
    "sample_budget": (1, 2**25),
    "log2_table_size": (3, 28),
    "photo_bytes": (1, 2**63 - 1),
    "cone": (0, 1),
    "near": (0, 1),
    "damping_distance": (0, 100),
    "learning_rate": (0, 1e38),
    "final_learning_rate": (0, 1),
    "hold": (0, 1),
    "distortion_weight": (0, 1e38),
    "distortion_steps": (0, 2**31 - 1),
    "min_transmittance": (0, 0.5),
    "occupancy_decay": (0, 1),
    "weight_decay": (0, 1),
    "warmup_steps": (0, 2**31 - 1),
    "clearing_weight": (0, 1e38),
    "clearing_steps": (0, 2**31 - 1),
    "exposure_rate": (0, 1),
}


@dataclass(frozen=True)
class Settings:
    """One set of defaults serves every capture. `None` is chosen from the device and the photos."""

    seed: int = 0
    sample_budget: int | None = None
    """Samples a step, over all ranks together. The ray count adapts to it."""
    log2_table_size: int | None = None
    cells_per_pixel: float = 1.5
    """The finest grid level's cells across one pixel, at the scene's centre."""
    pixels_per_step: float = 0.75
    """A marching step's length, in pixels at the scene's centre."""
    cone: float = 1 / 256
    """In an unbounded scene, a step's length as a share of its distance."""
    near: float = 0.05
    """As a share of the typical camera distance, as is `damping_distance`."""
    damping_distance: float = 0.2
    learning_rate: float = 2e-2
    final_learning_rate: float = 1e-4
    hold: float = 0.5
    """The share of the budget after which the learning rate falls, in a straight line."""
    betas: tuple[float, float] = (0.9, 0.99)
    huber_delta: float = 1.0
    distortion_weight: float = 4e-3
    distortion_steps: int = 512
    """The distortion loss is brought in over this many steps."""
    min_transmittance: float = 1e-3
    occupancy_decay: float = 0.9
    occupancy_opacity: float = 0.01
    """A cell is occupied if a step through it would be at least this opaque."""
    photo_bytes: int | None = None
    """The most device memory for photos. Beyond it, a share of them rotates from host memory."""
    weight_decay: float = 0.015
    """As in AdamW, for a step of 2^18 samples or more, and less in proportion for a smaller one.
    Without it, a long run's parameters drift and held-out views stop improving. The grid's
    table takes more if the photos have under 2^25 pixels in all, in proportion, up to 16 times."""
    warmup_steps: int = 256
    """The learning rate rises over this many steps, or sooner on a short budget.
    In an unbounded scene, no cell is emptied in the first half of them."""
    clearing_weight: float = 1.5e-3
    """In an unbounded scene, the cost at first of density within the typical camera distance of a
    camera. It keeps bare walls from settling close by."""
    clearing_steps: int = 320
    """That cost falls to nothing over this many steps."""
    exposure_rate: float = 0.5
    """How fast each photo's exposure and white balance are fitted. Zero takes them as equal."""

    def __post_init__(self) -> None:
        positive = "cells_per_pixel", "pixels_per_step", "cone", "learning_rate", "huber_delta"
        for name in (*positive, "sample_budget", "occupancy_opacity"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive, not {value}")
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_range(name, value, low, high)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {self.betas}")

    def samples_a_step(self, device: torch.device, ranks: int = 1) -> int:
        """For each rank. By default each takes as many as it would alone."""
        if self.sample_budget is not None:
            return math.ceil(self.sample_budget / ranks)
        return 2**18 if device.type == "cuda" else 2**14

    def learning_rate_at(self, progress: float) -> float:
        fall = min(max(progress - self.hold, 0) / max(1 - self.hold, 1e-9), 1)
        return self.learning_rate + fall * (self.final_learning_rate - self.learning_rate)

    def field_shape(
        self, space: SceneSpace, cameras: Sequence[Camera], device: torch.device
    ) -> FieldShape:
        on_gpu = device.type == "cuda"
        focal_length = statistics.median((camera.fx + camera.fy) / 2 for camera in cameras)
        # Pixels across the innermost box. A CPU cannot train more than a few hundred in minutes.
        pixels = min(max(2 * focal_length / space.camera_distance, 64), 2048 if on_gpu else 384)
        bounded = space.levels == 1
        finest = pixels * self.cells_per_pixel * (1 if bounded else 2)
        table_size = self.log2_table_size or min(
            math.ceil(math.log2(pixels**2)) + on_gpu, 19 if on_gpu else 16
        )
        cone = 0.0 if bounded else self.cone * (1 if on_gpu else 2)
        step = 2 * self.pixels_per_step / min(pixels, 1024)
        return FieldShape(
            levels=plan_levels(16, max(finest, 32), table_size),
            occupancy_resolution=128 if pixels > 384 else 64,
            step=step if bounded else cone * space.camera_distance / 2,
            cone=cone,
            near=self.near * space.camera_distance,
        )
