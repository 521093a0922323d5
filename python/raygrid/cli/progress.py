"""Shows how work is going, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from raygrid.nerf import Progress


def _describe(progress: Progress) -> str:
    statistics = progress.statistics
    left = progress.seconds * (1 / max(progress.fraction, 1e-6) - 1)
    scores = f"loss {statistics.loss:.5f}  PSNR {statistics.psnr:.1f} dB"
    return f"{progress.fraction:4.0%}  step {statistics.step}  {scores}  {left:.0f} s left"


@contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal, and a line for each tenth of the budget in a log."""
    console = Console(stderr=True, highlight=False)
    bar = Bar(
        BarColumn(20), TextColumn("{task.description}"), console=console, refresh_per_second=4
    )
    task = bar.add_task("", total=1)
    tenths = -1

    def show(progress: Progress) -> None:
        nonlocal tenths
        if console.is_terminal:
            bar.update(task, completed=progress.fraction, description=_describe(progress))
            bar.start()
        elif int(progress.fraction * 10) > tenths:
            tenths = int(progress.fraction * 10)
            console.print(_describe(progress))

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def work_display(what: str, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, for a function to move with the share that is done."""
    console = Console(stderr=True, highlight=False)
    with Bar(console=console, transient=True, disable=not (shown and console.is_terminal)) as bar:
        task = bar.add_task(what, total=1)
        yield lambda share: bar.update(task, completed=share)
