"""Opens and decodes picture files, whatever their format, depth and orientation."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from raygrid._core.extras import import_extra
from raygrid.nerf.runtime.errors import CaptureError

MAX_PIXELS = 2**28
_BLOCK_BYTES = 2**24
_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".tif",
    ".tiff",
    ".bmp",
    ".avif",
    ".ppm",
    ".pgm",
    *_HEIF_SUFFIXES,
)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    TypeError,
    ValueError,
    EOFError,
    RuntimeError,
    Image.DecompressionBombError,
)
_OPENING = threading.Lock()


@dataclass(frozen=True)
class Header:
    stored_size: tuple[int, int]
    has_alpha: bool
    orientation: int
    """EXIF's, from 1, for a picture stored upright, to 8."""

    def size(self, orientation: int) -> tuple[int, int]:
        return self.stored_size[::-1] if orientation > 4 else self.stored_size


@contextmanager
def open_photo(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        if _is_heif(path):
            import_extra("pillow_heif", "colmap", f"reading {path}").register_heif_opener()
        with _open_any_size(path) as image:
            if image.width * image.height > MAX_PIXELS:
                size = f"{image.width}x{image.height}"
                raise ValueError(f"{size} is beyond the limit of {MAX_PIXELS:,} pixels")
            yield image
    except UnidentifiedImageError:
        raise CaptureError(f"{path}: cannot read this photo: not a known image format") from None
    except _DECODING_ERRORS as error:
        raise CaptureError(f"{path}: cannot read this photo: {error}") from error


def _is_heif(path: Path) -> bool:
    """Phones and sharing services also send these under names that end in .jpg."""
    with path.open("rb") as file:
        return path.suffix.lower() in _HEIF_SUFFIXES or file.read(11)[4:] == b"ftyphei"


def _open_any_size(path: Path) -> ImageFile.ImageFile:
    # Pillow's own limit, which is global, is below a phone's 200 megapixels.
    with _OPENING:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def read_exif(image: Image.Image) -> Image.Exif:
    """Empty if damaged: the pixels may still be sound."""
    try:
        # A PNG's own method decodes the whole picture in search of tags.
        return Image.Image.getexif(image)
    except (SyntaxError, ValueError, OSError):
        return Image.Exif()


def read_header(path: Path) -> Header:
    with open_photo(path) as image:
        # Pillow turns a TIFF by itself.
        tag = 1 if image.format == "TIFF" else read_exif(image).get(ExifTags.Base.Orientation)
        return Header(image.size, image.has_transparency_data, tag if tag in _TURNS else 1)


def decode(path: Path, mode: str, orientation: int = 1) -> Image.Image:
    """With 8 bits a channel, and turned as EXIF's `orientation` says."""
    with open_photo(path) as opened:
        # Each block takes the GIL again, so with Pillow's small ones, threads wait for each other.
        opened.decodermaxblock = _BLOCK_BYTES
        opened.load()
        image: Image.Image = opened
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            # Pillow would clip these to 255 rather than scale them.
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no stated range; save it with 8 or 16 bits")
        if image.mode != mode:
            image = image.convert(mode)
        return turned(image, orientation)


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
