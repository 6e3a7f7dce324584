"""Recording a pass as a CUDA graph, whose replay costs the host almost nothing."""

from collections.abc import Callable
from functools import cache

import torch

type Capture[T] = Callable[[Callable[[], T]], Callable[[], T]]
"""Gives a function that does the same work again, on the same memory."""


def graph_capture[T]() -> Capture[T]:
    """Its graphs share their memory, which is safe since they run one at a time."""
    pool = torch.cuda.graph_pool_handle()
    stream = _side_stream(torch.cuda.current_device())

    def capture(forward: Callable[[], T]) -> Callable[[], T]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # Compiling and first-use set-up cannot be captured.
            forward()
        graph = torch.cuda.CUDAGraph()
        # Other threads may ask about the device's memory meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output = forward()

        def replay() -> T:
            graph.replay()
            return output

        return replay

    return capture


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for the process's life: cuBLAS keeps a workspace for every stream that it has seen, and never frees it."""
    return torch.cuda.Stream(device)
