"""Computes slow masks on other threads, so that their requests wait for them and the step does not."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from crosswind.engine.grammar import Grammar
from crosswind.text.grammar.compiler import CompiledGrammar

_Task = tuple[Callable[[], Grammar], Future[Grammar]]

SLOW_FOR_SECONDS = 1.0  # a grammar returns to the step when none of its masks has been slow for this long


class SlowMaskPool:
    """Only the engine's thread calls it."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "crosswind-masks")
        self._seconds_per_mask = 0.0
        self._tasks: dict[CompiledGrammar, deque[_Task]] = {}  # the first of each is in the pool
        self._lock = threading.Lock()

    def mark_slow(self, grammars: Iterable[CompiledGrammar], seconds_per_mask: float) -> None:
        """These have together overrun a step. Each stays slow while its masks take more than `seconds_per_mask`."""
        self._seconds_per_mask = seconds_per_mask
        for compiled in grammars:
            compiled.slow_until = time.monotonic() + SLOW_FOR_SECONDS

    def submit(self, compiled: CompiledGrammar, compute: Callable[[], Grammar]) -> Future[Grammar]:
        """The compilations take turns, so one with many requests does not delay the others."""
        result: Future[Grammar] = Future()
        with self._lock:
            tasks = self._tasks.setdefault(compiled, deque())
            tasks.append((compute, result))
            if len(tasks) == 1:
                self._threads.submit(self._run_next, compiled, tasks)
        return result

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _run_next(self, compiled: CompiledGrammar, tasks: deque[_Task]) -> None:
        (compute, result), start = tasks[0], time.monotonic()
        try:
            result.set_result(compute())
        except Exception as error:
            result.set_exception(error)
        if (end := time.monotonic()) - start > self._seconds_per_mask:
            compiled.slow_until = end + SLOW_FOR_SECONDS
        with self._lock:
            tasks.popleft()
            if tasks:
                self._threads.submit(self._run_next, compiled, tasks)
            else:
                del self._tasks[compiled]
