import math

import numpy as np
import pytest
import torch
from camera_rigs import RIGS, cameras_at, pose, shaken
from scipy.spatial.transform import Rotation

from raygrid import Camera, nerf
from raygrid.nerf.cameras.views import rolled

WORLD = np.eye(4)
WORLD[:3, :3], WORLD[:3, 3] = Rotation.from_rotvec([0.7, -1.9, 0.4]).as_matrix(), 300


def degrees_off(cameras, up=(0, 0, 1)):
    return math.degrees(math.acos(min(nerf.up_direction(cameras).numpy() @ up, 1)))


@pytest.mark.parametrize("shake", [0, 1.5])
@pytest.mark.parametrize("name", RIGS)
def test_up_is_right_for_every_usual_capture(name, shake):
    poses = shaken(name, shake)
    assert degrees_off(cameras_at(poses)) < 2
    # Only the world's axes tell a perfectly flat sweep of a wall from a flight.
    if name != "facing a wall":
        assert degrees_off(cameras_at(WORLD @ poses), WORLD[:3, 2]) < 2


def test_a_hand_held_sweep_of_a_wall_is_no_flight():
    poses = shaken("facing a wall", 3)
    assert degrees_off(cameras_at(WORLD @ poses), WORLD[:3, 2]) < 3


@pytest.mark.parametrize("name", ["orbit", "sphere", "turn on the spot", "walk looking down"])
@pytest.mark.parametrize("turns", [(0, 0, 1), (0, 1, 0, 3), (0, 0, 0, 0, 2)])
def test_portrait_and_landscape_may_be_mixed(name, turns):
    cameras = cameras_at(WORLD @ shaken(name))
    mixed = [rolled(camera, turns[index % len(turns)]) for index, camera in enumerate(cameras)]
    assert degrees_off(mixed, WORLD[:3, 2]) < 2


@pytest.mark.parametrize("name", RIGS)
def test_a_few_rolled_or_lost_cameras_do_not_move_up(name):
    poses = shaken(name, 0.5)
    for index in (1, 2):
        poses[index] = pose(*RIGS[name][index], roll=35)
    poses[0] = pose((900, -400, 7000), 70, 50, 20)
    assert degrees_off(cameras_at(poses)) < 2


@pytest.mark.parametrize("name", ["orbit", "facing a wall"])
def test_a_few_bad_cameras_do_not_move_the_orbit(name):
    sound, target = cameras_at(shaken(name)), (0, 3 * (name != "orbit"), 0)
    zoomed = Camera(sound[0].camera_to_world, 16, 12, 160, 160, 8, 6)
    bad = [zoomed, *cameras_at([pose((500, 0, 0), 10, 20)])]
    for view, expected in zip(
        *(nerf.orbit(c, target, 4) for c in (bad + sound, sound)), strict=True
    ):
        torch.testing.assert_close(
            view.camera_to_world, expected.camera_to_world, atol=0.01, rtol=0
        )
        assert view.lens() == expected.lens()


@pytest.mark.parametrize(
    ("name", "up"), [("lego", (0, 0, 1)), ("castle", (0, 0, -1)), ("fern", (0, -1, 0))]
)
def test_up_in_real_captures(captures, name, up):
    frames = nerf.load_capture(captures / name).frames
    assert degrees_off([frame.camera for frame in frames], up) < 3
