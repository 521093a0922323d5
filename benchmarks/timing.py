"""How the benchmarks measure time, and find a peer."""

import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch


def eager_ms(work: Callable[[], object], device: torch.device, repeats: int = 20) -> float:
    """The median time of one call. On a GPU, short calls are queued ten at a time, as in a real
    loop. Slow work is repeated only three times, or for a third of a second."""

    def seconds(calls: int) -> float:
        wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait(device)
        return time.perf_counter() - start

    seconds(1)
    calls = 10 if seconds(1) < 0.005 and device.type == "cuda" else 1
    if calls > 1:
        seconds(calls)
    times: list[float] = []
    while len(times) < repeats and (len(times) < 3 or sum(times) < 1 / 3):
        times.append(seconds(calls))
    return 1e3 * statistics.median(times) / calls


def graph_ms(work: Callable[[], object], device: torch.device) -> float:
    """The same from a CUDA graph, which leaves out the host's share."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(4):
            work()
    return eager_ms(graph.replay, device) / 4


def kernel_ms(work: Callable[[], object], calls: int) -> dict[str, float]:
    """Each kernel's time for one call, the longest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    times: dict[str, float] = {}
    for event in profile.key_averages():
        if event.device_time_total > 0:
            name = event.key.replace("(anonymous namespace)::", "").replace("raygrid::", "")
            name = name.removeprefix("void ").split("(")[0][:60]
            times[name] = times.get(name, 0) + event.device_time_total / calls / 1e3
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def load_extension(folder: Path | None, name: str) -> ModuleType | None:
    """A compiled module from a folder. raygrid installs its own modules under the same names."""
    for path in folder.glob(f"{name}*.so") if folder else ():
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return None
