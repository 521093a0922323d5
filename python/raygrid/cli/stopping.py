"""Stops a command promptly on Ctrl-C or another ending signal, even inside a long native call."""

import os
import signal
import threading
import time
from contextlib import suppress

from raygrid.nerf.runtime.files import remove_scratch_folders
from raygrid.nerf.runtime.signals import deferring, ending_signals

INTERRUPTED = 130
_GRACE_SECONDS = 1.2
_SHOW_CURSOR = b"\x1b[?25h\n"

_exit_status: int | None = None
"""Set once the command has said how it ended, and only Python's own exit is left."""


def stop_promptly() -> None:
    """Makes every ending signal raise `KeyboardInterrupt`, for the rest of the process.

    Python raises that only between its own instructions, and at exit it waits for worker threads.
    If the command is still there after a moment, a thread therefore ends it. Outputs are whole at
    any moment, and work that defers signals, such as saving a run, is waited for.
    """
    numbers = ending_signals()
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reader, numbers), daemon=True).start()


def note_exit(status: int) -> None:
    """An interrupted command skips Python's own exit, which can take a second with PyTorch."""
    global _exit_status
    _exit_status = status
    if status == INTERRUPTED:
        os._exit(status)


def _watch(reader: int, numbers: list[int]) -> None:
    while os.read(reader, 1)[0] not in numbers:
        pass
    while deferring.wait(_GRACE_SECONDS):
        time.sleep(0.05)
    remove_scratch_folders()
    if _exit_status is None:
        with suppress(OSError):
            os.write(2, (_SHOW_CURSOR if os.isatty(2) else b"") + b"interrupted\n")
    os._exit(INTERRUPTED if _exit_status is None else _exit_status)
