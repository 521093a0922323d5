"""The fused engine: the built-in field and losses, in a few native kernels a step."""

from typing import Any

from raygrid._core.native import ops
from raygrid.nerf.model.field import RadianceField
from raygrid.nerf.training.workspace import EMPTY_PERIOD, FULL_REFRESH_STEPS, Workspace

_LOSS_SETTINGS = ops.field_loss_settings().split()
_TABLE = "grid.table"


class FusedEngine:
    def __init__(self, work: Workspace, field: RadianceField) -> None:
        self._work, parameters = work, work.parameters
        half_table = (
            None if parameters.half is None else parameters.by_name(parameters.half)[_TABLE]
        )
        self._field_arguments = field.native_arguments(parameters.before(_TABLE), half_table)

    def compute_gradients(self, with_feedback: bool) -> None:
        work = self._work
        ops.field_gradients(
            **self._step_arguments(),
            control=work.control.data,
            gradients=work.parameters.gradients[: self._parameter_count],
            exposures=work.exposures.own.data,
            feedback=work.feedback.data if with_feedback else None,
        )

    def trace_rays(self) -> None:
        """Draws the next step's rays, and finds where each turns opaque."""
        ops.field_trace_rays(**self._step_arguments())

    def refresh_occupancy(self) -> None:
        work = self._work
        ops.field_refresh_occupancy(
            **self._field_arguments,
            density=work.occupancy_density,
            state=work.state.data,
            seed=work.settings.seed,
            decay=work.settings.occupancy_decay,
            threshold=work.occupancy_threshold,
            warmup_steps=FULL_REFRESH_STEPS,
            empty_period=EMPTY_PERIOD,
        )

    @property
    def _parameter_count(self) -> int:
        return sum(self._field_arguments[name].numel() for name in ("weights", "table"))

    def _step_arguments(self) -> dict[str, Any]:
        work, settings = self._work, self._work.settings
        camera_distance = work.field.space.camera_distance
        return {
            **self._field_arguments,
            **work.sampler_arguments,
            **{name: getattr(settings, name) for name in _LOSS_SETTINGS},
            "sample_budget": work.sample_budget,
            "sample_capacity": work.sample_capacity,
            "min_transmittance": settings.min_transmittance,
            "camera_distance": camera_distance,
            "damping_distance": settings.damping_distance * camera_distance,
        }
