import functools
import json
import math
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import invoke, pixels, refusal, succeed
from PIL import Image
from step_oracle import flat

import raygrid
from raygrid import nerf
from raygrid.nerf.runs.checkpoint import FILE_NAME, load_checkpoint

TINY = "--downscale", 4, "--device", "cpu"


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.fixture(scope="module")
def trained(small_capture, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    succeed("train", small_capture, "--out", out, "--steps", 64, "--downscale", 2)
    return out


@pytest.fixture
def capture(small_capture, tmp_path):
    return shutil.copytree(small_capture, tmp_path / "capture")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def test_train_leaves_scores_and_pictures(trained):
    found = metrics(trained)
    assert (found["steps"], found["train_views"], found["held_out"]) == (64, 21, True)
    assert found["device"] == json.loads(succeed("info", "--json").stdout)["default_device"][:4]
    assert found["train_seconds"] > 0
    assert 0 < found["ssim"] < 1
    assert found["psnr"] == pytest.approx(np.mean([view["psnr"] for view in found["views"]]))
    for view, stem in zip(found["views"], ("000_000", "001_008", "002_016"), strict=True):
        render, photo = (pixels(trained / f"test/{stem}_{k}.png") for k in ("render", "photo"))
        assert render.shape == (24, 24, 3)
        psnr = -10 * math.log10(np.mean((render - photo) ** 2))
        assert view["psnr"] == pytest.approx(psnr, abs=0.05)
        assert psnr > -10 * math.log10(np.mean((1 - photo) ** 2)) + 2


def test_train_for_a_time_on_every_photo(small_capture, out):
    flags = "--seconds", 0.05, "--test-every", 0, "--seed", 3
    result = succeed("train", small_capture, "--out", out, *flags, *TINY)
    assert all(word in result.stderr for word in ("loss", "PSNR", "s left"))
    assert "on 3 training views" in result.stdout
    record = load_checkpoint(out).record
    assert (record.budget.seconds, record.budget.steps, record.settings.seed) == (0.05, None, 3)
    assert metrics(out)["train_views"] == 24
    assert nerf.evaluate(out)["held_out"] is False


def test_python_trains_as_the_command_does(small_capture, out, tmp_path):
    succeed("train", small_capture, "--out", out, "--steps", 2, *TINY)
    run = nerf.train(small_capture, tmp_path / "other", steps=2, downscale=4, device="cpu")
    assert run.metrics == metrics(run.folder)
    assert run.metrics["psnr"] == pytest.approx(metrics(out)["psnr"], abs=0.01)
    assert flat(nerf.load_field(run.folder, "cpu")).equal(flat(run.field))


def test_a_run_is_replaced_or_resumed_only_when_asked(small_capture, out):
    train = "train", small_capture, "--out", out
    succeed(*train, "--steps", 2, "--test-every", 4, *TINY)
    before = (out / FILE_NAME).read_bytes()
    assert f"{out}: a run is already there" in refusal(*train, "--steps", 1)
    assert "--resume" not in refusal("demo", "--out", out)
    assert "one of" in refusal(*train, "--resume", "--overwrite")
    assert "keeps its seed" in refusal(*train, "--resume", "--seed", 1)
    assert "other views" in refusal(*train, "--resume", "--test-every", 3)
    with pytest.raises(nerf.RaygridError, match="already there"):
        nerf.train(small_capture, out, steps=1)
    assert (out / FILE_NAME).read_bytes() == before

    assert "already had 2 steps" in succeed(*train, "--resume").stderr
    succeed(*train, "--resume", "--steps", 3)
    assert [metrics(out)[key] for key in ("steps", "downscale", "train_views")] == [3, 4, 18]
    succeed(*train, "--overwrite", "--steps", 1, *TINY)
    assert metrics(out)["steps"] == 1
    assert len(list((out / "test").iterdir())) == 3 * 3


def test_an_interrupted_run_resumes_to_the_same_field(small_capture, out, tmp_path, deterministic):
    def interrupt(progress):
        if progress.statistics.step == 3:
            signal.raise_signal(signal.SIGINT)

    options = {"steps": 6, "downscale": 4, "device": "cpu"}
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="saved step 3"):
        nerf.train(small_capture, out, on_progress=interrupt, **options)
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = nerf.train(small_capture, out, resume=True, device="cpu")
    unbroken = nerf.train(small_capture, tmp_path / "unbroken", **options)
    torch.testing.assert_close(flat(resumed.field), flat(unbroken.field))


@pytest.mark.slow
def test_ctrl_c_saves_and_resume_goes_on(small_capture, out, device):
    words = "train", small_capture, "--out", out, "--downscale", "4", "--device", device
    command = [sys.executable, "-m", "raygrid", *words, "--seconds", "100"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "PSNR" in line)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    steps = load_checkpoint(out).record.steps
    assert process.returncode == 130
    assert rest == f"interrupted: saved step {steps} in {out}; go on with --resume\n"
    succeed(*words, "--resume", "--steps", steps + 2)
    assert metrics(out)["steps"] == steps + 2


