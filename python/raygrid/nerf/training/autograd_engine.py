"""The autograd engine: any field and any extra loss, on the public operators.

A step has three parts: the forward pass, the extra loss, and the backward pass. For the built-in
field on a GPU, the first and the last are CUDA graphs. The extra loss is called between them, so
that it may hold any Python.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid._core.structs import Structs
from raygrid.nerf.runtime.errors import RaygridError
from raygrid.nerf.training.batch import Batch, ExtraLoss
from raygrid.nerf.training.fused_engine import FusedEngine
from raygrid.nerf.training.graphs import capture_graph
from raygrid.nerf.training.workspace import EMPTY_PERIOD, FULL_REFRESH_STEPS, Workspace
from raygrid.reference.losses import StepRays, is_clipped, step_loss, step_rays
from raygrid.rendering import volume
from raygrid.rendering.samples import Samples

_TILE = 16  # The fused CUDA step pads each ray's samples to a multiple of this.
_DIRECT_STEPS = 2  # These load the kernels, which a capture cannot do.
_MOST_SKIPPED_STEPS = 64  # In a row. The loss scale reaches its floor in fewer.
_RAY_OUTPUTS = "colour", "opacity", "depth"


@dataclass
class _Forward:
    loss: Tensor
    """Summed over the rays."""
    loss_scale: Tensor
    kept_count: Tensor
    inputs: dict[str, Tensor]
    """The parts of a `Batch` that have a row for each ray and no gradient."""
    samples: Samples
    rays: dict[str, Tensor]
    """What the RayFeedback's members are gradients by, if they are wanted."""
    outputs: dict[str, Tensor]
    leaves: dict[str, Tensor]
    """The outputs as the extra loss gets them. Their `grad` goes on to the backward pass."""


_Graphs = tuple[torch.cuda.CUDAGraph, _Forward, torch.cuda.CUDAGraph]


