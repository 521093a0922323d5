"""Training on photos that do not all fit on the device."""

from dataclasses import replace

import pytest
import torch
from step_oracle import last_rays

from raygrid import nerf
from raygrid.nerf.data.bounds import fit_space
from raygrid.nerf.data.photos import over_background
from raygrid.nerf.runs.scoring import score_field
from raygrid.nerf.training.residency import ResidentPhotos

SETTINGS = nerf.Settings(sample_budget=4096)


@pytest.fixture(scope="module")
def photos(small_capture):
    """Of mixed sizes and lenses."""
    frames = nerf.load_capture(small_capture).train[:6]
    cameras = [f.camera.resized(20 + i, 23 - 4 * i) for i, f in enumerate(frames)]
    cameras[1] = replace(cameras[1], distortion=(0.1, 0, 0.01, 0, 0))
    cameras[2] = replace(cameras[2], distortion=(0.1, 0, 0, 0, 0, 0.2), fisheye=True)
    return nerf.PhotoSet([replace(f, camera=c) for f, c in zip(frames, cameras, strict=True)])


def resident(photos, limit, pixels_a_step=40):
    return ResidentPhotos(photos, fit_space(photos), torch.device("cpu"), limit, pixels_a_step)


def held(buffers, index):
    first, width, height = (int(buffers.rows[k][index]) for k in ("first_pixel", "width", "count"))
    return buffers.pixels[first : first + width * height].view(height, width, -1)


def test_photos_that_fit_are_not_copied(photos):
    assert resident(photos, photos.pixels.nbytes).pixels is photos.pixels


@pytest.mark.parametrize("share", [0.99, 0.3, 0.1])
def test_the_limit_holds_and_the_buffers_stay_in_place(photos, share):
    limit = int(photos.pixels.nbytes * share)
    buffers = resident(photos, limit)
    addresses = [tensor.data_ptr() for tensor in buffers.arguments.values()]
    assert limit / 3 < buffers.pixels.nbytes <= limit
    buffers.rotate(100)
    assert [tensor.data_ptr() for tensor in buffers.arguments.values()] == addresses


def test_every_row_has_its_turn_even_under_the_least_limit(small_capture):
    photos = nerf.PhotoSet(nerf.load_capture(small_capture, downscale=6).train[:3])
    photos.pixels[:, 0] = torch.arange(len(photos.pixels))
    buffers, seen = resident(photos, 1, pixels_a_step=8), set()
    for step in range(3 * 8):
        buffers.rotate(step)
        seen |= set(buffers.pixels[:, 0].tolist())
    assert len(buffers.pixels) == 3 * 8
    assert seen == set(range(3 * 8 * 8))


@pytest.mark.parametrize("steps", [range(38), [90, 37], [36, 37]])
def test_what_is_held_depends_only_on_the_step(photos, steps):
    buffers, direct = resident(photos, 2000), resident(photos, 2000)
    for step in steps:
        buffers.rotate(step)
    direct.rotate(37)
    assert buffers.rows.data.equal(direct.rows.data)
    assert all(held(buffers, i).equal(held(direct, i)) for i in range(len(photos)))


@pytest.mark.parametrize("limit", [None, 2000])
def test_rays_go_through_the_pixels_that_they_are_scored_on(photos, device, limit):
    trainer = nerf.Trainer(photos, device, replace(SETTINGS, photo_bytes=limit))
    for steps in (1, 50):
        trainer.train(steps=steps)
        cameras = map(trainer.field.space.to_scene, trainer.calibration().refined)
        views = [camera.rays()[1] for camera in cameras]
        rays = last_rays(trainer, 40)
        for row, (index, (x, y)) in enumerate(zip(rays["photo"], rays["pixel"], strict=True)):
            assert (views[index][y, x] - rays["direction"][row]).norm() < 1e-5
            target = over_background(photos[index], rays["background"][row].tolist())[y, x]
            torch.testing.assert_close(rays["target"][row], target)


@pytest.mark.slow
def test_an_eighth_at_a_time_trains_as_well_as_all(small_capture, device):
    capture = nerf.load_capture(small_capture)
    photos, scores = nerf.PhotoSet(capture.train), []
    for limit in (None, photos.pixels.nbytes // 8):
        trainer = nerf.Trainer(photos, device, replace(SETTINGS, photo_bytes=limit))
        trainer.train(steps=200)
        scores.append(score_field(trainer.field, capture.test)["psnr"])
    assert trainer.work.photos.stride == 8
    assert scores[1] > max(scores[0] - 0.5, 19)
