"""Draws a capture's cameras, so that a wrong pose or a gap in the coverage shows at a glance."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from raygrid.nerf.cameras.up import up_direction
from raygrid.nerf.cameras.views import rolled
from raygrid.nerf.data.capture import Capture
from raygrid.rendering.camera import Camera

Floats = NDArray[np.float64]

TRAIN_COLOUR, TEST_COLOUR, POINT_COLOUR = (31, 100, 200), (230, 110, 0), (165, 165, 165)
LEFT_OUT_COLOUR = (200, 0, 120)
_PANEL = 560
_MOST_POINTS = 20000
_OVERSAMPLING = 2
# Of a camera's outline: its position, its picture's four corners, and a peak above the top edge.
_STROKES = (0, 1, 2, 3, 4, 1, 5, 2, 0, 3, 4, 0)
_VIEWS = {"from above": (0, 2), "from behind": (0, 1), "from the side": (2, 1)}


def draw_cameras(capture: Capture) -> Image.Image:
    """Three parallel projections at one scale, with the scene's points if the capture has any.

    Args:
        capture: the capture. Its left-out views are drawn too, but do not set the scale.
    """
    cameras = [rolled(frame.camera, frame.turns) for frame in capture.frames]
    positions = np.stack([camera.position.numpy() for camera in cameras])
    middle, axes = positions.mean(0), _upright_axes(cameras)
    spread = float(np.linalg.norm(positions - middle, axis=1).mean()) or 1.0
    length = spread * min(1.2 / len(cameras) ** 0.5, 0.3)
    outlines = (np.stack([_outline(camera, length) for camera in cameras]) - middle) @ axes.T
    points = np.empty((0, 3)) if capture.points is None else capture.points
    points = (points[:: len(points) // _MOST_POINTS + 1] - middle) @ axes.T
    shown = [outlines.reshape(-1, 3), np.quantile(points, [0.1, 0.9], 0) if len(points) else points]
    low, high = np.concatenate(shown).min(0), np.concatenate(shown).max(0)
    side = _PANEL * _OVERSAMPLING
    zoom = 0.85 * side / (float((high - low).max()) or 1.0)
    for frame in capture.left_out:
        outline = (_outline(rolled(frame.camera, frame.turns), length) - middle) @ axes.T
        # One that lies beyond the panel is moved to its edge.
        offset = outline[0] - (low + high) / 2
        shift = offset.clip(-0.47 * side / zoom, 0.47 * side / zoom) - offset
        outlines = np.concatenate([outlines, [outline + shift]])
    outlines, points = ((part - (low + high) / 2) * zoom for part in (outlines, points))

    tested = {frame.path for frame in capture.test} if capture.held_out else set()
    colours = [TEST_COLOUR if frame.path in tested else TRAIN_COLOUR for frame in capture.frames]
    colours += [LEFT_OUT_COLOUR] * len(capture.left_out)
    sheet = Image.new("RGB", (len(_VIEWS) * side, side))
    for index, (title, pair) in enumerate(_VIEWS.items()):
        flat = (part[..., pair] * (1, -1) + side / 2 for part in (outlines, points))
        sheet.paste(_panel(title, side, colours, *flat), (index * side, 0))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(side / 36)
    if capture.left_out:
        pen.text((side / 40, side * 0.87), "left out", LEFT_OUT_COLOUR, font)
    pen.text((side / 40, side * 0.91), "training views", TRAIN_COLOUR, font)
    pen.text((side / 40, side * 0.95), "test views", TEST_COLOUR, font)
    return sheet.reduce(_OVERSAMPLING)


def _panel(
    title: str, side: int, colours: list[tuple[int, int, int]], outlines: Floats, points: Floats
) -> Image.Image:
    panel = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(panel)
    for x, y in points[((points > 0) & (points < side)).all(1)].tolist():
        pen.rectangle((x - 1, y - 1, x + 1, y + 1), POINT_COLOUR)
    for colour in (TRAIN_COLOUR, TEST_COLOUR, LEFT_OUT_COLOUR):
        for outline in outlines[[own == colour for own in colours]]:
            pen.line(outline[list(_STROKES)].ravel().tolist(), colour, _OVERSAMPLING)
    pen.rectangle((0, 0, side - 1, side - 1), outline=POINT_COLOUR)
    pen.text((side / 40, side / 40), title, "black", ImageFont.load_default(side / 36))
    return panel


def _upright_axes(cameras: list[Camera]) -> Floats:
    """Rows for right, up and ahead, as the cameras have them on the whole."""
    up = up_direction(cameras).numpy()
    forward = np.mean([camera.forward.numpy() for camera in cameras], 0)
    # The nudge settles the choice when the cameras look every way.
    right = np.cross(forward + 1e-3 * np.eye(3)[np.abs(up).argmin()], up)
    right /= np.linalg.norm(right)
    return np.stack([right, up, np.cross(up, right)])


def _outline(camera: Camera, length: float) -> Floats:
    shares = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1], [0.5, -0.25]], dtype=torch.float64)
    directions = camera.rays_through(shares * shares.new_tensor([camera.width, camera.height]))[1]
    ends = camera.position + length * directions.nan_to_num()
    return torch.cat([camera.position[None], ends]).numpy()
