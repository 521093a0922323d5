"""Checkpoints that release 0.1.0 wrote, as they are and with seeded damage.

The files in data/ stand for users' own, so they must never be made again to follow the code.
"""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from step_oracle import flat

from raygrid import nerf
from raygrid.nerf.cameras.views import orbit
from raygrid.nerf.runs.checkpoint import FILE_NAME, load_checkpoint, save_checkpoint
from raygrid.nerf.training.settings import samples_a_step

DATA = Path(__file__).parents[2] / "data"
RESUMABLE = DATA / "version_1_bounded.safetensors"
NUMBERS = [0, -1, 1, 2, 3, 0.5, 1e-30, 1e-300, 1e30, 1e300, 2**31 - 1, 2**31, 2**32, 2**63, 10**400]
VALUES = st.sampled_from([*NUMBERS, math.nan, math.inf, None, True, "", "8", [], [1], {}, {"a": 1}])


@pytest.mark.parametrize("kind", ["bounded", "unbounded"])
def test_version_1_renders_as_it_did(kind, device):
    checkpoint = load_checkpoint(DATA / f"version_1_{kind}.safetensors", device)
    view = checkpoint.field.render(checkpoint.test_cameras[0], (0.2, 0.4, 0.6), out_device="cpu")
    with np.load(DATA / f"version_1_{kind}.npz") as expected:
        for name, found in view._asdict().items():
            error = np.abs(found.numpy() - expected[name]) / expected[name].max()
            # Rounding may tip a ray over the limit at which it stops.
            assert error.max() < (0.012 if device == "cpu" else 0.1)
            assert error.mean() < (1e-4 if device == "cpu" else 5e-3)


