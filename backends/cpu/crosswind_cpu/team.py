"""The threads that run one engine's kernels, and programs of launches for them to run."""

import ctypes
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from crosswind_cpu.kernels.compiler import Argument, Kernel
from crosswind_cpu.kernels.dispatch import JOB_WORDS, LINE, RUNS, take_part

_TakePart = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)  # a call through ctypes lets go of the GIL


class Program:
    """Launches in order, as `kernels.dispatch` reads them. They hold bare addresses, so it keeps the memory alive."""

    def __init__(self) -> None:
        self.words = array("q")
        self._owners: dict[int, object] = {}

    def add(self, kernel: Kernel, tasks: int, arguments: tuple[Argument, ...]) -> None:
        job = [kernel.address((0, *arguments)), tasks]
        for argument in arguments:
            if isinstance(argument, Tensor):
                job.append(argument.data_ptr())
                self._owners[job[-1]] = argument
            else:
                job.append(argument)
        assert len(job) <= JOB_WORDS
        self.words.extend(job + [0] * (JOB_WORDS - len(job)))

    def extend(self, other: "Program") -> None:
        self.words += other.words
        self._owners[id(other)] = other


class Team:
    """The calling thread and `size - 1` workers, which start with the first launch and sleep when there is none."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._board = torch.zeros(RUNS + size * LINE, dtype=torch.int64, device="cpu")
        self._take_part = _TakePart(take_part.address((self._board, 0, 0, 0, 0)))
        self._queue = Program()
        self._holding = False
        self._workers: list[tuple[threading.Thread, threading.Event]] = []
        self._closed = False

    def launch(self, kernel: Kernel, tasks: int, *arguments: Argument) -> None:
        """Run `kernel(task, *arguments)` for each task, in any order, and wait unless launches are held."""
        if tasks:
            self._queue.add(kernel, tasks, arguments)
        if not self._holding:
            self.flush()

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Queue launches until the outermost block ends. Python is several times faster while no kernel evicts it."""
        if self._holding:
            yield
            return
        with self.record():
            yield
            self.flush()

    @contextmanager
    def record(self) -> Iterator[Program]:
        """Collect launches for `replay`, and run none."""
        before = self._queue, self._holding
        self._queue, self._holding = Program(), True
        try:
            yield self._queue
        finally:
            self._queue, self._holding = before

    def replay(self, program: Program) -> None:
        with self.hold():
            self._queue.extend(program)

    def flush(self) -> None:
        """Run what is queued, so that its results can be read."""
        program, self._queue = self._queue, Program()
        self._call_workers()
        address, words = program.words.buffer_info()
        self._take_part(self._board.data_ptr(), self.size, 0, address, words // JOB_WORDS)

    def close(self) -> None:
        self._closed = True
        for worker, called in self._workers:
            while worker.is_alive():
                called.set()
                worker.join(0.01)

    def _call_workers(self) -> None:
        for thread in range(len(self._workers) + 1, self.size):
            called = threading.Event()
            worker = threading.Thread(None, self._serve, f"crosswind-cpu-{thread}", (thread, called), daemon=True)
            worker.start()
            self._workers.append((worker, called))
        for _, called in self._workers:
            if not called.is_set():
                called.set()

    def _serve(self, thread: int, called: threading.Event) -> None:
        while called.wait() and not self._closed:
            self._take_part(self._board.data_ptr(), self.size, thread, 0, 0)
            called.clear()  # A call that comes just now is missed, and the others do this worker's share.
