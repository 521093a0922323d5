"""Sound ways of photographing a scene whose up is +z, and captures written from any poses."""

import json
import math

import numpy as np
from PIL import Image

from raygrid import Camera


def pose(position, heading, tilt, roll=0.0):
    """Angles are in degrees. A negative tilt looks down."""
    heading, tilt, roll = np.radians([heading, tilt, roll])
    right = np.array([math.sin(heading), -math.cos(heading), 0])
    back = -np.array([math.cos(heading), math.sin(heading), 0]) * math.cos(tilt)
    back[2] = -math.sin(tilt)
    up = np.cross(back, right)
    cosine, sine = math.cos(roll), math.sin(roll)
    columns = [cosine * right + sine * up, cosine * up - sine * right, back, position]
    return np.vstack([np.stack(columns, 1), [0, 0, 0, 1]])


def ring(count, radius=4.0, tilt=-25.0, centre=(0, 0, 0), arc=360):
    """Stances that face `centre`."""
    stances = []
    for heading in np.arange(count) * arc / count:
        back = pose((0, 0, 0), heading, tilt)[:3, 2]
        stances.append((centre + radius * back, heading, tilt))
    return stances


def walk(tilt, heading=30.0, count=40):
    return [((0.5 * i * 3**0.5 / 2, 0.25 * i, 1.6), heading, tilt) for i in range(count)]


def flight(tilt, turns=False):
    return [
        ((5 * (9 - i if row % 2 else i), 8 * row, 30), 180 * (row % 2) * turns, tilt)
        for row in range(5)
        for i in range(10)
    ]


def turn(arm):
    return [(-arm * pose((0, 0, 0), h, 0)[:3, 2], h, -10) for h in range(0, 360, 10)]


RIGS = {
    "orbit": ring(40),
    "sphere": [stance for tilt in (-75, -40, 0, 40, 75) for stance in ring(9, tilt=tilt)],
    "wide shots": ring(40, 1) + ring(3, 12, -35),
    "two clusters": ring(30) + ring(20, centre=(200, 50, 0)),
    "small second cluster": ring(44) + ring(5, centre=(40, 10, 0)),
    "turn on the spot": turn(0.3),
    "tripod": turn(0),
    "corridor": walk(0, count=200),
    "pause and walk": [((0, 0, 1.6), 30, -30)] * 90 + walk(-30, count=12),
    "walk looking down": walk(-35),
    "walk looking at the floor": walk(-90),
    "walk looking up": walk(40),
    "walk looking aside": walk(-30, heading=75),
    "tilted flight": flight(-45),
    "steep flight": flight(-75),
    "straight-down flight": flight(-90),
    "tilted flight that turns": flight(-60, True),
    "straight-down flight that turns": flight(-90, True),
    "facing a wall": [((x, 0, z), 90, 0) for z in (1, 1.3, 1.6) for x in np.arange(8) / 4],
}


def shaken(name, shake=1.0):
    """A rig's poses, with a degree and a centimetre of noise for each unit of `shake`."""
    random = np.random.default_rng(0)
    return [
        pose(position + random.normal(0, 0.01 * shake, 3), *random.normal((*angles, 0), shake))
        for position, *angles in RIGS[name]
    ]


def cameras_at(poses):
    return [Camera(matrix, 16, 12, 16, 16, 8, 6) for matrix in poses]


def write_rig(folder, poses, own=None):
    """Its photos are too small to say anything of the poses."""
    Image.new("RGB", (16, 12)).save(folder / "000.png")
    frames = []
    for index, matrix in enumerate(poses):
        name = f"{index:03d}.png"
        (folder / name).write_bytes((folder / "000.png").read_bytes())
        frames.append({"file_path": name, "transform_matrix": matrix.tolist()})
        frames[-1] |= (own or {}).get(index, {})
    (folder / "transforms.json").write_text(json.dumps({"fl_x": 16, "frames": frames}))
    return folder


def rewrite(source, folder, change):
    """A capture with the photos of `source`, and `change(index, matrix)` as each one's pose."""
    document = json.loads(max(source.glob("transforms*.json")).read_text())
    photos = [next(source.glob(f"{f['file_path']}*"), None) for f in document["frames"]]
    present = sorted(
        (str(photo), frame["transform_matrix"])
        for photo, frame in zip(photos, document["frames"], strict=True)
        if photo
    )
    document["frames"] = [
        {"file_path": photo, "transform_matrix": change(index, np.array(matrix)).tolist()}
        for index, (photo, matrix) in enumerate(present)
    ]
    (folder / "transforms.json").write_text(json.dumps(document))
    return folder
