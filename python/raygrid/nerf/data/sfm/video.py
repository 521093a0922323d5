"""Takes sharp, evenly spaced photos from a video."""

import itertools
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from raygrid._core.extras import import_extra
from raygrid.nerf.data.sfm.stages import stage
from raygrid.nerf.runtime.errors import CaptureError, CaptureWarning

_PHOTOS_A_SECOND = 3
_FEWEST_PHOTOS, _MOST_PHOTOS = 40, 300
_CANDIDATES = 5
_WHOLE = 0.9


def extract_photos(video: Path, folder: Path) -> list[str]:
    """Writes the sharpest frame of each stretch of the video, upright, and returns the names."""
    ffmpeg = import_extra("imageio_ffmpeg", "colmap", f"reading {video}")
    logging.getLogger("imageio_ffmpeg").addFilter(_is_of_concern)
    try:
        with closing(ffmpeg.read_frames(str(video))) as reader:
            facts = next(reader)
        seconds = facts["duration"] or ffmpeg.count_frames_and_secs(str(video))[1]
        if not seconds > 0:
            raise RuntimeError("it has no length")
        length = seconds * (facts["fps"] or 30)
        wanted = min(max(_PHOTOS_A_SECOND * seconds, _FEWEST_PHOTOS), _MOST_PHOTOS)
        stretch = max(round(length / wanted), 1)
        every = math.ceil(stretch / _CANDIDATES)
        candidates = max(round(stretch / every), 1)
        options = ["-vf", f"select='not(mod(n,{every}))'", "-fps_mode", "passthrough"]
        expected = math.ceil(length / every / candidates)
        with closing(ffmpeg.read_frames(str(video), output_params=options)) as reader:
            names = _save_sharpest(reader, candidates, expected, folder)
        # A varying frame rate also gives fewer photos, so the pictures' own times decide.
        if len(names) < _WHOLE * expected:
            read = ffmpeg.count_frames_and_secs(str(video))[1]
            if read < _WHOLE * seconds:
                message = f"{video}: only {read:.1f} of its {seconds:.1f} s can be read"
                warnings.warn(f"{message}; was it copied whole?", CaptureWarning, stacklevel=2)
        return names
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        has_none = "does not contain any stream" in str(error)
        cause = "it has no pictures" if has_none else str(error).strip().splitlines()[-1]
        raise CaptureError(f"{video}: cannot read this video: {cause}") from None


def _is_of_concern(record: logging.LogRecord) -> bool:
    """imageio-ffmpeg warns of a changed size whenever a phone's video is turned upright."""
    return "different from the source frame size" not in record.getMessage()


def _save_sharpest(reader: Iterator[Any], candidates: int, total: int, folder: Path) -> list[str]:
    size = next(reader)["size"]
    frames = (Image.frombytes("RGB", size, content) for content in reader)
    names: list[str] = []
    folder.mkdir()
    with stage("reading the video", total) as show:
        while best := max(itertools.islice(frames, candidates), key=_sharpness, default=None):
            names.append(f"{len(names):05d}.jpg")
            best.save(folder / names[-1], quality=97, subsampling=0)
            show(len(names))
    return names


def _sharpness(frame: Image.Image) -> float:
    """The variance of the Laplacian, at a size where noise has averaged out."""
    grey = frame.convert("L").reduce(max(max(frame.size) // 960, 1))
    laplacian = ImageFilter.Kernel((3, 3), (0, 1, 0, 1, -4, 1, 0, 1, 0), scale=2, offset=128)
    return float(np.asarray(grey.filter(laplacian))[1:-1, 1:-1].var())
