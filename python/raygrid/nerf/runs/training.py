"""Trains on a capture, and writes the run's folder."""

import json
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raygrid.nerf.data.capture import Capture, load_capture
from raygrid.nerf.data.photos import PhotoSet, check_photo
from raygrid.nerf.model.field import RadianceField
from raygrid.nerf.runs.checkpoint import (
    FILE_NAME,
    Checkpoint,
    RunRecord,
    load_checkpoint,
    save_checkpoint,
)
from raygrid.nerf.runs.evaluation import same_pose
from raygrid.nerf.runs.scoring import score_field
from raygrid.nerf.runtime.devices import describe_device, explaining_memory
from raygrid.nerf.runtime.errors import CaptureError, RaygridError
from raygrid.nerf.runtime.files import replacing
from raygrid.nerf.runtime.ranks import Ranks, join_ranks
from raygrid.nerf.training.settings import Settings
from raygrid.nerf.training.trainer import Budget, StepFigures, Trainer
from raygrid.rendering.camera import Camera

DEFAULT_SECONDS = {"cuda": 15.0, "cpu": 120.0}
_AUTOSAVE_SECONDS = 120.0
_MEMORY_ADVICE = "try a larger --downscale, or another --device"


@dataclass(frozen=True)
class Progress:
    figures: StepFigures
    seconds: float
    fraction: float
    """Of the budget."""


@dataclass(frozen=True)
class Run:
    folder: Path
    field: RadianceField
    capture: Capture
    metrics: dict[str, Any]


def train(
    capture: str | Path,
    out: str | Path,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    downscale: int | None = None,
    test_every: int | None = None,
    device: torch.device | str | None = None,
    settings: Settings | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    on_start: Callable[[RadianceField, Capture], None] | None = None,
    distributed: bool = True,
) -> Run:
    """Trains on a capture, and leaves a checkpoint, test renders and metrics.json in `out`.

    `seconds` and `steps` count the whole run, so a resumed run goes on up to them; what is not
    given is as it was. Ctrl-C saves the checkpoint before `KeyboardInterrupt` is raised.

    Args:
        on_start: gets the field before the first step. Training then changes it in place, and
            `on_progress` may render it.
        distributed: under torchrun, or in a process group, all ranks call this and train one field.
    """
    folder, ranks = Path(out), join_ranks(device, distributed)
    device = ranks.device
    ranks.require_same((str(capture), str(out), seconds, steps, settings, resume, overwrite))
    if resume and overwrite:
        raise RaygridError("choose one of --resume and --overwrite")
    if not (resume or overwrite):
        advice = "pass --resume, --overwrite or another --out"
        ranks.from_rank(0, lambda: refuse_existing_run(folder, advice))
    earlier = ranks.from_rank(0, lambda: load_checkpoint(folder, "cpu", True)) if resume else None
    budget = Budget(DEFAULT_SECONDS[device.type])
    if earlier is not None:
        record = earlier.record
        downscale = record.downscale if downscale is None else downscale
        test_every = record.test_every if test_every is None else test_every
        settings, budget = settings or record.settings, record.budget
    if seconds is not None or steps is not None:
        budget = Budget(seconds, steps)
    split = 1 if downscale is None else downscale, 8 if test_every is None else test_every
    loaded = ranks.from_rank(0, lambda: load_capture(capture, *split))
    with explaining_memory(loaded.path, _MEMORY_ADVICE):
        trainer = _start(loaded, ranks, settings, earlier, folder)
        ranks.from_rank(0, lambda: _check_writable(folder))
        if budget.spent(trainer.seconds, trainer.steps) >= 1:
            spent = f"{trainer.steps} steps and {trainer.seconds:.1f} s"
            advice = "--steps and --seconds count the whole run, so give more to train on"
            warnings.warn(f"{folder}: the run has already had {spent}; {advice}", stacklevel=2)
        if on_start is not None:
            on_start(trainer.field, loaded)
        _train_and_save(trainer, loaded, budget, folder, on_progress)
        scores = score_field(trainer.field, loaded.test, pictures=folder / "test", ranks=ranks)
    metrics = ranks.from_rank(0, lambda: _save_metrics(_describe(trainer, loaded) | scores, folder))
    return Run(folder, trainer.field, loaded, metrics)


