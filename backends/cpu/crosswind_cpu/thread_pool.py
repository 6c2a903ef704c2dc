"""The threads that run one engine's kernels."""

import ctypes
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from crosswind_cpu.kernels.compiler import Argument, Kernel
from crosswind_cpu.kernels.dispatch import LAUNCH_WORDS, LINE_WORDS, RANGES, run_launches

_RunLaunches = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)  # a call through ctypes releases the GIL


class LaunchList:
    """Kernel launches, as `kernels.dispatch` reads them. They hold raw addresses, so it keeps their tensors alive."""

    def __init__(self) -> None:
        self.words = array("q")
        self._keep_alive: dict[int, object] = {}

    def add(self, kernel: Kernel, tasks: int, arguments: tuple[Argument, ...]) -> None:
        launch = [kernel.address((0, *arguments)), tasks]
        for argument in arguments:
            if isinstance(argument, Tensor):
                launch.append(argument.data_ptr())
                self._keep_alive[launch[-1]] = argument
            else:
                launch.append(argument)
        assert len(launch) <= LAUNCH_WORDS
        self.words.extend(launch + [0] * (LAUNCH_WORDS - len(launch)))

    def extend(self, other: "LaunchList") -> None:
        self.words += other.words
        self._keep_alive[id(other)] = other


class ThreadPool:
    """The calling thread and `size - 1` workers. The workers start with the first launch, and sleep when idle."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._state = torch.zeros(RANGES + size * LINE_WORDS, dtype=torch.int64, device="cpu")
        self._run_launches = _RunLaunches(run_launches.address((self._state, 0, 0, 0, 0)))
        self._queue = LaunchList()
        self._deferring = False
        self._workers: list[tuple[threading.Thread, threading.Event]] = []
        self._closed = False

    def launch(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        """Run `kernel(task, *arguments)` for each task, in any order. It waits, unless launches are deferred."""
        if tasks:
            self._queue.add(kernel, tasks, arguments)
        if not self._deferring:
            self.flush()

    @contextmanager
    def defer_launches(self) -> Iterator[None]:
        """Queue launches until the outermost block ends.

        The Python that makes them runs several times faster when no kernel evicts it from the processor's caches.
        """
        if self._deferring:
            yield
            return
        with self.record():
            yield
            self.flush()

    @contextmanager
    def record(self) -> Iterator[LaunchList]:
        """Collect launches for `replay`, without running them."""
        before = self._queue, self._deferring
        self._queue, self._deferring = LaunchList(), True
        try:
            yield self._queue
        finally:
            self._queue, self._deferring = before

    def replay(self, launches: LaunchList) -> None:
        with self.defer_launches():
            self._queue.extend(launches)

    def flush(self) -> None:
        """Run the queued launches, so that their results can be read."""
        launches, self._queue = self._queue, LaunchList()
        self._wake_workers()
        address, words = launches.words.buffer_info()
        self._run_launches(self._state.data_ptr(), self.size, 0, address, words // LAUNCH_WORDS)

    def close(self) -> None:
        self._closed = True
        for worker, wake in self._workers:
            while worker.is_alive():
                wake.set()
                worker.join(0.01)

    def _wake_workers(self) -> None:
        for thread in range(len(self._workers) + 1, self.size):
            wake = threading.Event()
            worker = threading.Thread(None, self._worker_loop, f"crosswind-cpu-{thread}", (thread, wake), daemon=True)
            worker.start()
            self._workers.append((worker, wake))
        for _, wake in self._workers:
            if not wake.is_set():
                wake.set()

    def _worker_loop(self, thread: int, wake: threading.Event) -> None:
        while wake.wait() and not self._closed:
            # Clear it first: after polling, this thread may wait long for the GIL, and must not lose a wake-up then.
            wake.clear()
            self._run_launches(self._state.data_ptr(), self.size, thread, 0, 0)
