"""The `raygrid` command."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from raygrid._core.extras import MissingExtraError
from raygrid.cli import reports, results, runs
from raygrid.nerf import CaptureWarning, RaygridError
from raygrid.nerf.runtime.ranks import launched_rank

app = typer.Typer(
    help="Posed photos in, a trained radiance field and new views out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if launched_rank() == 0:
        print(f"warning: {message}", file=sys.stderr)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # Native checks raise RuntimeError, and PyTorch follows the cause with a C++ stack.
    return lines[0] if isinstance(error, RuntimeError) else " ".join(lines)


def _plainly(command: Callable[..., None]) -> Callable[..., None]:
    """Makes a failure that the user can mend one line on standard error, with no traceback."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", CaptureWarning)
                warnings.showwarning = _show_warning
                return command(**arguments)
        except BrokenPipeError:
            raise
        except (RaygridError, MissingExtraError, ValueError, OSError, RuntimeError) as error:
            if os.environ.get("RAYGRID_TRACEBACK"):
                raise
            message, status = f"error: {_cause(error)}", 1
        except KeyboardInterrupt as interrupt:
            message, status = f"interrupted: {interrupt}".rstrip(": "), 130
        print(message, file=sys.stderr)
        raise typer.Exit(status)

    return run


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": runs.demo,
    "train": runs.train,
    "eval": runs.evaluate,
    "render": results.render,
    "export": results.export,
    "view": results.view,
    "inspect": reports.inspect,
    "info": reports.info,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_plainly(_command))


def main() -> None:
    app(prog_name="raygrid")
