"""The viewer's page and its controls."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from raygrid.nerf.cameras.camera_file import format_cameras
from raygrid.nerf.model.base import Render, Renderer
from raygrid.nerf.render.depth import shade_depth, shade_normals, surface_distance, surface_normals
from raygrid.nerf.runs.saving import Progress
from raygrid.nerf.runtime.pictures import as_bytes
from raygrid.nerf.viewer.outlines import CameraOutlines
from raygrid.nerf.viewer.poses import BrowserPose
from raygrid.nerf.viewer.refinement import Refinement
from raygrid.nerf.viewer.server import LOOPBACK, start_server, stop_server
from raygrid.rendering.camera import Camera

_DEPTH_SIDE = 256
_REPORT_SECONDS = 0.25
# While training, each second of drawing is followed by this many of training alone.
_REST_MOVING, _REST_STILL = 1.0, 9.0


@dataclass
class _Visitor:
    refinement: Refinement = field(default_factory=Refinement)
    wish: object = None
    """The pose and the settings that the pictures are for."""
    caption: Any = None


class Viewer:
    """Serves a page on which to orbit a field. Close it, or use it in a `with` statement.

    All rendering happens inside `report` and `serve`, on the caller's thread and stream. It thus
    falls between training steps, and never meets a CUDA graph that is being captured.

    Args:
        host: the address to listen on. Only this machine can reach the default.
        port: by default, the first free one from 8080. Zero takes any.
    """

    def __init__(self, host: str = LOOPBACK, port: int | None = None) -> None:
        self._server, self.url = start_server(host, port)
        self._field: Renderer | None = None
        self._visitors: dict[int, _Visitor] = {}
        self._outlines = CameraOutlines(self._server)
        self._keys: list[Camera] = []
        self._version, self._is_live = 0, False
        self._report_at = self._move_at = self._refine_at = 0.0
        gui = self._server.gui
        gui.set_panel_label("raygrid")
        self._status = gui.add_markdown("Loading")
        self._bar = gui.add_progress_bar(0, visible=False)
        self._layer = gui.add_dropdown("Show", ("colour", "depth", "normals"))
        self._cameras = gui.add_checkbox("Cameras", True, hint="Click one to go there.")
        self._cameras.on_update(lambda _: self._outlines.show(self._cameras.value))
        with gui.add_folder("Camera file", expand_by_default=False):
            gui.add_button("Add this view").on_click(self._add_key)
            self._download = gui.add_button("Download", disabled=True)
            self._download.on_click(self._send_keys)

    def __enter__(self) -> "Viewer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the server, and frees its port."""
        stop_server(self._server)

    def show(
        self,
        field: Renderer,
        train_cameras: Sequence[Camera],
        test_cameras: Sequence[Camera] = (),
        status: str = "",
    ) -> None:
        """Shows this field from now on. Browsers stay where they are if its space is the same.

        Args:
            field: a field or a `Stage`.
            train_cameras: outlined in blue. The page opens at one of them.
            test_cameras: outlined in orange.
            status: a line of plain text for the panel.
        """
        if not train_cameras:
            raise ValueError("train_cameras is empty")
        is_new = self._field is None or self._field.space != field.space
        self._field = field
        self.finish(status)
        if is_new:
            self._outlines.place(field.space, train_cameras, test_cameras)

    def report(self, progress: Progress) -> None:
        """Shows training's statistics, and takes a turn at drawing if one is due.

        Args:
            progress: what `train` gives to `on_progress`.
        """
        self._is_live, now = True, time.perf_counter()
        if now >= self._report_at:
            self._report_at, statistics = now + _REPORT_SECONDS, progress.statistics
            scores = f"training PSNR {statistics.psnr:.1f} dB"
            self._status.content = f"Step {statistics.step}, {progress.seconds:.0f} s, {scores}"
            self._bar.value, self._bar.visible = 100 * progress.fraction, True
        if now >= self._move_at and self._draw(refine=now >= self._refine_at):
            spent = time.perf_counter() - now
            self._move_at = now + spent * (1 + _REST_MOVING)
            self._refine_at = now + spent * (1 + _REST_STILL)

    def finish(self, status: str) -> None:
        """Notes that the field has stopped changing, so that pictures reach their full size.

        Args:
            status: a line of plain text for the panel.
        """
        self._status.content, self._bar.visible = _as_markdown(status), False
        self._version, self._is_live = self._version + 1, False

    def serve(self, seconds: float = math.inf) -> None:
        """Draws for the browsers.

        Args:
            seconds: for how long. By default, until Ctrl-C.
        """
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            if not self._draw(refine=True):
                time.sleep(0.01)

    @torch.no_grad()
    def _draw(self, refine: bool) -> bool:
        """Gives each browser a strip, if it needs one. Returns whether any did."""
        clients, shown = self._server.get_clients(), self._field
        if shown is None:
            return False
        self._visitors = {key: self._visitors.get(key) or _Visitor() for key in clients}
        worked = False
        for key, client in clients.items():
            visitor, pose = self._visitors[key], BrowserPose.of_client(client)
            refinement = visitor.refinement
            wish = pose, self._layer.value, self._cameras.value, self._version, self._is_live
            if wish != visitor.wish and (window := pose.to_camera(shown.space)) is not None:
                visitor.wish = wish
                refinement.look(window)
            if refinement.has_work and (refine or refinement.is_first):
                worked = True
                if (done := refinement.advance(shown, self._is_live)) is not None:
                    self._send(client, visitor, *done, shown.space.scale)
        return worked

    def _send(
        self, client: Any, visitor: _Visitor, camera: Camera, view: Render, scale: float
    ) -> None:
        picture = view.colour
        if self._layer.value == "depth":
            picture = shade_depth(view.depth, view.opacity)[..., None].expand(-1, -1, 3)
        elif self._layer.value == "normals":
            picture = shade_normals(surface_normals(view, camera), view.opacity)
        depth = (_axial_depth(view, camera) / scale).numpy() if self._cameras.value else None
        pixels = as_bytes(picture).numpy()
        client.scene.set_background_image(pixels, format="jpeg", jpeg_quality=90, depth=depth)
        visitor.caption = visitor.caption or client.gui.add_markdown("")
        visitor.caption.content = f"{camera.width} x {camera.height} pixels"

    def _add_key(self, event: Any) -> None:
        if self._field and (
            key := BrowserPose.of_client(event.client).to_camera(self._field.space)
        ):
            self._keys.append(key)
            self._download.label, self._download.disabled = f"Download ({len(self._keys)})", False

    def _send_keys(self, event: Any) -> None:
        content = format_cameras(self._keys).encode()
        event.client.send_file_download("cameras.json", content, save_immediately=True)


def _as_markdown(text: str) -> str:
    """viser's Markdown is MDX, which runs code in braces, in tags and after "import"."""
    return re.sub(r"^[^A-Z]|[^a-zA-Z0-9 ,.-]", lambda match: f"&#{ord(match[0])};", text)


def _axial_depth(view: Render, camera: Camera) -> Tensor:
    """Coarse, since it only hides the cameras that are behind the scene, and is slow to send."""
    stride = math.ceil(max(camera.width, camera.height) / _DEPTH_SIDE)
    every = slice(None, None, stride)
    x = (torch.arange(camera.width)[every] + 0.5 - camera.cx) / camera.fx
    y = (torch.arange(camera.height)[every, None] + 0.5 - camera.cy) / camera.fy
    coarse = Render(*(part[every, every] for part in view))
    return surface_distance(coarse) / (1 + x * x + y * y).sqrt()
