"""Photos whose exposure and white balance differ."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from raygrid import nerf
from raygrid.nerf.runtime.ranks import Ranks
from raygrid.nerf.training.exposure import EXPOSURE_MEMBERS, Exposures


@pytest.fixture(scope="module")
def uneven(small_capture, tmp_path_factory):
    """The capture with its training photos tinted, and their log gains."""
    folder = shutil.copytree(small_capture, tmp_path_factory.mktemp("uneven") / "capture")
    frames = nerf.load_capture(folder).train
    logs = np.random.default_rng(0).normal(0, 0.15, (len(frames), 3))
    logs -= logs.mean(0)
    for frame, log in zip(frames, logs, strict=True):
        pixels = np.asarray(Image.open(frame.path)) * np.exp([*log, 0])
        Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(frame.path)
    return folder, torch.from_numpy(logs)


def train(capture, out, device, steps, **settings):
    chosen = nerf.Settings(sample_budget=8192, **settings)
    score = nerf.train(capture, out, steps=steps, device=device, settings=chosen).metrics["psnr"]
    return score, nerf.load_checkpoint(out, with_state=True).state["exposure.gain"].log()


@pytest.mark.slow
def test_gains_are_found_and_new_views_gain_by_it(uneven, device, tmp_path):
    capture, true_logs = uneven
    fitted, logs = train(capture, tmp_path / "fitted", device, 600)
    plain, unfitted = train(capture, tmp_path / "plain", device, 600, exposure_rate=0)
    # With so few views, colour that depends on the direction takes a part of each tint.
    assert (logs - true_logs).std() < 0.5 * true_logs.std()
    assert not unfitted.any()
    assert fitted > plain + 0.5


@pytest.mark.slow
def test_a_nearly_linear_loss_finds_the_gains_too(uneven, device, tmp_path):
    capture, true_logs = uneven
    logs = train(capture, tmp_path, device, 600, huber_delta=0.01)[1]
    assert (logs - true_logs).std() < 0.75 * true_logs.std()


@pytest.mark.parametrize("count", [1, 2, 33, 1500])
def test_a_refit_is_a_damped_step_about_the_mean(device, count):
    exposures = Exposures(count, range(count), torch.device(device), Ranks(torch.device(device)))
    logs, slopes = torch.randn(2, count, 3, dtype=torch.float64)
    curvatures = 4 * torch.rand_like(slopes)
    for name, values in zip(EXPOSURE_MEMBERS, (logs.exp(), slopes, curvatures), strict=True):
        exposures.table[name].copy_(values)
    exposures.refit(torch.full((1,), 0.02, device=device), 20.0)
    logs -= 0.4 * ((slopes / (curvatures + 1)).clamp(-0.5, 0.5) + 0.02 * logs)
    logs = torch.nn.functional.softshrink(logs, 0.4 * 0.004)
    expected = (logs - logs.clamp(-0.3, 0.3).mean(0)).clamp(-2, 2)
    torch.testing.assert_close(exposures.table["gain"].log().cpu(), expected.float())
    assert not exposures.table["slope"].any()
    assert not exposures.table["curvature"].any()


@pytest.mark.slow
def test_equal_photos_keep_equal_gains(small_capture, device, tmp_path):
    assert train(small_capture, tmp_path, device, 600)[1].std() < 0.02


def test_a_photo_that_nothing_explains_leaves_the_others_alone():
    cpu = torch.device("cpu")
    exposures = Exposures(21, range(21), cpu, Ranks(cpu))
    for _ in range(300):
        exposures.own["slope"][0] = -1e30
        exposures.refit(torch.ones(1), 1.0)
    assert 2 < exposures.table["gain"][0, 0] < math.exp(2.01)
    assert exposures.table["gain"][1:].log().abs().max() < 0.02


@pytest.mark.parametrize("rates", [(1e-6, 1e-4), (1e-45, 0)])
def test_gains_stay_put_under_a_tiny_learning_rate(small_capture, tmp_path, rates):
    chosen = {"learning_rate": rates[0], "final_learning_rate": rates[1]}
    assert train(small_capture, tmp_path, "cpu", 64, **chosen)[1].abs().max() < 0.5


def test_a_rate_of_zero_drops_the_gains_of_a_resumed_run(small_capture):
    photos = nerf.PhotoSet(nerf.load_capture(small_capture).train)
    first = nerf.Trainer(photos, "cpu")
    first.state["exposure.gain"][0, 0] = 1.5
    for rate, gain in ((0.5, 1.5), (0, 1)):
        second = nerf.Trainer(photos, "cpu", nerf.Settings(exposure_rate=rate), first.field)
        second.restore(first.state, 0.0)
        assert second.state["exposure.gain"][0, 0] == gain
