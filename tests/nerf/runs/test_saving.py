"""A run is saved however it ends, and refused before it starts if it could not be."""

import errno
import json
import math
import os
import shutil
import signal
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from known_fields import camera_at

from raygrid import nerf
from raygrid.nerf.runs import folder, identity, saving
from raygrid.nerf.runs.checkpoint import FILE_NAME
from raygrid.nerf.runtime.signals import handling


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(small_capture, out):
    def run(capture=small_capture, **options):
        settings = nerf.Settings(sample_budget=256)
        usual = {"steps": 4, "downscale": 4, "device": "cpu", "settings": settings}
        return nerf.train(capture, out, **usual | options)

    return run


def at_step(step, action):
    return lambda progress: action() if progress.statistics.step == step else None


def raiser(error):
    def fail(*_):
        raise error

    return fail


def saved_steps(run):
    return nerf.load_checkpoint(run, with_state=True).record.steps


def contents(run):
    return {path: path.is_file() and path.read_bytes() for path in run.rglob("*")}


@pytest.mark.parametrize("name", ["HUP", "QUIT", "TERM", "USR1", "USR2", "XCPU", "ALRM", "RTMIN"])
def test_a_signal_saves_the_run(train, out, name):
    number = getattr(signal, f"SIG{name}")
    with handling([number], signal.SIG_DFL):
        with pytest.raises(KeyboardInterrupt, match=r"saved step 2 .* `resume=True`"):
            train(on_progress=at_step(2, lambda: signal.raise_signal(number)))
        assert signal.getsignal(number) == signal.SIG_DFL
    assert saved_steps(out) == 2
    assert os.listdir(out) == [FILE_NAME]


def test_a_signal_that_is_ignored_or_handled_stays_so(train):
    def send():
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGUSR1)

    seen = []
    with (
        handling([signal.SIGHUP], signal.SIG_IGN),
        handling([signal.SIGUSR1], lambda number, _: seen.append(number)),
    ):
        assert train(on_progress=at_step(2, send)).metrics["steps"] == 4
    assert seen == [signal.SIGUSR1]


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit(3), KeyboardInterrupt()])
def test_an_exception_in_on_progress_is_raised_once_the_run_is_saved(train, out, error):
    with pytest.raises(type(error)) as caught:
        train(on_progress=at_step(2, raiser(error)))
    assert (caught.value, saved_steps(out)) == (error, 2)


@pytest.mark.parametrize("code", [errno.EPIPE, errno.EIO])
def test_printing_progress_to_nobody_does_not_end_the_run(train, code):
    assert train(on_progress=raiser(OSError(code, "gone"))).metrics["steps"] == 4


def test_an_error_in_a_step_saves_the_steps_before_it(train, out, monkeypatch):
    def spoil():
        monkeypatch.setattr(nerf.Trainer, "compute_gradients", raiser(RuntimeError("a kernel")))

    with pytest.raises(RuntimeError, match="a kernel"):
        train(on_progress=at_step(2, spoil))
    assert saved_steps(out) == 2


def test_a_spoilt_state_or_a_failed_start_does_not_replace_the_old_run(train, out, monkeypatch):
    def step(trainer, _with_feedback):
        trainer.state["first_moments.grid.table"].fill_(math.nan)
        raise RuntimeError("a kernel")

    train()
    before = contents(out)
    spoil = at_step(2, lambda: monkeypatch.setattr(nerf.Trainer, "compute_gradients", step))
    with pytest.raises(RuntimeError), pytest.warns(UserWarning, match="could not save step 2"):
        train(overwrite=True, on_progress=spoil)
    with pytest.raises(RuntimeError):
        train(overwrite=True)
    assert contents(out) == before


def test_a_failed_autosave_does_not_end_the_run(train, out, monkeypatch):
    monkeypatch.setattr(saving, "_AUTOSAVE_SECONDS", 0.0)
    save = folder.save_checkpoint
    monkeypatch.setattr(folder, "save_checkpoint", raiser(nerf.CheckpointError("no space")))
    mend = at_step(3, lambda: monkeypatch.setattr(folder, "save_checkpoint", save))
    with pytest.warns(UserWarning, match="goes on.*no space"):
        train(on_progress=mend)
    assert saved_steps(out) == 4


def test_a_last_save_that_fails_goes_to_the_temporary_folder(train, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(folder, "save_checkpoint", raiser(nerf.CheckpointError("no space")))
    with pytest.raises(nerf.CheckpointError, match="no space") as caught:
        train()
    (spare,) = tmp_path.glob("raygrid-run-*")
    assert (str(spare) in str(caught.value), saved_steps(spare)) == (True, 4)


def test_a_full_disk_is_refused_before_the_first_step(train, out, monkeypatch):
    size = (train().folder / FILE_NAME).stat().st_size
    shutil.rmtree(out)
    disk = SimpleNamespace(total=2**40, free=2 * size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(nerf.RaygridError, match="not enough room"):
        train(on_start=raiser(AssertionError()))
    assert not out.exists()
    disk.free = 2.2 * size
    assert train().metrics["steps"] == 4


@pytest.mark.parametrize("first", [{}, {"resume": True}])
def test_a_second_writer_is_refused(train, first):
    def intrude(*_):
        for second in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(nerf.RaygridError, match="another job is writing there"):
                train(**second)

    if first:
        train(steps=1)
    assert train(on_start=intrude, **first).metrics["steps"] == 4


@pytest.mark.parametrize("stem", ["a" * 251, "é" * 125], ids=["ascii", "accents"])
def test_a_test_photo_with_the_longest_name_is_scored(train, small_capture, tmp_path, out, stem):
    capture = shutil.copytree(small_capture, tmp_path / "capture")
    (capture / "images/000.png").rename(capture / f"images/{stem}.png")
    poses = json.loads((capture / "transforms.json").read_text())
    poses["frames"] = poses["frames"][:17]
    poses["frames"][0]["file_path"] = f"images/{stem}.png"
    (capture / "transforms.json").write_text(json.dumps(poses))
    train(capture)
    assert json.loads((out / "metrics.json").read_text())["views"][2]["photo"].endswith(
        f"{stem}.png"
    )
    assert len(list(out.glob(f"test/002_{stem[:100]}*"))) == 3


def test_views_are_found_with_one_look_at_each_pose(tmp_path, monkeypatch):
    """With two photos at each place, as from a tripod."""
    cameras = [camera_at(6, index // 2, 0) for index in range(200)]
    frames = [nerf.Frame(tmp_path / f"{i}.png", camera, False) for i, camera in enumerate(cameras)]
    capture = nerf.Capture(tmp_path, frames, frames[::2], frames[1::2])
    nudge = torch.full((4, 4), 4e-7)
    wanted = [replace(c, camera_to_world=c.camera_to_world + nudge) for c in cameras[::-1]]
    looks, numbers = [], identity._pose
    monkeypatch.setattr(identity, "_pose", lambda c: looks.append(c) or numbers(c))
    run = SimpleNamespace(test_cameras=wanted, test_photos=())
    assert identity.scored_views(capture, run) == frames[::-1]
    assert len(looks) == 400
