"""Rewrites the library's messages, which name keywords, to name a command's flags."""

import re
from collections.abc import Collection

_FLAG_NAMES = {"sample_budget": "samples"}
_KEYWORD = re.compile(r"`(\w+)(?:=(?:True|'(\w+)'))?[^`]*`")


def with_flags(message: str, parameters: Collection[str]) -> str:
    """Changes only the argument that a message begins with, and the advice that it ends with, so
    names of files stay as they are. Advice that the command has no flag for is left out.

    Args:
        message: as `raygrid.nerf.runtime.errors` describes.
        parameters: the names of the command's parameters.
    """

    def flag(keyword: str) -> str | None:
        name = _FLAG_NAMES.get(keyword, keyword)
        return f"--{name.replace('_', '-')}" if name in parameters else None

    def reworded(match: re.Match[str]) -> str:
        return " ".join(filter(None, (flag(match[1]), match[2])))

    message = re.sub(r"^\w+(?= must )", lambda match: flag(match[0]) or match[0], message)
    cause, _, advice = message.rpartition("; ")
    # Advice holds no path, and a name that looks like advice is followed by a colon.
    if not cause or re.search("[/:]", advice):
        return message
    usable = [
        _KEYWORD.sub(reworded, way)
        for way in advice.split(", or ")
        if all(flag(match[1]) for match in _KEYWORD.finditer(way))
    ]
    return f"{cause}; {', or '.join(usable)}" if usable else cause
