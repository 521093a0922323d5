"""Finds the few training photos that are blank, or whose alpha contradicts the rest."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raygrid._core.threads import one_thread
from raygrid.nerf.cameras.consensus import few
from raygrid.nerf.data.bounds import focus_of
from raygrid.nerf.data.capture import Capture, leave_out
from raygrid.nerf.data.photos import MASKED_PIXEL, Frame, PhotoSet
from raygrid.nerf.data.silhouette import Silhouette
from raygrid.nerf.data.visual_hull import VisualHull, choose_views
from raygrid.nerf.runtime.errors import CaptureError
from raygrid.nerf.runtime.ranks import Ranks

BLANK = "a blank photo"
TRANSPARENT = "a wholly transparent photo"
STRAY_ALPHA = "transparent pixels among opaque photos"
WRONG_MATTE = "alpha that the other views contradict"

_SAMPLES_A_SIDE = 64
_HULL_CELLS = 16


class _Summary(NamedTuple):
    """Of the pixels that a mask leaves in, in levels from 0 to 255."""

    has_clear: bool
    is_all_clear: bool
    contrast: float
    brightest: float


@one_thread()
def leave_out_bad_photos(
    capture: Capture, photos: PhotoSet, ranks: Ranks | None = None
) -> tuple[Capture, PhotoSet]:
    """The capture and its photos without the bad ones, which one `CaptureWarning` names.

    Args:
        capture: as `load_capture` gave it.
        photos: this rank's share of `capture.train`. The result takes over its memory, so do not
            use it again.
        ranks: all of them must make this call. The new `capture.train` is in the order in which
            `ranks.unshare` joins the shares that are left.
    """
    ranks = ranks or Ranks(torch.device("cpu"))
    frames = ranks.unshare(photos.frames)
    summaries = ranks.unshare([_summarise(photos[index]) for index in range(len(photos))])
    faults = _blank_photos(summaries) | _stray_alpha(frames, summaries)
    if sum(summary.has_clear for summary in summaries) > few(len(frames)) > 0:
        faults = _wrong_mattes(frames, photos, ranks) | faults
    if not faults:
        return capture, photos
    reasons = {frames[row].path: faults[row] for row in sorted(faults)}
    kept = [index for index, frame in enumerate(photos.frames) if frame.path not in reasons]
    if not all(ranks.gather(bool(kept))):
        names = ", ".join(path.name for path in reasons)
        raise CaptureError(f"{capture.path}: without the bad photos {names}, a rank has none")
    photos = _compact(photos, kept)
    capture = leave_out(capture, reasons, warn=ranks.is_first)
    return replace(capture, train=ranks.unshare(photos.frames)), photos


def _summarise(photo: Tensor) -> _Summary:
    pixels = photo.numpy()
    step = max(max(pixels.shape[:2]) // _SAMPLES_A_SIDE, 1)
    sample = pixels[step // 2 :: step, step // 2 :: step].reshape(-1, pixels.shape[2])
    has_clear = is_all_clear = False
    if pixels.shape[2] == 4:
        # Alpha is a pixel's highest byte. A sample may miss a small object or a small hole.
        words, alpha = pixels.view("<u4"), sample[:, 3]
        has_clear = bool((alpha == 0).any() or words.min() >> 24 == 0)
        is_all_clear = has_clear and not (alpha > 1).any() and words.max() >> 24 == 0
        sample = sample[alpha > MASKED_PIXEL[3]]
    if len(sample) < _SAMPLES_A_SIDE:
        return _Summary(has_clear, bool(is_all_clear), np.nan, np.nan)
    colours = np.sort(sample[:, :3].T, kind="stable").astype(float)
    low, high = colours[:, len(sample) // 200], colours[:, -1 - len(sample) // 200]
    return _Summary(has_clear, False, float((high - low).max()), float(high.max()))


def _if_few(faults: dict[int, str], count: int) -> dict[int, str]:
    """What many photos share is the nature of the capture."""
    return faults if len(faults) <= few(count) else {}


def _blank_photos(summaries: Sequence[_Summary]) -> dict[int, str]:
    contrasts = [summary.contrast for summary in summaries if not np.isnan(summary.contrast)]
    typical = float(np.median(contrasts)) if contrasts else 0.0
    faults = {}
    for row, summary in enumerate(summaries):
        # A bare wall still has shading. A lens cap leaves noise, but nothing bright.
        is_flat = summary.contrast <= 2 or summary.brightest <= 20
        if summary.is_all_clear:
            faults[row] = TRANSPARENT
        elif is_flat and summary.contrast < typical / 4:
            faults[row] = BLANK
    # These say nothing of the scene, so more than a few may go.
    return faults if few(len(summaries)) and len(faults) <= len(summaries) / 3 else {}


def _stray_alpha(frames: Sequence[Frame], summaries: Sequence[_Summary]) -> dict[int, str]:
    rows = [row for row, s in enumerate(summaries) if s.has_clear and not s.is_all_clear]
    # Where every photo has alpha, several may rightly show a piece of sky that was cut out.
    if len(rows) > 2 and all(frame.has_alpha for frame in frames):
        return {}
    return _if_few(dict.fromkeys(rows, STRAY_ALPHA), len(frames))


def _wrong_mattes(frames: Sequence[Frame], photos: PhotoSet, ranks: Ranks) -> dict[int, str]:
    """Ranks exchange the silhouettes that carve the hull, and each tests its own photos on it."""
    chosen = {frames[row].path for row in choose_views(len(frames))}
    own = {
        frame.path: Silhouette(frame.camera, photos[index])
        for index, frame in enumerate(photos.frames)
        if frame.path in chosen
    }
    views = {path: view for share in ranks.gather(own) for path, view in share.items()}
    hull = VisualHull(
        [views[f.path] for f in frames if f.path in views], focus_of(frames), _HULL_CELLS
    )
    verdicts = [
        hull.box is not None
        and hull.contradicts(own.get(frame.path) or Silhouette(frame.camera, photos[index]))
        for index, frame in enumerate(photos.frames)
    ]
    rows = np.flatnonzero(ranks.unshare(verdicts)).tolist()
    return _if_few(dict.fromkeys(rows, WRONG_MATTE), len(frames))


def _compact(photos: PhotoSet, kept: Sequence[int]) -> PhotoSet:
    """Moves the kept photos to the front of the same memory, which may be most of the machine's."""
    result = copy.copy(photos)
    result.frames = [photos.frames[index] for index in kept]
    result.cameras = [frame.camera for frame in result.frames]
    if not any(frame.has_alpha or frame.is_masked for frame in result.frames):
        result.channels = 3
    result.shapes = photos.shapes[list(kept)]
    sizes = result.shapes[:, 1:].prod(1)
    result.shapes[:, 0] = sizes.cumsum(0) - sizes
    memory = photos.pixels.view(-1)[: int(sizes.sum()) * result.channels]
    result.pixels = memory.view(-1, result.channels)
    for place, index in enumerate(kept):
        # NumPy allows the two to overlap.
        result[place].numpy()[:] = photos[index].numpy()[..., : result.channels]
    return result
