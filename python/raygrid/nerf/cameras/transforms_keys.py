"""The camera that a frame's keys describe, in a transforms file or a camera file."""

import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch

from raygrid.nerf.runtime.text import as_number
from raygrid.rendering.camera import Camera

_PINHOLES = (
    "OPENCV",
    "FULL_OPENCV",
    "PINHOLE",
    "SIMPLE_PINHOLE",
    "SIMPLE_RADIAL",
    "RADIAL",
    "PERSPECTIVE",
)
_FISHEYES = ("OPENCV_FISHEYE", "RADIAL_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "FISHEYE")
_LISTED_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")
_OTHER_LENS_FLAGS = ("latlong", "equirectangular", "orthographic", "ftheta_p0")


def frame_values(entry: dict[str, Any], document: dict[str, Any]) -> Mapping[str, Any]:
    """A frame's own values override the file's, in whichever form each gives the lens."""
    own = {key: value for key, value in entry.items() if value is not None}
    overridden = {f"fl_{axis}": None for axis in "xy" if f"camera_angle_{axis}" in own}
    if not own.keys().isdisjoint(_LISTED_COEFFICIENTS):
        overridden["distortion_params"] = None
    return ChainMap(own, overridden, document)


def _number(values: Mapping[str, Any], key: str, default: float = 0.0) -> float:
    return default if values.get(key) is None else as_number(f'"{key}"', values[key])


def _is_set(values: Mapping[str, Any], key: str) -> bool:
    value = values.get(key)
    return (
        value.strip().lower() not in ("", "0", "false") if isinstance(value, str) else bool(value)
    )


def stated_size(values: Mapping[str, Any]) -> tuple[float, float] | None:
    size = _number(values, "w", math.inf), _number(values, "h", math.inf)
    if min(size) < 1:
        raise ValueError('"w" and "h" must be at least 1')
    return size if max(size) < math.inf else None


def _pose(values: Mapping[str, Any]) -> torch.Tensor:
    rows = values.get("transform_matrix")
    is_matrix = isinstance(rows, list) and all(isinstance(r, list) and len(r) == 4 for r in rows)
    if rows is None or not is_matrix or len(rows) not in (3, 4):
        raise ValueError('"transform_matrix" must be 3 or 4 rows of 4 numbers')
    numbers = [[as_number('the pose, "transform_matrix",', v) for v in row] for row in rows]
    if any(abs(number) > 1e-4 for row in numbers[3:] for number in row[:3]):
        raise ValueError('the last row of "transform_matrix" is not 0 0 0 1; is it transposed?')
    return torch.tensor(numbers, dtype=torch.float64)


def _distortion(values: Mapping[str, Any]) -> tuple[tuple[float, ...], bool]:
    """The coefficients, and whether they are a fisheye's."""
    model = str(values.get("camera_model") or "OPENCV").strip().upper()
    fisheye = model in _FISHEYES or _is_set(values, "is_fisheye")
    others = [key for key in _OTHER_LENS_FLAGS if _is_set(values, key)]
    if model in _PINHOLES + _FISHEYES and (listed := values.get("distortion_params")) is not None:
        if not isinstance(listed, list) or len(listed) != len(_LISTED_COEFFICIENTS):
            raise ValueError(f'"distortion_params" must list {", ".join(_LISTED_COEFFICIENTS)}')
        values = dict(zip(_LISTED_COEFFICIENTS, listed, strict=True))
    # Tools disagree on whether a pinhole's k4 multiplies or divides.
    others += [key for key in ("k4", "k5", "k6")[fisheye:] if _number(values, key) != 0]
    if model not in _PINHOLES + _FISHEYES or others:
        lens = others[0] if others else model[:40]
        raise ValueError(
            f"the lens ({lens}) is not supported; pinhole, OpenCV and fisheye ones are"
        )
    keys = ("k1", "k2", "p1", "p2", "k3", "k4")[: 5 + fisheye]
    return tuple(_number(values, key) for key in keys), fisheye


def _focal_length(values: Mapping[str, Any], axis: str, side: float) -> float | None:
    if values.get(f"fl_{axis}") is not None:
        return _number(values, f"fl_{axis}")
    if values.get(f"camera_angle_{axis}") is None:
        return None
    angle = _number(values, f"camera_angle_{axis}")
    if not 1e-30 < angle < math.pi:
        raise ValueError(f'"camera_angle_{axis}" is in radians, from 0 to pi, not {angle}')
    return side / 2 / math.tan(angle / 2)


def read_camera(entry: dict[str, Any], document: dict[str, Any], width: int, height: int) -> Camera:
    """A frame's camera, scaled from the stated size to this one. May raise `ValueError`."""
    values = frame_values(entry, document)
    distortion, fisheye = _distortion(values)
    y = height / _number(values, "h", height)
    x = width / _number(values, "w", width / y)
    y = y if values.get("h") is not None else x
    stated_width, stated_height = _number(values, "w", width / x), _number(values, "h", height / y)
    fx, fy = _focal_length(values, "x", stated_width), _focal_length(values, "y", stated_height)
    fx, fy = fy if fx is None else fx, fx if fy is None else fy
    if fx is None or fy is None:
        raise ValueError('there is no focal length: give "fl_x" or "camera_angle_x"')
    cx, cy = _number(values, "cx", stated_width / 2), _number(values, "cy", stated_height / 2)
    return Camera(_pose(values), width, height, fx * x, fy * y, cx * x, cy * y, distortion, fisheye)
