"""The signals that would end the process, and how to finish a piece of work in spite of them."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# Left out are the faults, such as SIGSEGV, after which no more code can run.
_ENDING = "HUP INT QUIT ABRT USR1 USR2 PIPE ALRM TERM STKFLT XCPU XFSZ VTALRM PROF IO PWR"

deferring = threading.Event()
"""Set while work that must not be cut short holds the signals back."""


def ending_signals() -> list[int]:
    """Those that would now end the process. One that is ignored, as under nohup, would not, and
    nor would one that the program handles itself, except for SIGINT and SIGTERM."""
    named = [getattr(signal, f"SIG{n}") for n in _ENDING.split() if hasattr(signal, f"SIG{n}")]

    def ends(number: int) -> bool:
        handler = signal.getsignal(number)
        if number in (signal.SIGINT, signal.SIGTERM):
            return handler != signal.SIG_IGN
        return handler in (signal.SIG_DFL, signal.default_int_handler)

    return list(filter(ends, [*named, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]))


@contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], object]
) -> Iterator[None]:
    """Gives these signals a handler for a while. Only the main thread can, so others do nothing."""
    in_charge = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if in_charge}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals that would have ended the process."""
    received: list[int] = []
    is_outermost = not deferring.is_set()
    with handling(ending_signals(), lambda number, _: received.append(number)):
        deferring.set()
        try:
            yield received
        finally:
            if is_outermost:
                deferring.clear()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers an ending signal only once the body is done."""
    with deferred_signals() as received:
        yield
    for number in received[:1]:
        signal.raise_signal(number)
