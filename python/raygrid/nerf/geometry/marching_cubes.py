"""The zero surface of a voxel grid, by scikit-image's marching cubes.

Lorensen and Cline, "Marching Cubes: A High Resolution 3D Surface Construction Algorithm", 1987,
with the cases of Lewiner et al., "Efficient Implementation of Marching Cubes' Cases with
Topological Guarantees", 2003.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# scikit-image cannot be interrupted, so it gets a slab of about this many voxels at a time.
_SLAB_VOXELS = 2**22
# The TSDF keeps away from zero, so a vertex is further than this from either end of its edge.
_ON_GRID = 1e-3


def zero_surface(volume: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Vertices [V, 3], as grid indices, and faces [F, 3] in voxels whose corners are known."""
    thickness = max(_SLAB_VOXELS // volume[0].numel(), 1)
    all_vertices, all_faces, count = [np.zeros((0, 3))], [np.zeros((0, 3), np.int64)], 0
    seam: dict[int, int] = {}
    for first in range(0, len(volume) - 1, thickness):
        slab = slice(first, first + thickness + 1)
        vertices, faces = _slab_surface(volume[slab], known[slab])
        # Vertices in the plane that it shares with the last slab are already there.
        numbers = np.full(len(vertices), -1)
        for edge, index in _edges_in_plane(vertices, 0).items():
            numbers[index] = seam.get(edge, -1)
        is_new = numbers < 0
        numbers[is_new] = count + np.arange(is_new.sum())
        count += int(is_new.sum())
        seam = {edge: numbers[i] for edge, i in _edges_in_plane(vertices, thickness).items()}
        all_vertices.append(vertices[is_new] + np.array([first, 0, 0]))
        all_faces.append(numbers[faces])
    return torch.from_numpy(np.concatenate(all_vertices)), torch.from_numpy(
        np.concatenate(all_faces)
    )


def _slab_surface(volume: Tensor, known: Tensor) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    from skimage.measure import marching_cubes  # noqa: PLC0415  Slow to import.

    # scikit-image looks up a voxel's mask at its highest corner.
    known = known.clone()
    for axis in range(3):
        along = known.movedim(axis, 0)
        along[1:] &= along[:-1].clone()
    if volume.min() < 0 < volume.max():
        try:
            vertices, faces, *_ = marching_cubes(volume.numpy(), 0.0, mask=known.numpy())
        except RuntimeError as error:
            if "No surface" not in str(error):
                raise
        else:
            return vertices, faces
    return np.zeros((0, 3), np.float32), np.zeros((0, 3), np.int32)


def _edges_in_plane(vertices: NDArray[np.float32], x: int) -> dict[int, int]:
    """The index of the vertex on each grid edge in the plane at `x`."""
    (indices,) = np.nonzero(np.abs(vertices[:, 0] - x) < _ON_GRID)
    places = vertices[indices, 1:]
    ends = (np.floor(places + _ON_GRID) + np.ceil(places - _ON_GRID)).astype(np.int64)
    return dict(zip((ends[:, 0] << 32 | ends[:, 1]).tolist(), indices.tolist(), strict=True))
