"""Whole runs through `nerf.train`: how soon the first step starts, whether a resumed run matches an
unbroken one, and whether a long run stays finite and flat in memory.

python benchmarks/runs.py CAPTURE [start] [resume] [endure] [--steps 12000] [--minutes 10]
"""

import argparse
import contextlib
import math
import resource
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from raygrid import nerf
from raygrid.nerf.runs.training import Progress

FIRST_STEP = """
import os, sys, time, torch
start = time.perf_counter()
from raygrid import nerf
def leave(*_):
    print(f"{time.perf_counter() - start:.2f}", flush=True)
    os._exit(0)
nerf.train(*sys.argv[1:], on_start=leave)
"""


def start(arguments: argparse.Namespace, folder: Path) -> None:
    command = [sys.executable, "-W", "ignore", "-c", FIRST_STEP, arguments.capture, folder]
    times = [subprocess.check_output(command, text=True).strip() for _ in range(3)]
    print(f"seconds from `import torch` to the first step: {', '.join(times)}")


def resume(arguments: argparse.Namespace, folder: Path) -> None:
    def interrupt(progress: Progress) -> None:
        if progress.fraction >= 0.5 and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    train = partial(nerf.train, arguments.capture, folder, steps=arguments.steps)
    for seed in range(3):
        sent: list[bool] = []
        afresh = partial(train, settings=nerf.Settings(seed=seed), overwrite=True)
        unbroken = afresh().metrics["psnr"]
        with contextlib.suppress(KeyboardInterrupt):
            afresh(on_progress=interrupt)
            raise SystemExit("the run ended before it was interrupted")
        resumed = train(resume=True).metrics["psnr"]
        print(f"seed {seed}: {unbroken:.2f} dB unbroken, {resumed:.2f} dB resumed", flush=True)


def endure(arguments: argparse.Namespace, folder: Path) -> None:
    tenths: set[int] = set()

    def watch(progress: Progress) -> None:
        last = progress.statistics
        if not math.isfinite(last.loss):
            raise SystemExit(f"the loss is {last.loss} at step {last.step}")
        if (tenth := int(progress.fraction * 10)) not in tenths:
            tenths.add(tenth)
            # Not the peak: one from loading, or from an earlier part, would hide growth.
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            host = pages * resource.getpagesize() / 1e9
            print(
                f"{progress.seconds:.0f} s, step {last.step}, {last.skipped_steps} skipped: "
                f"{torch.cuda.memory_reserved() / 1e9:.3f} GB on the GPU, {host:.3f} on the host",
                flush=True,
            )

    run = nerf.train(arguments.capture, folder, seconds=60 * arguments.minutes, on_progress=watch)
    largest = max(values.detach().abs().max() for values in run.field.parameters())
    print(f"{run.metrics['psnr']:.2f} dB; the largest parameter is {largest:.3g}")


def main() -> None:
    parts = {part.__name__: part for part in (start, resume, endure)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--steps", type=int, default=12000)
    parser.add_argument("--minutes", type=float, default=10)
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](arguments, Path(folder))


if __name__ == "__main__":
    main()
