"""Imports optional dependencies on use."""

import importlib
import shlex
import sys
from typing import Any


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message has the command that installs it."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`module`, which the extra `extra` installs. `purpose` is what needs it, as "the viewer"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        state = "is not installed" if absent else f"fails to load ({error})"
        command = shlex.join([sys.executable, "-m", "pip", "install", f"raygrid[{extra}]"])
        message = f"{purpose} needs {package}, which {state}; run: {command}"
        raise MissingExtraError(message, name=package) from error
