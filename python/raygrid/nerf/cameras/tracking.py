"""Tells the poses that a tracker writes when it has lost its place."""

import numpy as np
from numpy.typing import ArrayLike


def is_lost(rotation: ArrayLike, position: ArrayLike) -> bool:
    """Whether a pose has NaN or an infinity, or a rotation of zeros.

    Args:
        rotation: a matrix or a quaternion.
        position: its translation.
    """
    return not (np.isfinite(rotation).all() and np.isfinite(position).all() and np.any(rotation))