def test_version_1_resumes(small_capture, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(RESUMABLE.read_bytes())
    before = nerf.evaluate(tmp_path, small_capture)["psnr"]
    after = nerf.train(small_capture, tmp_path, steps=404, resume=True).metrics
    assert after["steps"] == 404
    assert after["views"][1]["psnr"] == pytest.approx(before, abs=0.5)
    assert load_checkpoint(tmp_path).train_photos[0] == "images/001.png"


def test_version_1_is_migrated_whole(tmp_path):
    old, opened = load_file(RESUMABLE), load_checkpoint(RESUMABLE, with_state=True)
    save_checkpoint(tmp_path / FILE_NAME, opened)
    new = load_checkpoint(tmp_path, with_state=True)
    assert new.record == opened.record
    assert flat(new.field).equal(old["parameters"])
    assert new.field.occupancy.equal(old["bricks"])
    for kind in ("first_moments", "second_moments"):
        parts = [new.state[f"{kind}.{name}"].flatten() for name, _ in new.field.named_parameters()]
        assert torch.cat(parts).equal(old[f"training.{kind}"])
    assert new.state["occupancy_density"].equal(old["training.density"])
    counters = [new.state[name] for name in ("step", "ray_count", "skipped_steps", "loss_scale")]
    assert torch.stack([c.view(torch.int32) for c in counters]).equal(old["training.figures"][:4])
    for camera, row in zip(new.train_cameras, old["train_cameras"].tolist(), strict=True):
        pose = camera.camera_to_world[:3].flatten().tolist()
        assert [*pose, camera.width, camera.height, *camera.lens()] == row


@pytest.fixture(scope="module")
def use(small_capture, tmp_path_factory):
    """A path, and a function that opens, renders and resumes what is there, or sees it refused."""
    photos = nerf.PhotoSet(nerf.load_capture(small_capture, downscale=8).train[:2])
    path = tmp_path_factory.mktemp("damaged") / FILE_NAME

    def check():
        try:
            checkpoint = load_checkpoint(path, with_state=True)
        except nerf.CheckpointError as error:
            refusal = str(error)
        else:
            field, record = checkpoint.field, checkpoint.record
            for camera in checkpoint.test_cameras + orbit(checkpoint.train_cameras, [0, 0, 0], 1):
                assert field.render(camera.framed(4, 3)).colour.shape == (3, 4, 3)
            if samples_a_step(record.settings, field.device) <= 2**14:
                trainer = nerf.Trainer(photos, "cpu", record.settings, field)
                trainer.restore(checkpoint.state, record.seconds)
                first = trainer.steps
                assert record.budget.spent(record.seconds, first) >= 0
                assert trainer.train(steps=first + 1).step == first + 1
            return
        assert refusal.startswith(f"{path}: ")
        assert "\n" not in refusal

    return path, check


def stored_metadata():
    with safe_open(RESUMABLE, "pt") as file:
        return file.metadata()


def places(value):
    """Every (container, key) within a JSON value."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=250)
@given(data=st.data())
def test_any_changed_description_is_refused_or_works(use, data):
    path, check = use
    metadata = stored_metadata()
    parts = {name: json.loads(metadata[name]) for name in ("space", "shape", "run")}
    for _ in range(data.draw(st.integers(1, 2))):
        part = parts[data.draw(st.sampled_from(sorted(parts)))]
        options = list(places(part))
        container, key = options[data.draw(st.sampled_from(range(len(options))))]
        if data.draw(st.integers(0, 9)) == 5:
            del container[key]
        else:
            container[key] = json.loads(json.dumps(data.draw(VALUES)))
    save_file(load_file(RESUMABLE), path, metadata | {k: json.dumps(v) for k, v in parts.items()})
    check()


@settings(max_examples=150)
@given(data=st.data())
def test_any_changed_tensor_is_refused_or_works(use, data):
    path, check = use
    tensors = {name: tensor.clone() for name, tensor in load_file(RESUMABLE).items()}
    name = data.draw(st.sampled_from(sorted(tensors)))
    tensor = tensors[name]
    reshapes = [torch.flatten, lambda t: t[:0], lambda t: t[1:], lambda t: t[None], torch.sum]
    casts = [lambda t, kind=kind: t.to(kind) for kind in (torch.bool, torch.half, torch.int64)]
    if data.draw(st.integers(0, 3)) == 2:
        tensors[name] = data.draw(st.sampled_from(reshapes + casts))(tensor)
    else:
        first = data.draw(st.sampled_from(range(min(tensor.numel(), 46))))
        stride = data.draw(st.sampled_from([1, 23, 2**30]))
        value = data.draw(st.sampled_from([*NUMBERS[:-1], -1e38, math.nan, math.inf]))
        tensor.view(-1)[first::stride] = torch.tensor(float(value), dtype=torch.float64).to(tensor)
    save_file(tensors, path, stored_metadata())
    check()


@settings(max_examples=100)
@given(data=st.data())
def test_any_changed_bytes_are_refused_or_work(use, data):
    path, check = use
    content = bytearray(RESUMABLE.read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    first = data.draw(st.integers(0, header) | st.integers(0, len(content)))
    patch = data.draw(st.binary(max_size=8))
    content[first : first + data.draw(st.just(len(patch)) | st.integers(0, 64))] = patch
    path.write_bytes(content)
    check()


KILLER = """
import os, random, signal, sys, time
import torch
from raygrid import nerf
from raygrid.nerf.runs import saving as run

capture, out = sys.argv[1:]
torch.set_num_threads(1)  # A fork has none of its parent's threads.
run._AUTOSAVE_SECONDS = 0.0  # Most of the time then goes to saving.
delays = random.Random(0)
for _ in range(16):
    ready, tell = os.pipe()
    child = os.fork()
    if child == 0:
        options = {"steps": 10**6, "resume": True, "device": "cpu"}
        nerf.train(capture, out, on_progress=lambda _: os.write(tell, b"."), **options)
        os._exit(1)
    os.close(tell)
    assert os.read(ready, 1), "the run did not resume"
    time.sleep(delays.uniform(0, 0.06))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    checkpoint = nerf.load_checkpoint(out, with_state=True)
    assert checkpoint.record.steps == checkpoint.state["step"]
    print(checkpoint.record.steps)
"""


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_moment_leaves_a_whole_checkpoint(small_capture, tmp_path):
    options = {"downscale": 4, "device": "cpu", "settings": nerf.Settings(sample_budget=256)}
    nerf.train(small_capture, tmp_path, steps=1, **options)
    command = [sys.executable, "-c", KILLER, small_capture, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    steps = list(map(int, result.stdout.split()))
    assert steps == sorted(steps)
    assert len(steps) == 16
    nerf.train(small_capture, tmp_path, steps=steps[-1] + 1, resume=True, device="cpu")
    assert {path.name for path in tmp_path.iterdir()} == {FILE_NAME, "metrics.json", "test"}
