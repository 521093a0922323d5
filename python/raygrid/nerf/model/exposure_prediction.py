"""Predicts a new view's exposure from the training views near it, by kriging (Matheron, 1963)."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raygrid.rendering.camera import Camera

Floats = NDArray[np.float64]

_NEIGHBOURS = 16
_MOST_TRIALS = 256
_LENGTHS = 0.1, 0.3, 1.0, 3.0
_NUGGETS = 0.001, 0.01, 0.1, 0.3, 1.0, 3.0, 1e9


class ExposurePredictor:
    """A camera sets its exposure by what it sees, so views from like poses have like gains.

    How far that holds is found by leaving each training view out in turn. Where it does not, as
    under a fixed exposure, the prediction is the mean.

    Args:
        cameras: the training views'.
        log_gains: [views, 3], centred on zero.
        distance: how far the scene is from the cameras.
    """

    def __init__(self, cameras: Sequence[Camera], log_gains: Floats, distance: float) -> None:
        from scipy.spatial import KDTree  # noqa: PLC0415  Slow to import.

        self._origin, self._distance, self._log_gains = cameras[0].position, distance, log_gains
        self._places = np.stack([self._place(camera) for camera in cameras])
        self._tree = KDTree(self._places)
        self._kernel = _LENGTHS[0], _NUGGETS[-1]
        if len(cameras) > 2:
            trials = np.arange(0, len(cameras), len(cameras) // _MOST_TRIALS + 1)
            near = self._nearest(self._places[trials], _NEIGHBOURS + 1)
            # Another view may share a pose, so a view need not be its own nearest.
            near = np.take_along_axis(near, (near == trials[:, None]).argsort(1, "stable"), 1)[
                :, :-1
            ]

            def error(kernel: tuple[float, float]) -> float:
                guesses = self._krige(self._places[trials], near, *kernel)
                return float(np.abs(guesses - log_gains[trials]).mean())

            self._kernel = min(itertools.product(_LENGTHS, _NUGGETS), key=error)

    def __call__(self, camera: Camera) -> Floats:
        """The log gains [3]."""
        place = self._place(camera)[None]
        return self._krige(place, self._nearest(place, _NEIGHBOURS), *self._kernel).ravel()

    def _place(self, camera: Camera) -> Floats:
        position = (camera.position - self._origin) / self._distance
        return np.concatenate([position.numpy(), camera.forward.numpy()])

    def _nearest(self, places: Floats, count: int) -> NDArray[np.intp]:
        ranks = range(1, min(count, len(self._places)) + 1)
        return np.asarray(self._tree.query(places, list(ranks))[1])

    def _krige(
        self, places: Floats, near: NDArray[np.intp], length: float, nugget: float
    ) -> Floats:
        known = self._places[near]
        among = np.exp(-np.linalg.norm(known[:, :, None] - known[:, None], axis=3) / length)
        towards = np.exp(-np.linalg.norm(known - places[:, None], axis=2) / length)
        weights = np.linalg.solve(among + nugget * np.eye(near.shape[1]), towards[..., None])
        return np.asarray((weights * self._log_gains[near]).sum(1))
