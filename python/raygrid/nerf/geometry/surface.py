"""From a field to a clean, coloured mesh."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raygrid._core.checks import check_range
from raygrid.nerf.cameras.views import pinhole, spread_over
from raygrid.nerf.geometry.tsdf import DepthView, Lattice, paint, signed_volume
from raygrid.nerf.model.field import RadianceField
from raygrid.nerf.model.mesh import Mesh
from raygrid.nerf.runtime.errors import RaygridError
from raygrid.rendering.camera import Camera

MAX_RESOLUTION = 1024
_DEFAULT_RESOLUTIONS = 64, 384
_MOST_VIEWS = 100
_LONGEST_SIDE = 1536
# In an unbounded scene, what is more than this many times as far as most is background.
_FOREGROUND = 2.0


def extract_mesh(
    field: RadianceField,
    cameras: Sequence[Camera],
    *,
    resolution: int | None = None,
    bounds: Sequence[float] | None = None,
    closed: bool = False,
    min_piece: float = 0.01,
    on_progress: Callable[[float], None] | None = None,
) -> Mesh:
    """The surface that `cameras` see, in the capture's coordinates.

    Args:
        resolution: cells along the longest side. By default a cell is a pixel of the photos wide,
            within 64 to 384 cells.
        bounds: the low corner and then the high one. By default, the object or the foreground.
        closed: makes a solid, which takes in whatever no camera can see.
        min_piece: loose pieces with fewer faces than this share of the largest's are dropped.
        on_progress: gets the share of the work that is done.
    """
    if not cameras:
        raise ValueError("cameras is empty")
    if resolution is not None:
        check_range("resolution", resolution, 8, MAX_RESOLUTION)
    check_range("min_piece", min_piece, 0, 1)
    space, report = field.space, on_progress or (lambda _: None)
    cameras = spread_over(cameras, _MOST_VIEWS)
    box = None if bounds is None else _scene_box(field, bounds)
    glances = [
        DepthView(field, _with_longest_side(camera, 64)) for camera in spread_over(cameras, 32)
    ]
    distances = torch.cat([(view.points() - view.origin).norm(dim=1) for view in glances])
    _require_surface(len(distances) > 0, bounds)
    distance = float(distances.median())
    box = _foreground(field, glances, distance) if box is None else box
    pixel = distance / statistics.median(camera.fx for camera in cameras)
    lattice = _plan_lattice(box, pixel, resolution)

    views = []
    corners = torch.cartesian_prod(*box.double().T) * space.scale + torch.tensor(
        space.centre, dtype=torch.float64
    )
    for index, camera in enumerate(cameras):
        if (part := _cropped(pinhole(camera), corners)) is not None:
            # A little more than a pixel for each cell.
            side = max(part.width, part.height) * 1.25 * distance / lattice.cell / part.fx
            views.append(DepthView(field, _with_longest_side(part, min(side, _LONGEST_SIDE))))
        report(0.7 * (index + 1) / len(cameras))
    _require_surface(len(views) > 0, bounds)
    volume, known = signed_volume(views, lattice, closed)
    report(0.85)
    mesh = _zero_surface(lattice, volume, known)
    _require_surface(len(mesh.faces) > 0, bounds)
    mesh = mesh.without_small_pieces(min_piece).smoothed()
    on_device = (part.to(field.device, torch.float32) for part in (mesh.vertices, mesh.normals()))
    colours = paint(views, next(on_device), next(on_device), lattice.reach).cpu()
    report(1.0)
    vertices = mesh.vertices * space.scale + mesh.vertices.new_tensor(space.centre)
    return Mesh(vertices, mesh.faces, colours)


def _cropped(camera: Camera, corners: Tensor) -> Camera | None:
    """The part of the picture that holds a box, if any does."""
    pixels = camera.project(corners)
    if pixels.isnan().any():
        return None if pixels.isnan().all() else camera
    size = pixels.new_tensor([camera.width, camera.height])
    low, high = (pixels.amin(0) - 1).floor().clamp_min(0), (pixels.amax(0) + 1).ceil().minimum(size)
    if (high <= low).any():
        return None
    (left, top), (width, height) = low.tolist(), (high - low).int().tolist()
    return replace(camera, width=width, height=height, cx=camera.cx - left, cy=camera.cy - top)


def _with_longest_side(camera: Camera, side: float) -> Camera:
    pixels = max(round(side), 8)
    return camera.framed(pixels) if camera.width >= camera.height else camera.framed(None, pixels)


def _require_surface(found: bool, bounds: Sequence[float] | None) -> None:
    if not found:
        place = "" if bounds is None else " within the bounds"
        advice = "train for longer" if bounds is None else "give them in the capture's coordinates"
        raise RaygridError(f"the cameras see no surface{place}; {advice}")


def _scene_box(field: RadianceField, bounds: Sequence[float]) -> Tensor:
    if len(bounds) != 6 or not all(0 < bounds[i + 3] - bounds[i] < math.inf for i in range(3)):
        raise ValueError(
            f"bounds must be a finite low corner, then a higher one, not {list(bounds)}"
        )
    box = torch.tensor(bounds, dtype=torch.float64).view(2, 3)
    return ((box - box.new_tensor(field.space.centre)) / field.space.scale).float()


def _foreground(field: RadianceField, glances: Sequence[DepthView], distance: float) -> Tensor:
    """A box [2, 3] with a margin, so that no surface lies in its walls."""
    if field.space.levels == 1:
        box = torch.tensor(field.space.aabb).view(2, 3)
    else:
        clouds = [(view.points(), view.origin) for view in glances]
        points = torch.cat([p[(p - o).norm(dim=1) <= _FOREGROUND * distance] for p, o in clouds])
        box = points.cpu().quantile(torch.tensor([0.01, 0.99]), dim=0)
    margin = 0.03 * max(float((box[1] - box[0]).max()), 0.1 * distance)
    return box + torch.tensor([[-margin], [margin]])


def _plan_lattice(box: Tensor, pixel: float, resolution: int | None) -> Lattice:
    sides = box[1] - box[0]
    longest = float(sides.max())
    cell = longest / (resolution or int(np.clip(longest / pixel, *_DEFAULT_RESOLUTIONS)))
    if not 1e-6 * float(box.abs().max()) < cell < math.inf:
        advice = "give them in the capture's coordinates"
        raise ValueError(f"the bounds are too small, or too far from the scene; {advice}")
    counts = (sides / cell + 1e-3).floor().clamp_min(1)
    return Lattice(box.mean(0) - counts * cell / 2, cell, tuple((counts + 1).int().tolist()))


def _zero_surface(lattice: Lattice, volume: Tensor, known: Tensor) -> Mesh:
    """Marching cubes over the cells whose eight corners are all known."""
    from skimage.measure import marching_cubes  # noqa: PLC0415  Slow to import.

    # scikit-image looks up a cell's mask at its highest corner.
    for axis in range(3):
        along = known.movedim(axis, 0)
        along[1:] &= along[:-1].clone()
    vertices, faces = np.zeros((0, 3)), np.zeros((0, 3), np.int64)
    if volume.min() < 0 < volume.max():
        try:
            vertices, faces, *_ = marching_cubes(volume.numpy(), 0.0, mask=known.numpy())
        except RuntimeError as error:
            if "No surface" not in str(error):
                raise
    positions = lattice.positions(torch.from_numpy(vertices.copy()))
    return Mesh(positions.double(), torch.from_numpy(faces.astype(np.int64)))