class AutogradEngine:
    """Args:
    fused: the fused engine, if it serves this field. It then finds where each ray turns opaque
        and refreshes the occupancy grid, neither of which has a gradient.
    """

    def __init__(
        self, work: Workspace, extra_loss: ExtraLoss | None, fused: FusedEngine | None
    ) -> None:
        self._work, self._extra_loss, self._fused = work, extra_loss, fused
        self._on_gpu = work.field.device.type == "cuda"
        self._is_static = self._on_gpu and fused is not None
        self._sums = Structs.of("StepSums", work.field.device)
        self._graphs: dict[bool, _Graphs] = {}
        self._gradients = work.parameters.by_name(work.parameters.gradients)
        self._steps = {False: 0, True: 0}
        self._skipped_in_a_row = self._skipped = 0

    @torch.enable_grad()
    def compute_gradients(self, with_feedback: bool) -> None:
        work, state = self._work, self._work.state.read()
        self._watch_for_overflow(state["skipped_steps"])
        count = min(max(state["ray_count"], 1), len(work.rays))
        self._steps[with_feedback] += 1
        if not self._is_static or self._steps[with_feedback] <= _DIRECT_STEPS:
            forward = self._forward(len(work.rays) if self._is_static else count, with_feedback)
            self._add_extra_loss(forward, count, state["step"])
            self._backward(forward)
            return
        if with_feedback not in self._graphs:
            self._graphs[with_feedback] = self._capture(with_feedback)
        forward_graph, forward, backward_graph = self._graphs[with_feedback]
        forward_graph.replay()
        self._add_extra_loss(forward, count, state["step"])
        backward_graph.replay()

    def refresh_occupancy(self) -> None:
        if self._fused is not None:
            return self._fused.refresh_occupancy()
        work, grid = self._work, self._work.field.occupancy_grid()

        def per_contracted_length(points: Tensor) -> Tensor:
            return work.field.evaluate(points, None)[0] * points.abs().amax(1).clamp_min(1)

        grid.density = work.occupancy_density
        fraction = 1 if int(work.state["step"]) <= FULL_REFRESH_STEPS else 1 / EMPTY_PERIOD
        threshold, decay = work.occupancy_threshold, work.settings.occupancy_decay
        return grid.update(per_contracted_length, threshold, decay, fraction)

    def _watch_for_overflow(self, skipped: int) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped > self._skipped else 0
        self._skipped = skipped
        if self._skipped_in_a_row > _MOST_SKIPPED_STEPS:
            raise RaygridError(
                f"the gradient has been NaN or infinite for {_MOST_SKIPPED_STEPS} steps in a row; "
                "look for the cause in the field or the extra loss"
            )

    def _capture(self, with_feedback: bool) -> _Graphs:
        device = self._work.field.device
        stream = torch.cuda.Stream(device)
        with capture_graph(stream) as forward_graph:
            forward = self._forward(len(self._work.rays), with_feedback)
        with capture_graph(stream, forward_graph) as backward_graph:
            self._backward(forward)
        # Autograd's own graph would tie the parameters to the capture's stream.
        forward = replace(forward, loss=forward.loss.detach(), outputs={}, rays={})
        return forward_graph, forward, backward_graph

    def _draw(self, count: int) -> tuple[Structs, Tensor, Tensor, Samples]:
        work, field, layout = self._work, self._work.field, self._work.field.layout
        if self._fused is None:
            ops.field_draw_rays(**work.sampler_arguments)
        else:
            self._fused.trace_rays()
        rays = work.rays.rows(slice(count))
        origins, directions, jitter = (rays[k].clone() for k in ("origin", "direction", "jitter"))
        if self._fused is None:
            threshold = work.settings.min_transmittance
            samples = field.visible_samples(origins, directions, threshold, jitter=jitter)
        else:
            samples = field.occupancy_grid().march(
                origins,
                directions,
                layout.step,
                cone=layout.cone,
                near=layout.near,
                far=rays["far"] * rays["kept"],
                jitter=jitter,
                capacity=work.sample_budget + 4096 if self._is_static else None,
            )
        return rays, origins, directions, samples

    def _forward(self, count: int, with_feedback: bool) -> _Forward:
        work, field, space = self._work, self._work.field, self._work.field.space
        rays, origins, directions, samples = self._draw(count)
        moving = {"by_origin": origins, "by_direction": directions}
        moving = {name: t.detach().requires_grad_(with_feedback) for name, t in moving.items()}
        with torch.autocast("cuda", torch.float16, self._is_static, cache_enabled=False):
            where = samples.positions(*moving.values()), samples.per_sample(directions)
            density, colour = field.evaluate(*where)
        kept, photo = (rays["kept"] != 0) & ~samples.dropped, rays["photo"].long()
        known = step_rays(rays, work.exposures.own["gain"], kept, origins)
        step = work.state["step"][0].float()
        loss = step_loss(
            field.layout, work.settings, step, known, samples, (density, colour), volume
        )
        kept_count = kept.sum()
        with torch.no_grad():
            rays["kept"].copy_(kept)
            counts = rays["samples"] if self._fused else samples.offsets.diff()
            slots = (counts + _TILE - 1) // _TILE * _TILE if self._on_gpu else counts
            error = loss.error * kept[:, None]
            self._sums["samples"].copy_(slots.sum())
            self._sums["dropped_rays"].copy_(work.state["ray_count"].clamp(1, count) - kept_count)
            self._sums["loss"].copy_(loss.reported)
            self._sums["squared_error"].copy_(error.square().sum() / 3)
            self._add_to_exposures(photo, known, loss.blend.values, error)
        forward = _Forward(
            loss.total, work.state["loss_scale"][0].clone(), kept_count, {}, samples, {}, {}, {}
        )
        if with_feedback:
            forward.rays = moving
            work.feedback["shown"][:count] = loss.blend.values.detach() * known.gain
            work.feedback["error"][:count] = loss.error
        if self._extra_loss is None:
            return forward
        forward.inputs = {
            "origins": space.points_to_world(origins),
            "directions": directions,
            "photo": work.exposures.own_rows[photo],
            "pixel": rays["pixel"].long(),
            "target": known.target,
            "kept": kept,
        }
        t_start, t_end = samples.t_start * space.scale, samples.t_end * space.scale
        forward.samples = replace(samples, t_start=t_start, t_end=t_end)
        forward.outputs = {
            "density": density / space.scale,
            "weights": loss.blend.weights,
            "colour": loss.pixels,
            "opacity": loss.blend.opacity,
            "depth": loss.blend.depth * space.scale,
        }
        for name, output in forward.outputs.items():
            forward.leaves[name] = output.detach().requires_grad_()
            forward.leaves[name].grad = torch.zeros_like(output)
        return forward

    def _add_to_exposures(
        self, photo: Tensor, rays: StepRays, colour: Tensor, error: Tensor
    ) -> None:
        """As `Training::add_to_exposure` does."""
        delta, shown = self._work.settings.huber_delta, colour * rays.gain
        counts = rays.kept[:, None] & ~is_clipped(rays.target)
        slope = shown * counts * (2 / 3 * delta) / error.abs().clamp_min(delta)
        table = self._work.exposures.own
        if self._is_static:
            # The spare rays would otherwise all queue at the first photo's sums.
            spread = torch.arange(len(photo), device=photo.device) % len(table)
            photo = photo.where(rays.kept, spread)
        table["slope"].index_add_(0, photo, (slope * error).nan_to_num(0, 0, 0))
        table["curvature"].index_add_(0, photo, (slope * shown).nan_to_num(0, 0, 0))

    def _add_extra_loss(self, forward: _Forward, count: int, step: int) -> None:
        if self._extra_loss is None:
            return
        samples, parameters = forward.samples, self._work.parameters.named
        batch = Batch(
            field=self._work.field,
            step=step,
            samples=replace(
                samples,
                ray_index=samples.ray_index.clamp_max(count - 1),
                offsets=samples.offsets[: count + 1],
                dropped=samples.dropped[:count],
            ),
            **{name: rows[:count] for name, rows in forward.inputs.items()},
            **{k: v[:count] if k in _RAY_OUTPUTS else v for k, v in forward.leaves.items()},
        )
        loss = self._extra_loss(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"extra_loss must return a tensor with one number, not {found}")
        loss = loss.reshape(()) * forward.kept_count
        self._sums["loss"].add_(loss.detach())
        if not loss.requires_grad:
            return
        for name, parameter in parameters.items():
            parameter.grad = self._gradients[name]
        try:
            loss.backward(
                forward.loss_scale, inputs=[*forward.leaves.values(), *parameters.values()]
            )
        finally:
            for parameter in parameters.values():
                parameter.grad = None

    def _backward(self, forward: _Forward) -> None:
        work, parameters = self._work, self._work.parameters
        roots = [(forward.loss, forward.loss_scale)]
        roots += [(output, forward.leaves[name].grad) for name, output in forward.outputs.items()]  # type: ignore[misc]
        outputs, incoming = zip(*(root for root in roots if root[0].requires_grad), strict=True)
        inputs = [*parameters.named.values(), *forward.rays.values()]
        found = torch.autograd.grad(outputs, inputs, incoming, allow_unused=True)
        for total, gradient in zip(self._gradients.values(), found, strict=False):
            if gradient is not None:
                total.add_(gradient)
        for name, gradient in zip(forward.rays, found[len(self._gradients) :], strict=True):
            rows = work.feedback[name][: len(forward.rays[name])]
            rows[:] = 0 if gradient is None else gradient / forward.loss_scale
        self._sums["overflowed"].copy_(~parameters.gradients.sum().isfinite())
        ops.field_finish_step(
            sums=self._sums.data,
            sample_budget=work.sample_budget,
            max_rays=len(work.rays),
            state=work.state.data,
            control=work.control.data,
        )
