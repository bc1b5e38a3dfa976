"""Times one way of a peer, by the same method as `native.rs` and the runtime's `Stopwatch`."""

import time
from collections.abc import Callable

import torch
from peer import Call, Way

# A call that takes this long is launched once in a graph.
SLOW_SECONDS = 5e-3


class CaptureFailed(Exception):
    """PyTorch's allocator and stream are not fit for use after it."""


class Entrant:
    """A call for each copy of the inputs, and on a GPU a graph of them. Use it within its way's context."""

    def __init__(self, way: Way, calls: list[Call], on_gpu: bool) -> None:
        self.way = way
        self.runs = [call.run for call in calls]
        self.on_gpu = on_gpu
        self.count = 0
        self.launches = 1
        self.is_slow = False
        self.can_be_captured = calls[0].can_be_captured
        self.replay: Callable[[], None] | None = None

    def call_seconds(self) -> float:
        """What a caller waits for one call, with nothing else in flight."""
        self.count += 1
        run = self.runs[self.count % len(self.runs)]
        stream = torch.cuda.current_stream() if self.on_gpu else None
        start = time.perf_counter()
        run()
        if stream is not None:
            stream.synchronize()
        return time.perf_counter() - start

    def capture(self, launches: int) -> None:
        # Nothing may be compiled or planned inside a capture, so each copy runs first.
        self.is_slow = min(self.call_seconds() for _ in range(len(self.runs) + 1)) > SLOW_SECONDS
        self.launches = 1 if self.is_slow else launches
        self.replay = self.launch_all
        if self.can_be_captured:
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph):
                    self.launch_all()
            except Exception as error:
                raise CaptureFailed(error) from error
            self.replay = graph.replay
        self.device_seconds()

    def launch_all(self) -> None:
        for launch in range(self.launches):
            self.runs[launch % len(self.runs)]()

    def device_seconds(self) -> float:
        if self.replay is None:
            return self.call_seconds()
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        if not self.is_slow or not self.can_be_captured:
            # The GPU is then still busy when the timed graph is queued, and does not wait for its launch.
            self.replay()
        start.record()
        self.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / self.launches
