"""Drives the native training step to a budget of steps or seconds."""

import math
import struct
import time
from collections import deque
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from raygrid._core.native import ops
from raygrid.nerf.data.bounds import clear_distance, fit_space
from raygrid.nerf.data.photos import PhotoSet
from raygrid.nerf.model.field import RadianceField
from raygrid.nerf.runtime.ranks import Ranks
from raygrid.nerf.training.exposure import Exposures
from raygrid.nerf.training.replicas import GradientExchange, PooledPhotos
from raygrid.nerf.training.residency import ResidentPhotos, room_for_photos
from raygrid.nerf.training.settings import Settings
from raygrid.rendering.occupancy import OccupancyGrid

ROUND_STEPS = 16
"""The occupancy grid is refreshed after this many steps, and a CUDA graph holds that much."""
_FULL_REFRESH_STEPS = 256
_EMPTY_PERIOD = 8
_RAY_WORDS = 16
_AMPLE_PIXELS, _MOST_SCARCITY = 2**25, 16
_RANK_SEED_STRIDE = 0x9E3779B97F4A7C15


class StepFigures(NamedTuple):
    """The native TrainingState. From `rays` on, the figures are the last step's."""

    step: int
    ray_count: int
    skipped_steps: int
    loss_scale: float
    rays: int = 0
    dropped_rays: int = 0
    samples: int = 0
    loss: float = 0.0
    squared_error: float = 0.0

    @classmethod
    def read(cls, words: Tensor) -> "StepFigures":
        return cls(*struct.unpack("3if3i2f", words.cpu().numpy().tobytes()))

    def as_words(self) -> Tensor:
        return torch.tensor(struct.unpack("9i", struct.pack("3if3i2f", *self)), dtype=torch.int32)

    @property
    def psnr(self) -> float:
        return -10 * math.log10(max(self.squared_error, 1e-10))


@dataclass(frozen=True)
class Budget:
    """When a run ends, counting all of it, resumed or not. With both, whichever comes first."""

    seconds: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if self.seconds is None and self.steps is None:
            raise ValueError("a budget needs seconds or steps")
        for name, value in (("seconds", self.seconds), ("steps", self.steps)):
            if value is not None and not 0 < value < 2**31:
                raise ValueError(f"{name} must be positive and below 2^31, not {value}")

    def spent(self, seconds: float, steps: int) -> float:
        return max(seconds / (self.seconds or math.inf), steps / (self.steps or math.inf))


def _warm_up_share(
    settings: Settings, budget: Budget, steps: int, spent: float, on_gpu: bool
) -> float:
    """How far the warm-up has come after `steps`, from 0 to 1."""
    # A run of a few hundred steps has none to spare.
    length = min(settings.warmup_steps, (budget.steps or math.inf) ** 2 / 8192)
    # A GPU's first rounds also load its kernels, so there the clock leaves it at least 128 steps.
    by_budget = min(8 * spent, steps / 128) if on_gpu else 8 * spent
    return min(max(steps / max(length, 1), by_budget), 1)


