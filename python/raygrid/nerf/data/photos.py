"""Reads photos and their masks as bytes."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from raygrid.nerf.data.pictures import decode, open_photo, turned
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.rendering.camera import Camera

MASKED_PIXEL = (255, 0, 255, 1)
"""The native kMaskedPixel. With the least alpha, it is neither solid nor clear in a silhouette."""
_MASKED_WORD = np.array(MASKED_PIXEL, np.uint8).view(np.uint32)[0]


@dataclass(frozen=True)
class Mask:
    """A picture that is white where a photo counts, or black there if `inverted`."""

    path: Path
    inverted: bool = False
    orientation: int = 1


@dataclass(frozen=True)
class Frame:
    """A photo and its camera. The photo is read at the camera's size."""

    path: Path
    camera: Camera
    has_alpha: bool
    orientation: int = 1
    """The EXIF orientation by which the stored pixels are turned to suit the camera."""
    mask: Mask | None = None
    depth_range: tuple[float, float] | None = None
    """How near and how far along the camera's axis the scene lies, if the capture says."""
    turns: int = 0
    """The quarter turns clockwise that would stand it upright, if its pose ignores its EXIF tag."""


def _decode(frame: Frame, channels: int) -> NDArray[np.uint8]:
    image = decode(frame.path, "RGBA"[:channels], frame.orientation)
    size = frame.camera.width, frame.camera.height
    return np.asarray(image if image.size == size else image.resize(size, Image.Resampling.BOX))


def read_mask(frame: Frame) -> Tensor | None:
    """bool [height, width]: the pixels that count. One made of several counts if they all do."""
    if frame.mask is None:
        return None
    path = frame.mask.path
    with open_photo(path) as image:
        holds_labels = image.mode.startswith("I")
        stored = Image.fromarray(np.asarray(image) > 0) if holds_labels else None
    if stored is None:
        grey, alpha = np.moveaxis(np.asarray(decode(path, "LA")), 2, 0)
        # Some tools write 1 for white, and JPEG leaves noise about the edges.
        stored = Image.fromarray((grey > (127 if grey.max() > 127 else 0)) & (alpha > 127))
    left_out = np.asarray(turned(stored, frame.mask.orientation)) == frame.mask.inverted
    size = frame.camera.width, frame.camera.height
    share = Image.fromarray(left_out.astype(np.float32)).resize(size, Image.Resampling.BOX)
    return torch.from_numpy(np.asarray(share) == 0)


def read_photo(frame: Frame) -> Tensor:
    """uint8 [height, width, 3], or 4 with straight alpha."""
    return torch.from_numpy(_decode(frame, 3 + frame.has_alpha).copy())


def check_photo(frame: Frame) -> None:
    """Raises if the photo cannot be read."""
    _decode(frame, 3 + frame.has_alpha)
    read_mask(frame)


def over_background(photo: Tensor, background: Sequence[float]) -> Tensor:
    """A photo's bytes as float32 sRGB [height, width, 3] in [0, 1]."""
    values = photo.float() / 255
    if photo.shape[-1] == 3:
        return values
    return torch.lerp(values.new_tensor(background), values[..., :3], values[..., 3:])


def _keep_freed_buffers() -> None:
    """glibc hands a decoder's buffers back to the system after each photo, and faulting them in
    again takes longer than decoding. Once it has seen a larger block freed, up to 32 MiB, it keeps
    them (see M_MMAP_THRESHOLD in mallopt(3))."""
    np.empty(31 * 2**20, np.uint8)


class PhotoSet:
    """Photos of any sizes, one after another in one array of bytes. A pixel that a mask leaves out
    is `MASKED_PIXEL`."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self.frames = list(frames)
        self.cameras = [frame.camera for frame in frames]
        self.channels = 4 if any(frame.has_alpha or frame.mask for frame in frames) else 3
        shapes, total = [], 0
        for camera in self.cameras:
            shapes.append((total, camera.width, camera.height))
            total += camera.width * camera.height
        self.shapes = torch.tensor(shapes)
        """[photos, 3]: first pixel, width, height."""
        # NumPy asks for huge pages, where PyTorch would take a fault for every 4 kB.
        self.pixels = torch.from_numpy(np.empty((total, self.channels), np.uint8))

        _keep_freed_buffers()
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
        try:
            counted = list(pool.map(self._load, range(len(frames))))
        finally:
            pool.shutdown(cancel_futures=True)
        if frames and frames[0].mask and not any(counted):
            raise CaptureError(f"{frames[0].mask.path}: this and the other masks hide every pixel")

    def _load(self, index: int) -> bool:
        """Returns whether any of the photo counts."""
        frame, pixels = self.frames[index], self[index].numpy()
        pixels[:] = _decode(frame, self.channels)
        if self.channels == 3:
            return True
        words = pixels.view(np.uint32)[..., 0]
        pixels[words == _MASKED_WORD, 0] -= 1
        if (mask := read_mask(frame)) is not None:
            words[~mask.numpy()] = _MASKED_WORD
        return mask is None or bool(mask.any())

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Tensor:
        first, width, height = self.shapes[index].tolist()
        return self.pixels[first : first + width * height].view(height, width, self.channels)