def test_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = functools.partial(nerf.make_demo_capture, views=9, size=16)
    monkeypatch.setattr(nerf, "make_demo_capture", small)
    assert "runs/demo/demo.png" in succeed("demo", "--steps", 1).stdout
    assert "runs/demo-2/demo.png" in succeed("demo", "--seconds", 0.01, "--device", "cpu").stdout
    succeed("demo", "--out", "runs/demo", "--steps", 2, "--overwrite")
    assert metrics(tmp_path / "runs/demo")["steps"] == 2
    assert pixels("runs/demo/demo.png").shape == (3 * 16, 2 * 16, 3)


def test_eval_repeats_the_scores_of_training(trained):
    psnr = metrics(trained)["psnr"]
    assert succeed("eval", trained).stdout.startswith(f"PSNR {psnr:.2f} dB")
    assert nerf.evaluate(trained / FILE_NAME)["views"] == metrics(trained)["views"]


@pytest.mark.parametrize(("colour", "value"), [("black", 0), ("#ffffff", 1)])
def test_eval_puts_photo_and_render_on_one_background(trained, small_capture, out, colour, value):
    flags = "--background", colour, "--out", out, "--json"
    found = json.loads(succeed("eval", trained, *flags).stdout)
    assert found == nerf.evaluate(trained, background=[value] * 3)
    assert found["background"] == [value] * 3
    with Image.open(small_capture / "images/000.png") as image:
        rgba = np.asarray(image.resize((24, 24), Image.Resampling.BOX)) / 255
    photo = rgba[..., :3] * rgba[..., 3:] + value * (1 - rgba[..., 3:])
    checkpoint = load_checkpoint(trained)
    view = checkpoint.as_photographed().render(checkpoint.test_cameras[0], (0, 0, 0), 0.01, "cpu")
    render = (view.colour + value * (1 - view.opacity[..., None])).numpy()
    psnr = -10 * math.log10(np.mean((render - photo) ** 2))
    assert found["views"][0]["psnr"] == pytest.approx(psnr, abs=0.01)
    assert np.allclose(pixels(out / "000_000_photo.png"), photo, atol=1 / 255)
    assert np.allclose(pixels(out / "000_000_render.png"), render, atol=1 / 255)


def test_eval_keeps_the_runs_test_views_when_photos_are_lost(trained, capture):
    (capture / "images/001.png").unlink()
    found = json.loads(succeed("eval", trained, "--capture", capture, "--json").stdout)
    assert [view["photo"][-7:] for view in found["views"]] == ["000.png", "008.png", "016.png"]
    assert found["psnr"] == metrics(trained)["psnr"]
    (capture / "images/008.png").unlink()
    refused = pytest.raises(nerf.CaptureError, match=r"test view images/008\.png")
    with pytest.warns(nerf.CaptureWarning), refused:
        nerf.evaluate(trained, capture)


def test_render_needs_no_capture(capture, out):
    succeed("train", capture, "--out", out, "--steps", 1, *TINY)
    shutil.rmtree(capture)
    assert f"{capture}: the run's capture is gone; pass --capture" in refusal("eval", out)
    succeed("render", out, "--frames", 2, "--width", 20, "--height", 10)
    shapes = {path.name: pixels(path).shape for path in (out / "renders").iterdir()}
    assert shapes == {"orbit_0000.png": (10, 20, 3), "orbit_0001.png": (10, 20, 3)}
    assert "21 views" in succeed("render", out, "--views", "train", "--width", 4).stdout
    assert pixels(out / "renders/train_0020.png").shape == (4, 4, 3)


def test_render_writes_what_python_renders(trained, out):
    flags = "--views", "test", "--depth", "--background", "blue", "--device", "cpu"
    succeed("render", trained / FILE_NAME, "--out", out, *flags)
    checkpoint = load_checkpoint(trained)
    view = checkpoint.as_photographed().render(checkpoint.test_cameras[2], (0, 0, 1))
    assert np.allclose(pixels(out / "test_0002.png"), view.colour.numpy(), atol=1 / 255)
    with np.load(out / "test_0002.npz") as arrays:
        assert np.array_equal(arrays["depth"], view.depth.numpy())
        assert np.array_equal(arrays["opacity"], view.opacity.numpy())
    assert pixels(out / "test_0002_depth.png").shape == (24, 24)


