"""Token bitmasks: one bit for each token, set if the token is allowed."""

import time
from collections.abc import Iterable

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

Mask = NDArray[np.int32]

MIN_ROWS_FOR_POOL = 8
REMEASURE_INTERVAL = 32  # one batch in this many uses the slower method, to keep its average current
AVERAGE_DECAY = 0.75


def mask_of(token_ids: Iterable[int], vocab_size: int) -> Mask:
    allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    allowed[slice(vocab_size) if token_ids == range(vocab_size) else list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


class BitmaskFiller:
    """Fills a batch's masks on a thread pool or on the calling thread, whichever has recently been faster.

    No fixed rule works: a mask takes from 15 µs to 1 ms, and waking the pool takes from 0.1 ms to 2 ms (in a sandbox).
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: LLExecutor | None = None
        self._seconds = {False: 0.0, True: 0.0}  # the average for one mask, without and with the pool
        self._batches = 0

    def fill(self, rows: list[tuple[LLMatcher, int]], masks: Mask) -> None:
        """Write each matcher's mask into its row. Each thread of the pool takes a contiguous part of `rows`."""
        if self._threads == 1 or len(rows) < MIN_ROWS_FOR_POOL:
            _fill_on_this_thread(rows, masks)
            return
        self._batches += 1
        use_pool = (self._seconds[True] < self._seconds[False]) != (self._batches % REMEASURE_INTERVAL == 0)
        start = time.perf_counter()
        if use_pool:
            self._pool = self._pool or LLExecutor(self._threads)
            fill_next_token_bitmask_par(self._pool, rows, masks)
        else:
            _fill_on_this_thread(rows, masks)
        seconds = (time.perf_counter() - start) / len(rows)
        self._seconds[use_pool] = AVERAGE_DECAY * self._seconds[use_pool] + (1 - AVERAGE_DECAY) * seconds

    def close(self) -> None:
        self._pool = None


def _fill_on_this_thread(rows: list[tuple[LLMatcher, int]], masks: Mask) -> None:
    assert masks.flags.c_contiguous and all(row < len(masks) for _, row in rows)
    start, row_bytes = masks.ctypes.data, masks.shape[1] * masks.itemsize
    for matcher, row in rows:
        matcher.unsafe_compute_mask_ptr(start + row * row_bytes, row_bytes)
