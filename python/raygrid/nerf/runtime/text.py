"""Reads text and JSON as editors and other tools save them."""

import json
import math
import re
from pathlib import Path
from typing import Any

from raygrid.nerf.runtime.errors import CaptureError

MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_DEPTH = 100
_STRING_OR_EXTRA = re.compile(
    r'("[^"\\]*(?:\\.[^"\\]*)*"?)|//[^\r\n]*|/\*.*?(?:\*/|\Z)|,(?=\s*[\]}])', re.S
)


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise CaptureError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise CaptureError(f"{path}: {error.strerror}") from error
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def read_json(path: Path) -> Any:
    text = read_text(path, MAX_JSON_BYTES)
    if not text.strip():
        raise CaptureError(f"{path}: not valid JSON: the file is empty")
    too_deep = f"{path}: not valid JSON: it is nested too deeply, beyond {MAX_JSON_DEPTH} levels"
    try:
        # instant-ngp allows comments, and deleting the last frame by hand leaves a comma. Line ends
        # stay, so that errors name the right line.
        document = json.loads(
            _STRING_OR_EXTRA.sub(lambda m: m[1] or "\n" * m[0].count("\n") + " ", text)
        )
    except RecursionError:
        raise CaptureError(too_deep) from None
    except ValueError as error:
        raise CaptureError(f"{path}: not valid JSON: {error}") from None
    if _is_too_deep(document):
        raise CaptureError(too_deep)
    return document


def _is_too_deep(document: Any) -> bool:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [value for values in members for value in values if isinstance(value, dict | list)]
    return bool(level)


def as_number(what: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{what} has {str(value)[:40]}, which is not a finite number")
    return number
