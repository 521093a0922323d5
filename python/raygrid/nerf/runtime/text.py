"""Reads text and JSON as editors and other tools save them."""

import math
import re
from pathlib import Path
from typing import Any

import pyjson5
import webencodings  # type: ignore[import-untyped]

from raygrid.nerf.runtime.errors import CaptureError

MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_DEPTH = 100


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 if a byte-order mark says so.

    Args:
        content: a file's bytes.
        errors: how to treat other bytes, as in `bytes.decode`.
    """
    return str(webencodings.decode(content, "utf-8", errors)[0])


def read_text(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """A file as `decode_text` reads it. Raises `CaptureError` for any other encoding.

    Args:
        path: the file.
        max_bytes: the size beyond which it is refused.
        errors: as in `decode_text`.
    """
    try:
        if path.stat().st_size > max_bytes:
            raise CaptureError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
        text = decode_text(path.read_bytes(), errors)
    except OSError as error:
        raise CaptureError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CaptureError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text.rstrip("\0"):
        raise CaptureError(f"{path}: has zero bytes; if it is text, save the file as UTF-8")
    return text.rstrip("\0\x1a")  # Old Windows tools end a file with Ctrl-Z.


def read_json(path: Path) -> Any:
    """A JSON5 file, which may have comments, trailing commas, NaN and Infinity.

    Args:
        path: the file.
    """
    text = read_text(path, MAX_JSON_BYTES)
    try:
        return pyjson5.decode(text, maxdepth=MAX_JSON_DEPTH)
    except pyjson5.Json5NestingTooDeep:
        cause = f"it is nested too deeply, beyond {MAX_JSON_DEPTH} levels"
    except pyjson5.Json5DecoderException as error:
        cause = _readable(str(error.message), text) if text.strip() else "the file is empty"
    raise CaptureError(f"{path}: not valid JSON: {cause}")


def _readable(message: str, text: str) -> str:
    """pyjson5 gives offsets and code points, where people look for lines and characters."""

    def line(offset: re.Match[str]) -> str:
        number = text.count("\n", 0, max(int(offset[1]) - 1, 0)) + 1
        return f"on line {number}"

    message = re.sub(r"near (\d+)", line, re.sub(r"\bb'(.*?)'", r"\1", message))
    return re.sub(r"U\+([0-9a-fA-F]{4,5})", lambda code: repr(chr(int(code[1], 16))), message)


def as_number(what: str, value: Any) -> float:
    """A finite number, which may be in quotes. Raises `ValueError` for anything else.

    Args:
        what: names the value in the error.
        value: as the file has it.
    """
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{what} has {str(value)[:40]}, which is not a finite number")
    return number
