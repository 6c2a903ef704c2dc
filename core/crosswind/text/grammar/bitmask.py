"""Token bitmasks: one bit for each token, set if the token is allowed."""

import math
import time
from collections.abc import Iterable

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

Mask = NDArray[np.int32]
Row = tuple[LLMatcher, int]

MIN_ROWS_FOR_POOL = 8
ROWS_BETWEEN_CHECKS = 4  # for each thread of the pool, which cannot be stopped at a deadline
REMEASURE_INTERVAL = 32  # one batch in this many uses the slower method, to keep its average current
AVERAGE_DECAY = 0.75


def mask_of(token_ids: Iterable[int], vocab_size: int) -> Mask:
    allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    allowed[slice(vocab_size) if token_ids == range(vocab_size) else list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def is_allowed(mask: Mask, token_id: int) -> bool:
    return bool(mask.item(token_id >> 5) >> (token_id & 31) & 1)


def compute_mask(matcher: LLMatcher) -> Mask:
    return np.frombuffer(matcher.compute_bitmask(), np.int32)


class BitmaskFiller:
    """Fills a batch's masks on a thread pool or on the calling thread, whichever has recently been faster.

    No fixed rule works: a mask takes from 15 µs to 1 ms, and waking the pool takes from 0.1 ms to 2 ms (in a sandbox).
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: LLExecutor | None = None
        self._seconds = {False: 0.0, True: 0.0}  # the average for one mask, without and with the pool
        self._batches = 0

    def fill(self, rows: list[Row], masks: Mask, deadline: float = math.inf) -> list[Row]:
        """Write each matcher's mask into its row. Returns the rows that were not begun by `deadline`."""
        if self._threads == 1 or len(rows) < MIN_ROWS_FOR_POOL:
            return _fill_on_this_thread(rows, masks, deadline)
        self._batches += 1
        use_pool = (self._seconds[True] < self._seconds[False]) != (self._batches % REMEASURE_INTERVAL == 0)
        start = time.perf_counter()
        late = (self._fill_in_pool if use_pool else _fill_on_this_thread)(rows, masks, deadline)
        seconds = (time.perf_counter() - start) / (len(rows) - len(late))
        self._seconds[use_pool] = AVERAGE_DECAY * self._seconds[use_pool] + (1 - AVERAGE_DECAY) * seconds
        return late

    def close(self) -> None:
        self._pool = None

    def _fill_in_pool(self, rows: list[Row], masks: Mask, deadline: float) -> list[Row]:
        """Each thread takes a contiguous part of a call's rows, so every call gets rows from all of `rows`."""
        self._pool = self._pool or LLExecutor(self._threads)
        num_calls = 1 if deadline == math.inf else math.ceil(len(rows) / (ROWS_BETWEEN_CHECKS * self._threads))
        for call in range(num_calls):
            fill_next_token_bitmask_par(self._pool, rows[call::num_calls], masks)
            if time.perf_counter() > deadline:
                return [row for index, row in enumerate(rows) if index % num_calls > call]
        return []


def _fill_on_this_thread(rows: list[Row], masks: Mask, deadline: float) -> list[Row]:
    assert masks.flags.c_contiguous and all(row < len(masks) for _, row in rows)
    start, row_bytes = masks.ctypes.data, masks.shape[1] * masks.itemsize
    for count, (matcher, row) in enumerate(rows, 1):
        matcher.unsafe_compute_mask_ptr(start + row * row_bytes, row_bytes)
        if time.perf_counter() > deadline:
            return rows[count:]
    return []