class Trainer:
    """Fits a field to photos. Given a `field`, it goes on from that one.

    With `ranks`, `photos` is this rank's share, and all ranks train one field together.

    Attributes:
        state: the tensors, beside the field's, from which a run resumes.
        exposures: `table[:, :3]` is the gain by which each photo shows the field's colours.
        rays: the last step's rays, as rows of the native TrainingRay.
    """

    def __init__(
        self,
        photos: PhotoSet,
        device: torch.device | str,
        settings: Settings | None = None,
        field: RadianceField | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.settings = settings = settings or Settings()
        self.device = device = torch.device(device)
        self.ranks = ranks = ranks or Ranks(device)
        pooled = PooledPhotos(photos, ranks) if ranks.joined else photos
        # Machines may round differently, so the first rank's findings hold for all.
        space = field.space if field else ranks.gather(fit_space(pooled))[0]
        shape = field.shape if field else settings.field_shape(space, pooled.cameras, device)
        shape = ranks.gather(shape)[0]
        resolution = shape.occupancy_resolution
        occupancy = OccupancyGrid(space.aabb, resolution, space.levels, device=device)
        near = max(shape.near, clear_distance(pooled.frames) / space.scale)
        occupancy.cull_unseen([space.to_scene(camera) for camera in pooled.cameras], near)
        if field is None:
            parameters = shape.initial_parameters(settings.seed, device)
            for tensor in (parameters, occupancy.density, occupancy.bricks):
                ranks.copy_from_first(tensor)
            field = RadianceField(space, shape, parameters, occupancy.bricks)
        self.field = field = field if field.device == occupancy.bricks.device else field.to(device)

        budget = settings.samples_a_step(device, ranks.count)
        # At first a ray crosses the whole grid, and the ray count can only double each step.
        first = StepFigures(0, max(int(budget * shape.step / 8), 1), 0, loss_scale=128.0)
        own_rows = pooled.own_rows if isinstance(pooled, PooledPhotos) else range(len(photos))
        self.exposures = Exposures(len(pooled), own_rows, device, ranks)
        self.state = {
            "first_moments": torch.zeros_like(field.parameters),
            "second_moments": torch.zeros_like(field.parameters),
            "density": occupancy.density,
            "figures": first.as_words().to(device),
            "exposures": self.exposures.table,
        }
        self.steps, self.seconds = 0, 0.0
        weight = len(photos) / len(pooled)
        self._exchange = GradientExchange(ranks, field.parameters, weight) if ranks.joined else None
        self.gradients = (
            self._exchange.gradients if self._exchange else torch.zeros_like(field.parameters)
        )
        self.control = torch.zeros(3, device=device)
        self.rays = torch.zeros(max(budget // 2, 64), _RAY_WORDS, device=device)
        limit = settings.photo_bytes or room_for_photos(device)
        self.photos = ResidentPhotos(photos, space, device, limit, max(budget // 4, 1))
        self.sample_budget = budget
        pixels = sum(camera.width * camera.height for camera in pooled.cameras)
        self._scarcity = min(max(_AMPLE_PIXELS / pixels, 1), _MOST_SCARCITY)
        # Room for the count's noise, and for one ray of any likely length.
        self.sample_capacity = budget + budget // 4 + 4096
        self._graph: torch.cuda.CUDAGraph | None = None
        self._kernels_loaded = False
        if device.type == "cuda":
            self._check_room_for_steps()

    def _check_room_for_steps(self) -> None:
        """Runs out of memory here if at all: inside an operator, some versions of torch also print
        a C++ trace. Direct steps and the graph each take their own scratch."""
        scratch = 256 * self.sample_capacity + 128 * len(self.rays) + 2**25
        torch.empty(2 * scratch, dtype=torch.uint8, device=self.device)
        torch.cuda.empty_cache()

    def restore(self, state: Mapping[str, Tensor], seconds: float) -> None:
        """Takes up an earlier trainer's `state`, on any device, and its time spent."""
        # Exposures may be absent or of other photos, and are soon fitted afresh.
        stored = state.get("exposures") if self.settings.exposure_rate > 0 else None
        exposures_suit = stored is not None and stored.shape == self.exposures.table.shape
        for name, tensor in self.state.items():
            if name != "exposures" or exposures_suit:
                tensor.copy_(state[name])
        self.exposures.share_out()
        self.steps, self.seconds = self.figures().step, seconds

    def figures(self) -> StepFigures:
        """Waits for the device."""
        return StepFigures.read(self.state["figures"])

    def compute_gradients(self) -> None:
        """The first half of a step. `gradients * control[2]` is then the mean loss's gradient."""
        s, space = self.settings, self.field.space
        ops.field_gradients(
            *self.field.arguments,
            *self.photos.tensors,
            self.state["figures"],
            self.control,
            self.rays,
            self.gradients,
            (s.seed + self.ranks.rank * _RANK_SEED_STRIDE) % 2**63,
            self.sample_budget,
            self.sample_capacity,
            s.min_transmittance,
            s.huber_delta,
            s.distortion_weight,
            s.distortion_steps,
            s.damping_distance * space.camera_distance,
            self.exposures.own,
            s.clearing_weight,
            space.camera_distance,
            s.clearing_steps if space.levels > 1 else 0,
        )
        if self._exchange is not None:
            self._exchange.combine(self.control, self.state["figures"])

    def apply_gradients(self) -> None:
        """The second half of a step, at the learning rate `control[0]`."""
        field, state = self.field, self.state
        moments = state["first_moments"], state["second_moments"]
        arrays = field.parameters, self.gradients, *moments, field.half_parameters
        ops.adam_step(*arrays, self.control, *self.settings.betas, 1e-15, True)

    def decay_parameters(self) -> None:
        """A round's weight decay at once: each step touches only some of the table's rows."""
        share = min(self.sample_budget * self.ranks.count / 2**18, 1)
        rate = ROUND_STEPS * share * self.settings.weight_decay
        arrays = self.field.parameters, self.field.half_parameters
        ops.field_decay(*arrays, self.control[:1], rate, rate * self._scarcity)

    def refit_exposures(self) -> None:
        """From the rays since the last call. They settle as the learning rate falls."""
        s = self.settings
        highest = max(s.learning_rate, s.final_learning_rate, 1e-30)
        self.exposures.refit(self.control[:1], s.exposure_rate / highest)

    def refresh_occupancy(self) -> None:
        s = self.settings
        threshold = s.occupancy_opacity / self.field.shape.step
        tensors = self.state["density"], self.state["figures"]
        schedule = s.occupancy_decay, threshold, _FULL_REFRESH_STEPS, _EMPTY_PERIOD
        ops.field_refresh_occupancy(*self.field.arguments, *tensors, s.seed, *schedule)
        # A GPU sums its threshold in no fixed order, so a cell on the edge could go either way.
        self.ranks.copy_from_first(self.field.bricks)

    def train(self, seconds: float | None = None, steps: int | None = None) -> StepFigures:
        """Trains until the whole run has taken this long, or this many steps."""
        for _ in self.run(Budget(seconds, steps)):
            pass
        return self.figures()

    def run(self, budget: Budget) -> Generator[StepFigures, None, None]:
        """Trains, and yields figures as they arrive. To stop early, close the iterator.

        Ranks keep one clock, so that they take the same steps at the same learning rates.
        """
        self.seconds = self.ranks.greatest(self.seconds)
        on_gpu = self.device.type == "cuda"
        origin = time.perf_counter() - self.seconds
        rounds = _RoundsInFlight(self.device) if on_gpu else None
        lead = 0.0  # How long the work queued last will take.
        try:
            while (spent := budget.spent(self.seconds + lead, self.steps)) < 1:
                left = (budget.steps or 2**31) - self.steps
                count = min(ROUND_STEPS - self.steps % ROUND_STEPS, left) if on_gpu else 1
                warmth = _warm_up_share(self.settings, budget, self.steps + count, spent, on_gpu)
                self.control[:1].fill_(warmth * self.settings.learning_rate_at(spent))
                # At first, density says little of where an unbounded scene's surfaces are. One that
                # is emptied then seldom returns, and floaters take its place.
                self._advance(count, refresh=warmth >= 0.5 or self.field.space.levels == 1)
                figures = rounds.follow(self.state["figures"]) if rounds else self.figures()
                now = self.ranks.greatest(time.perf_counter() - origin)
                lead, self.seconds = now - self.seconds if on_gpu else 0.0, now
                if figures is not None:
                    yield figures
        finally:
            if on_gpu:
                torch.cuda.current_stream(self.device).synchronize()
            self.seconds = time.perf_counter() - origin

    def _queue_steps(self, count: int, refresh: bool = True) -> None:
        for _ in range(count):
            self.compute_gradients()
            self.apply_gradients()
        if (self.steps + count) % ROUND_STEPS == 0:
            self.decay_parameters()
            self.refit_exposures()
            if refresh:
                self.refresh_occupancy()

    def _advance(self, count: int, refresh: bool) -> None:
        self.photos.rotate(self.steps)
        # The first whole round runs directly, which loads the kernels before any capture. Ranks
        # always do: gloo cannot be captured, and a graph that holds NCCL blocks its shutdown.
        is_whole = count == ROUND_STEPS and refresh
        if not (is_whole and self._kernels_loaded) or self.ranks.joined:
            self._queue_steps(count, refresh)
            self._kernels_loaded |= is_whole
        else:
            with torch.cuda.device(self.device):
                self._graph = self._graph or self._capture_round()
                self._graph.replay()
        self.steps += count

    def _capture_round(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also wait for the device and collect garbage.
        with torch.cuda.stream(torch.cuda.Stream(self.device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._queue_steps(ROUND_STEPS)
            finally:
                graph.capture_end()
        return graph


class _RoundsInFlight:
    """Keeps the host one round ahead of the GPU: it never idles, and the clock stays true."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._pending: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def follow(self, figures: Tensor) -> StepFigures | None:
        """Notes the end of a round, and waits for the figures of the one before."""
        copy = figures.to("cpu", non_blocking=True)
        self._pending.append((copy, self._stream.record_event()))
        if len(self._pending) < 2:
            return None
        words, event = self._pending.popleft()
        event.synchronize()
        return StepFigures.read(words)
