"""Writes the ICC profile of an RGB space that a file describes by its primaries and gamma.

Pillow's ImageCms applies any profile, but can only make sRGB's. The layout is that of ICC.1, v4.
"""

import functools
import struct

import numpy as np

SRGB = 0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06
"""The x and y of white, red, green and blue, in the order of a PNG's cHRM."""
ADOBE_RGB = 0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


@functools.lru_cache(maxsize=16)
def rgb_profile(chromaticities: tuple[float, ...], gamma: float | None) -> bytes:
    """A matrix profile. Raises `ValueError` if the primaries span no colours.

    Args:
        chromaticities: eight numbers, as in `SRGB`.
        gamma: the power that turns a stored value into light, or None for sRGB's curve.
    """
    x, y = np.reshape(chromaticities, (4, 2)).T
    white, primaries = np.split(np.stack([x, y, 1 - x - y]), [1], axis=1)
    with np.errstate(all="ignore"):
        gains = _BRADFORD @ _D50 / (_BRADFORD @ white)[:, 0]
        to_d50 = np.linalg.solve(_BRADFORD, gains[:, None] * _BRADFORD)
        colourants = to_d50 @ (primaries * np.linalg.solve(primaries, white).T)
    if not (abs(colourants) < 100).all():
        raise ValueError("its primaries make no sense")
    curve = (gamma,) if gamma else (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(*_D50)}
    for letter, colourant in zip((b"r", b"g", b"b"), colourants.T, strict=True):
        tags[letter + b"XYZ"] = b"XYZ \0\0\0\0" + _fixed(*colourant)
        tags[letter + b"TRC"] = struct.pack(">4s4xH2x", b"para", 0 if gamma else 3) + _fixed(*curve)
    table, end = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, end, len(content))
        end += len(content)
    header = struct.pack(">I4xB3x12s12x4s28x", end, 4, b"mntrRGB XYZ ", b"acsp") + _fixed(*_D50)
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def _fixed(*numbers: float) -> bytes:
    return struct.pack(f">{len(numbers)}i", *(round(number * 65536) for number in numbers))
