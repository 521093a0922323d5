"""Renders a list of cameras to pictures or to a video."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raygrid.nerf.cameras.views import spread_over
from raygrid.nerf.model.field import WHITE, Renderer
from raygrid.nerf.render.depth import depth_range, shade_depth, shade_normals, surface_normals
from raygrid.nerf.render.video import find_ffmpeg, video_writer
from raygrid.nerf.runtime.files import as_bytes, claim_file, save_picture, writing
from raygrid.nerf.runtime.ranks import Ranks
from raygrid.rendering.camera import Camera

_OTHER_VIDEOS = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".webm")


def is_video(out: Path) -> bool:
    """Whether `out` names an MP4 file rather than a folder."""
    if out.suffix.lower() in _OTHER_VIDEOS and not out.is_dir():
        raise ValueError(f"{out}: videos are written as MP4, so end the name with .mp4")
    return out.suffix.lower() == ".mp4" and not out.is_dir()


def check_fps(fps: float) -> None:
    if not 0.01 <= fps <= 1000:
        raise ValueError(f"fps must be from 0.01 to 1000, not {fps}")


def render_views(
    field: Renderer,
    cameras: Sequence[Camera],
    out: str | Path,
    *,
    name: str = "view",
    depth: bool = False,
    normals: bool = False,
    background: Sequence[float] = WHITE,
    fps: float = 30.0,
    overwrite: bool = False,
    ranks: Ranks | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> list[Path]:
    """Writes `out` if it ends in .mp4, and otherwise `out/NAME_0000.png` and so on.

    Returns the videos, or the folder.

    Args:
        depth: adds pictures or a video of depth, as does `normals`. Pictures come with the numbers.
        overwrite: whether a video may replace a file. Pictures always replace those of their names.
        ranks: all call this, and each renders a share of the views.
        on_progress: gets the share that is done.
    """
    if not cameras:
        raise ValueError("cameras is empty")
    check_fps(fps)
    out, ranks = Path(out), ranks or Ranks(field.device)
    ranks.require_same((str(out), name, len(cameras), depth, normals))
    span = _common_depth_range(field, cameras) if depth else None
    layers = _Layers(field, background, depth, normals, span)
    report = on_progress or (lambda _: None)
    if is_video(out):
        return _write_videos(layers, cameras, out, fps, overwrite, ranks, report)
    with ranks.failing_together():
        for index in ranks.share(range(len(cameras))):
            pictures, arrays = layers.render(cameras[index])
            stem = f"{name}_{index:04d}"
            for ending, picture in zip(layers.endings, pictures, strict=True):
                save_picture(out / f"{stem}{ending}.png", picture)
            if arrays:
                with writing(out / f"{stem}.npz"):
                    on_host = {key: array.cpu().numpy() for key, array in arrays.items()}
                    np.savez(out / f"{stem}.npz", **on_host)  # type: ignore[arg-type]
            report(min(index + ranks.count, len(cameras)) / len(cameras))
    return [out]


@dataclass(frozen=True)
class _Layers:
    field: Renderer
    background: Sequence[float]
    depth: bool
    normals: bool
    span: tuple[float, float] | None

    @property
    def endings(self) -> list[str]:
        return ["", *["_depth"] * self.depth, *["_normals"] * self.normals]

    def render(self, camera: Camera) -> tuple[list[Tensor], dict[str, Tensor]]:
        """A picture for each ending, and the numbers behind them."""
        view = self.field.render(camera, self.background, out_device="cpu")
        pictures = [view.colour]
        arrays: dict[str, Tensor] = {}
        if self.depth:
            pictures.append(shade_depth(view.depth, view.opacity, self.span))
            arrays |= {"depth": view.depth, "opacity": view.opacity}
        if self.normals:
            arrays |= {"normals": surface_normals(view, camera), "opacity": view.opacity}
            pictures.append(shade_normals(arrays["normals"], view.opacity))
        return pictures, arrays


def _common_depth_range(field: Renderer, cameras: Sequence[Camera]) -> tuple[float, float] | None:
    """One range for all the views, or else their greys would flicker."""
    views = [field.render(camera.resized(48, 48)) for camera in spread_over(cameras, 12)]
    return depth_range(torch.cat([v.depth for v in views]), torch.cat([v.opacity for v in views]))


def _write_videos(
    layers: _Layers,
    cameras: Sequence[Camera],
    out: Path,
    fps: float,
    overwrite: bool,
    ranks: Ranks,
    report: Callable[[float], None],
) -> list[Path]:
    """Ranks render a view each in turn, and the first encodes them."""
    paths = [out.with_stem(out.stem + ending) for ending in layers.endings]
    width, height = cameras[0].width, cameras[0].height
    with ExitStack() as files:
        writers = []
        with ranks.failing_together():
            if ranks.is_first:
                find_ffmpeg()
                for path in paths:
                    claim_file(path, overwrite)
                writers = [files.enter_context(video_writer(p, width, height, fps)) for p in paths]
        for first in range(0, len(cameras), ranks.count):
            with ranks.failing_together():
                own = ranks.share(cameras[first : first + ranks.count])
                views = [layers.render(camera.framed(width, height))[0] for camera in own]
            turn = ranks.collect([as_bytes(picture).numpy() for view in views for picture in view])
            with ranks.failing_together():
                for pictures in turn:
                    for add, picture in zip(writers, pictures, strict=False):
                        add(picture)
            report(min(first + ranks.count, len(cameras)) / len(cameras))
        with ranks.failing_together():
            files.close()
    return paths
