"""CUDA graphs, and keeping the host ahead of the GPU that replays them."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raygrid._core.structs import Structs


@contextmanager
def capture_graph(
    stream: torch.cuda.Stream, sharing: torch.cuda.CUDAGraph | None = None
) -> Iterator[torch.cuda.CUDAGraph]:
    """As `torch.cuda.graph`, which would also wait for the device and collect garbage."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        pool = None if sharing is None else sharing.pool()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


class RoundsInFlight:
    """Keeps the host one round ahead of the GPU: it never idles, and the clock stays true."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._pending: deque[tuple[Structs, torch.cuda.Event]] = deque()

    def follow(self, state: Structs) -> Structs | None:
        """Notes the end of a round, and waits for the state after the one before."""
        self._pending.append((state.to("cpu", non_blocking=True), self._stream.record_event()))
        if len(self._pending) < 2:
            return None
        earlier, event = self._pending.popleft()
        event.synchronize()
        return earlier
