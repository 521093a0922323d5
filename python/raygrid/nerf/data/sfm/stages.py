"""Shows how a long stage is going, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


def say(message: str) -> None:
    """Writes a line to standard error.

    Args:
        message: plain text.
    """
    Console(stderr=True).print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def stage(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the count done. A log gets a line for each quarter.

    Args:
        title: the stage's name.
        total: the count at which it ends.
    """
    console = Console(stderr=True)
    columns = TextColumn(f"{title:17}"), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, refresh_per_second=4)
    task = bar.add_task("", total=total)
    quarters = -1

    def show(done: int) -> None:
        nonlocal quarters
        done = min(done, total)
        bar.update(task, completed=done)
        if not console.is_terminal and 4 * done // max(total, 1) > quarters:
            quarters = 4 * done // max(total, 1)
            say(f"{title}: {done} of {total}")

    if console.is_terminal:
        bar.start()
    try:
        show(0)
        yield show
    finally:
        if console.is_terminal:
            bar.stop()
