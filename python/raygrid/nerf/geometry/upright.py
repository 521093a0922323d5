"""The upright frame of a run, which all its exports and crops share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raygrid.nerf.cameras.up import up_direction
from raygrid.nerf.geometry.survey import Survey
from raygrid.nerf.model.base import Field
from raygrid.nerf.model.mesh import axes_about
from raygrid.rendering.camera import Camera


@dataclass(frozen=True, eq=False)
class UprightFrame:
    """Axes in the capture's world, at its scale, of which z is up."""

    axes: Tensor
    """float64 [3, 3]: x, y and z as columns."""
    origin: Tensor
    """float64 [3]"""

    def from_capture(self, points: Tensor) -> Tensor:
        """The coordinates of points in this frame.

        Args:
            points: float64 [..., 3], in the capture's world.
        """
        return (points - self.origin) @ self.axes


def upright_frame(field: Field, cameras: Sequence[Camera]) -> UprightFrame:
    """The frame in which a scene stands upright, with the middle of its base at the origin.

    Args:
        field: the scene.
        cameras: those it was trained with, as in `Checkpoint.upright_cameras`.
    """
    survey = Survey(field, cameras)
    axes = axes_about(up_direction(cameras), "up")
    low, high = survey.foreground(axes).double()
    base = low.lerp(high, low.new_tensor([0.5, 0.5, 0]))
    centre = torch.tensor(field.space.centre, dtype=torch.float64)
    return UprightFrame(axes, centre + field.space.scale * axes @ base)
