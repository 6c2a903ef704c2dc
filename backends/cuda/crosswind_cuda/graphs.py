"""Records functions as CUDA graphs."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key")


def capture(functions: Mapping[Key, Callable[[], None]]) -> dict[Key, Callable[[], None]]:
    """A replay for each function. They share one memory pool: pass the largest first, and keep no results."""
    pool, stream, replays = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), {}
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda.current_blas_handle()  # cuBLAS sets up a stream's workspace on first use, which must not be recorded
        for key, function in functions.items():
            # Not `torch.cuda.graph`: it empties the allocator's cache each time, and the application may have threads.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
            replays[key] = graph.replay
    torch.cuda.current_stream().wait_stream(stream)
    return replays
