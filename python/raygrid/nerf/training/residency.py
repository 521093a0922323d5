"""Keeps training photos on a device: all of them if they fit, or else a share that rotates."""

import math

import torch
from torch import Tensor

from raygrid._core.structs import Structs
from raygrid.nerf.data.photos import PhotoSet
from raygrid.nerf.model.space import SceneSpace

# Left on a GPU for the step's scratch, its graph, rendering and the allocator's rounding.
_RESERVE_BYTES = 3 * 2**29


def room_for_photos(device: torch.device) -> int | None:
    """The bytes that photos may take. On the CPU they are where they need to be already."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device.index) * total
    usable = min(free + torch.cuda.memory_reserved(device), int(allowed))
    usable -= torch.cuda.memory_allocated(device)
    return max(usable - _RESERVE_BYTES, usable // 4, 1)


class ResidentPhotos:
    """The buffers that a step draws its rays from. Their addresses never change.

    If the photos exceed `limit` bytes, the buffers hold every `stride`-th row of each. A step thus
    still draws evenly from all the views, and `rotate` moves the photos on to their other rows, one
    photo after another.

    Args:
        pixels_a_step: how many pixels `rotate` replaces for each step.
    """

    def __init__(
        self,
        photos: PhotoSet,
        space: SceneSpace,
        device: torch.device,
        limit: int | None,
        pixels_a_step: int,
    ) -> None:
        self._photos, self._pixels_a_step = photos, pixels_a_step
        self.cameras = torch.tensor([space.camera_row(c) for c in photos.cameras]).to(device)
        self.vignetting = torch.zeros(len(photos), 3, device=device)
        self.stride = _least_stride(photos, limit)
        self._swaps: int | None = None
        if self.stride == 1:
            firsts, widths, heights = photos.shapes.numpy().T
            whole = {"first_pixel": firsts, "width": widths, "count": heights, "row_stride": 1}
            self.rows = Structs.of("PhotoRows", device, len(photos), **whole)
            self.pixels = photos.pixels.to(device)
            return
        sizes = _share_sizes(photos, self.stride)
        self._firsts = (sizes.cumsum(0) - sizes).tolist()
        self.rows = Structs.of("PhotoRows", device, len(photos))
        self.pixels = photos.pixels.new_empty(int(sizes.sum()), photos.channels, device=device)
        self.rotate(0)

    @property
    def arguments(self) -> dict[str, Tensor]:
        """For the native operators."""
        lenses = {"cameras": self.cameras, "vignetting": self.vignetting}
        return lenses | {"photo_rows": self.rows.data, "pixels": self.pixels}

    def rotate(self, step: int) -> None:
        """Queues the copies that are due by `step`. What is held depends on that alone, so a
        resumed run sees what an unbroken one would."""
        if self.stride == 1:
            return
        count = len(self._photos)
        swaps = step * self._pixels_a_step * count // len(self.pixels)
        known = self._swaps is not None and swaps - count < self._swaps <= swaps
        for swap in range((self._swaps or 0) if known else swaps - count, swaps):
            turn, index = divmod(swap, count)
            self._hold(index, turn + index)
        self._swaps = swaps

    def _hold(self, index: int, turn: int) -> None:
        photo = self._photos[index]
        stride = min(self.stride, len(photo))
        first_row = turn % stride
        share = photo[first_row::stride]
        height, width = share.shape[:2]
        first = self._firsts[index]
        send(share, self.pixels[first : first + height * width].view(share.shape))
        held = {"width": width, "count": height, "first_row": first_row, "row_stride": stride}
        rows = Structs.of("PhotoRows", "cpu", first_pixel=first, **held)
        send(rows.data[0], self.rows.data[index])


def send(values: Tensor, target: Tensor) -> None:
    """Copies in stream order without waiting. PyTorch keeps a pinned block until its copy ends."""
    if target.is_cuda:
        values = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
    target.copy_(values, non_blocking=True)


def _share_sizes(photos: PhotoSet, stride: int) -> Tensor:
    widths, heights = photos.shapes[:, 1], photos.shapes[:, 2]
    return widths * ((heights + stride - 1) // stride)


def _least_stride(photos: PhotoSet, limit: int | None) -> int:
    """Each photo keeps at least a row, whatever the limit."""
    if limit is None:
        return 1
    tallest = int(photos.shapes[:, 2].max())
    for stride in range(math.ceil(photos.pixels.nbytes / limit), tallest):
        if int(_share_sizes(photos, stride).sum()) * photos.channels <= limit:
            return stride
    return tallest