def _save_metrics(metrics: dict[str, Any], folder: Path) -> dict[str, Any]:
    with replacing(folder / "metrics.json") as partial:
        partial.write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def refuse_existing_run(folder: Path, advice: str) -> None:
    if any((folder / name).exists() for name in (FILE_NAME, "metrics.json")):
        raise RaygridError(f"{folder}: a run is already there; {advice}")


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RaygridError(f"{folder}: cannot make this folder: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise RaygridError(f"{folder}: cannot write in this folder")


def _touch(device: torch.device) -> None:
    torch.zeros(1, device=device)


def _start(
    capture: Capture,
    ranks: Ranks,
    settings: Settings | None,
    earlier: Checkpoint | None,
    folder: Path,
) -> Trainer:
    if len(capture.train) < ranks.count:
        counts = f"{ranks.count} ranks need a training photo each, and it has {len(capture.train)}"
        raise CaptureError(f"{capture.path}: {counts}")
    if earlier is not None:
        _check_same_views(capture, earlier.train_cameras, folder)
    with ranks.failing_together(), ThreadPoolExecutor(4) as pool:
        # While the photos load, CUDA starts, and a damaged test photo is found in good time.
        chores = [
            pool.submit(_touch, ranks.device),
            *(pool.submit(check_photo, frame) for frame in ranks.share(capture.test)),
        ]
        photos = PhotoSet(ranks.share(capture.train))
        for chore in chores:
            chore.result()
    trainer = Trainer(photos, ranks.device, settings, earlier.field if earlier else None, ranks)
    if earlier is not None:
        trainer.restore(earlier.state, earlier.record.seconds)
    return trainer


def _check_same_views(capture: Capture, known: Sequence[Camera], folder: Path) -> None:
    cameras = [frame.camera for frame in capture.train]
    if len(cameras) != len(known) or not all(map(same_pose, cameras, known)):
        raise RaygridError(
            f"{folder}: cannot resume, since it was trained on other views than {capture.path} has"
        )


def _train_and_save(
    trainer: Trainer,
    capture: Capture,
    budget: Budget,
    folder: Path,
    on_progress: Callable[[Progress], None] | None,
) -> None:
    ranks = trainer.ranks
    with _deferred_interrupts() as interrupted:
        finished = False
        while not finished:
            save_at = trainer.seconds + _AUTOSAVE_SECONDS
            with closing(trainer.run(budget)) as reports:
                for figures in reports:
                    if on_progress is not None:
                        spent = min(budget.spent(trainer.seconds, trainer.steps), 1.0)
                        on_progress(Progress(figures, trainer.seconds, spent))
                    if ranks.greatest(interrupted.is_set() or trainer.seconds >= save_at):
                        finished = bool(ranks.greatest(interrupted.is_set()))
                        break
                else:
                    finished = True
            ranks.from_rank(0, lambda: _save(trainer, capture, budget, folder))
    if ranks.greatest(interrupted.is_set()):
        raise KeyboardInterrupt(f"saved step {trainer.steps} in {folder}; go on with --resume")


def _save(trainer: Trainer, capture: Capture, budget: Budget, folder: Path) -> None:
    record = RunRecord(
        str(capture.path),
        capture.downscale,
        capture.test_every,
        trainer.settings,
        budget,
        trainer.steps,
        trainer.seconds,
        str(trainer.device),
        capture.held_out,
    )
    train_cameras, test_cameras = ([f.camera for f in s] for s in (capture.train, capture.test))
    turns = [frame.turns for frame in capture.train]
    checkpoint = Checkpoint(
        trainer.field, train_cameras, test_cameras, record, trainer.state, turns
    )
    save_checkpoint(folder / FILE_NAME, checkpoint)
    # Scores and renders of the checkpoint that was there no longer hold.
    (folder / "metrics.json").unlink(missing_ok=True)
    for kind in ("render", "photo", "depth"):
        for picture in (folder / "test").glob(f"[0-9][0-9][0-9]*_*_{kind}.png"):
            picture.unlink()


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Notes Ctrl-C and SIGTERM rather than letting them cut a step or a save in half."""
    interrupted = threading.Event()
    in_charge = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_charge else ()
    earlier = {number: signal.signal(number, lambda *_: interrupted.set()) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _describe(trainer: Trainer, capture: Capture) -> dict[str, Any]:
    device = trainer.device
    on_gpu = device.type == "cuda"
    return {
        "steps": trainer.steps,
        "skipped_steps": trainer.figures().skipped_steps,
        "train_seconds": trainer.seconds,
        "device": device.type,
        "ranks": trainer.ranks.count,
        "device_name": describe_device(device),
        "peak_gpu_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else None,
        "capture": str(capture.path),
        "downscale": capture.downscale,
        "train_views": len(capture.train),
        "held_out": capture.held_out,
    }
