"""Fills a batch's masks on a pool of threads, or on the caller's, whichever has lately been faster.

An ordinary mask takes some 15 µs and a hard one a millisecond. Waking a pool takes 0.1 ms on one host, and 2 ms in
another's sandbox. So no fixed rule serves.
"""

import time

from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from crosswind.text.grammar.token_filter import Mask

FEWEST_FOR_THREADS = 8
TRIAL_EVERY = 32  # batches, of which one goes the way that has been slower
MEMORY = 0.75  # the weight of the past in each average


class Filler:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: LLExecutor | None = None
        self._seconds = {False: 0.0, True: 0.0}  # for one mask, by whether the pool made it
        self._batches = 0

    def fill(self, rows: list[tuple[LLMatcher, int]], masks: Mask) -> None:
        """Each matcher's mask goes to its row. A thread takes a stretch of the list."""
        if self._threads == 1 or len(rows) < FEWEST_FOR_THREADS:
            _fill_here(rows, masks)
            return
        self._batches += 1
        pooled = (self._seconds[True] < self._seconds[False]) != (self._batches % TRIAL_EVERY == 0)
        began = time.perf_counter()
        if pooled:
            self._pool = self._pool or LLExecutor(self._threads)
            fill_next_token_bitmask_par(self._pool, rows, masks)
        else:
            _fill_here(rows, masks)
        seconds = (time.perf_counter() - began) / len(rows)
        self._seconds[pooled] = MEMORY * self._seconds[pooled] + (1 - MEMORY) * seconds

    def close(self) -> None:
        self._pool = None


def _fill_here(rows: list[tuple[LLMatcher, int]], masks: Mask) -> None:
    assert masks.flags.c_contiguous and all(row < len(masks) for _, row in rows)
    start, row_bytes = masks.ctypes.data, masks.shape[1] * masks.itemsize
    for matcher, row in rows:
        matcher.unsafe_compute_mask_ptr(start + row * row_bytes, row_bytes)
