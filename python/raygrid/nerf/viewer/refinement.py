"""Draws a view coarsely while it moves, and finer when it rests, a little work at a time."""

import math
from dataclasses import replace
from time import perf_counter

import torch

from raygrid.nerf.model.base import Render, Renderer
from raygrid.rendering.camera import Camera

STRIP_SECONDS = 0.06
_FEWEST_PIXELS = 32 * 32
# A picture of a changing field would show seams if its strips were far apart in time.
_MOST_LIVE_STRIPS = 4


class Refinement:
    """One browser's pictures. Each has twice the sides of the last, up to the window's size.

    Attributes:
        strip_pixels: how many pixels take `STRIP_SECONDS`, as last measured.
    """

    def __init__(self) -> None:
        self.strip_pixels = 4.0 * _FEWEST_PIXELS
        self._window: Camera | None = None
        self._camera: Camera | None = None
        self._strips: list[Render] = []
        self.is_first = False
        """Whether the window's present view has yet to get any picture."""

    @property
    def has_work(self) -> bool:
        return self._camera is not None

    def look(self, window: Camera) -> None:
        """Drops the picture in progress, and starts on one that takes a single strip."""
        self._window, self.is_first = window, True
        self._begin(self.strip_pixels)

    def advance(self, field: Renderer, is_live: bool) -> tuple[Camera, Render] | None:
        """Renders one strip, and returns the picture if that completes it.

        Args:
            is_live: the field is changing, so pictures stay modest and never stop.
        """
        camera, window = self._camera, self._window
        if camera is None or window is None:
            return None
        first = sum(len(strip.depth) for strip in self._strips)
        wanted = camera.height if self.is_first else math.ceil(self.strip_pixels / camera.width)
        rows = min(wanted, camera.height - first)
        started = perf_counter()
        strip = replace(camera, height=rows, cy=camera.cy - first)
        self._strips.append(field.render(strip, out_device="cpu"))
        seconds = max(perf_counter() - started, 1e-6)
        # A strip of sky is quick and says little of the next, so the estimate rises slowly.
        rate = min(rows * camera.width * STRIP_SECONDS / seconds, 2 * self.strip_pixels)
        self.strip_pixels = max(rate, _FEWEST_PIXELS)
        if first + rows < camera.height:
            return None
        picture = Render(*(torch.cat(parts) for parts in zip(*self._strips, strict=True)))
        pixels, self.is_first = 4.0 * camera.width * camera.height, False
        self._begin(min(pixels, _MOST_LIVE_STRIPS * self.strip_pixels) if is_live else pixels)
        if not is_live and (camera.width, camera.height) == (window.width, window.height):
            self._camera = None
        return camera, picture

    def _begin(self, pixels: float) -> None:
        window = self._window
        assert window is not None
        zoom = math.sqrt(pixels / (window.width * window.height))
        sides = (max(round(side * zoom), 1) for side in (window.width, window.height))
        self._camera, self._strips = window if zoom > 0.85 else window.resized(*sides), []