def test_inspect(capture):
    (capture / "images/000.png").unlink()
    result = succeed("inspect", capture, "--json")
    (warning,) = result.stderr.splitlines()
    assert warning.endswith("skipping 1 listed photo that is missing: images/000.png")
    listed = json.loads((capture / "transforms.json").read_text())
    focal_length = pytest.approx(24 / math.tan(listed["camera_angle_x"] / 2))
    for frame, entry in zip(json.loads(result.stdout)["frames"], listed["frames"][1:], strict=True):
        assert frame["path"] == str(capture / entry["file_path"])
        assert frame["camera_to_world"] == entry["transform_matrix"]
        lens = [frame[key] for key in ("width", "height", "fx", "fy", "cx", "cy")]
        assert lens == [48, 48, focal_length, focal_length, 24, 24]
    assert "photos: 23 (20 to train on, 3 to test)" in succeed("inspect", capture).stdout


def test_info():
    assert json.loads(succeed("info", "--json").stdout)["torch"] == torch.__version__
    assert f"raygrid: {raygrid.__version__}\n" in succeed("info").stdout


def with_pose(number):
    def change(content):
        document = json.loads(content)
        document["frames"][1]["transform_matrix"] = [[number] * 4] * 3
        return json.dumps(document).encode()

    return change


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("transforms.json", lambda content: content[:-9], "not valid JSON"),
        ("transforms.json", with_pose("wide"), "not a finite number"),
        ("transforms.json", with_pose(1), "singular"),
        ("images/001.png", lambda content: b"text", "not a known image format"),
        ("images/001.png", lambda content: content[:300], "truncated"),
        ("images/008.png", lambda content: content[:300], "truncated"),
    ],
)
def test_a_damaged_capture_is_refused_before_training(capture, out, name, change, cause):
    (capture / name).write_bytes(change((capture / name).read_bytes()))
    line = refusal("train", capture, "--out", out, "--steps", 1, *TINY)
    assert line.startswith(f"error: {capture / name}: ")
    assert cause in line
    assert not out.exists()


def test_missing_things_are_named(small_capture, tmp_path, out):
    assert f"{out}: no such folder" in refusal("train", out, "--out", tmp_path)
    assert f"{tmp_path}: found no transforms.json" in refusal("inspect", tmp_path)
    for words in (["eval"], ["render"], ["train", small_capture, "--resume", "--out"]):
        assert f"{out / FILE_NAME}: no such checkpoint" in refusal(*words, out)


def test_a_damaged_checkpoint_is_refused_by_each_command(trained, small_capture, tmp_path):
    (tmp_path / FILE_NAME).write_bytes((trained / FILE_NAME).read_bytes()[:-100])
    for words in (["eval"], ["render"], ["train", small_capture, "--resume", "--out"]):
        assert f"{tmp_path / FILE_NAME}: truncated" in refusal(*words, tmp_path)
    assert "not a checkpoint" in refusal("render", trained / "metrics.json")


def test_an_out_that_is_a_file_is_refused(trained, small_capture, out):
    out.write_text("mine")
    for words in (("train", small_capture, *TINY), ("render", trained), ("eval", trained)):
        assert f"{out}: cannot" in refusal(*words, "--out", out)
    assert out.read_text() == "mine"


@pytest.mark.parametrize(
    "flag",
    [
        "steps 0",
        "seconds nan",
        "seconds -1",
        "downscale 0",
        "test-every 1",
        "seed -1",
        "device tpu",
        "device cuda:99",
    ],
)
def test_a_bad_value_is_named(small_capture, out, flag):
    name, value = flag.split()
    assert value in refusal("train", small_capture, "--out", out, f"--{name}", value)
    assert not out.exists()


@pytest.mark.parametrize("colour", ["whte", "rgb(300,0,0)", "#ffffff00"])
def test_a_bad_background_is_named(trained, colour):
    assert refusal("eval", trained, "--background", colour).endswith(f"not {colour}")


def test_a_native_check_is_one_line_unless_the_traceback_is_asked_for(trained, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("step must be positive\nframe #0: ...")

    monkeypatch.setattr(nerf, "evaluate", fail)
    assert refusal("eval", trained) == "error: step must be positive"
    monkeypatch.setenv("RAYGRID_TRACEBACK", "1")
    with pytest.raises(RuntimeError, match="step must be positive"):
        invoke("eval", trained)


def test_too_little_memory(small_capture, out, monkeypatch):
    monkeypatch.setattr("raygrid.nerf.runs.training.PhotoSet", lambda _: torch.empty(2**58))
    line = refusal("train", small_capture, "--out", out, *TINY)
    assert line.endswith(": not enough memory for the photos; try a larger --downscale")


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("command", "mebibytes"), [("train", 1), ("train", 40), ("render", 1)])
def test_too_little_gpu_memory(small_capture, trained, out, command, mebibytes):
    script = f"""
import torch, raygrid.cli
total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction({mebibytes} * 2**20 / total)
raygrid.cli.main()
"""
    subject, *flags = (small_capture, "--steps", "64") if command == "train" else (trained,)
    words = command, subject, "--out", out, "--device", "cuda", *flags
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith(f"error: {subject}: not enough GPU memory for ")
