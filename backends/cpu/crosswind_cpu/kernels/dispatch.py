"""How threads share a program: a list of jobs, each one kernel over a number of tasks, run strictly in order.

Every thread is dealt a run of a job's tasks. It takes its own from the front, so that it reads memory in one
stream, and then other threads' from the back. Whoever finishes the last task deals the next job. There is no
barrier: a thread that the system has set aside holds the others up only if it is in the middle of a task.

They meet on the board, which is int64 words, with a cache line for each word that they contend for.
"""

from numba import types

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.intrinsics import (
    Pointer,
    atomic_add,
    atomic_read,
    atomic_replace,
    atomic_write,
    call,
    pause,
    words_at,
)

MAX_ARGUMENTS = 18
KERNEL, TASKS, ARGUMENTS = range(3)
JOB_WORDS = ARGUMENTS + MAX_ARGUMENTS
"""A job is a kernel's address, the number of tasks, and the arguments that follow the task's number."""

LINE = 16
JOB, END, UNFINISHED, RUNS = 0, 1, LINE, 2 * LINE
"""The board: the address of the job in hand, or 0; the address past the last job; its tasks not yet reported done;
and from `RUNS` on, a line for each thread, whose word is its run's end << 32 | its run's start."""

SPINS = 4000  # about 0.1 ms, after which a thread naps, and so frees its core for whoever it is waiting for
NAP_MICROSECONDS = 20
IDLE_NAPS = 50  # so that a worker is still at hand when the next step comes

_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@helper
def _deal(board: Pointer, threads: int, address: int) -> None:
    """Start the job at `address`. One with a single task is not worth telling the others about."""
    while address < board[END] and words_at(address)[TASKS] == 1:
        call(words_at(address)[KERNEL], 0, words_at(address) + ARGUMENTS, MAX_ARGUMENTS)
        address += 8 * JOB_WORDS
    if address == board[END]:
        atomic_write(board + JOB, 0)
        return
    tasks = words_at(address)[TASKS]
    atomic_write(board + UNFINISHED, tasks)
    atomic_write(board + JOB, address)
    for thread in range(threads):
        start, end = tasks * thread // threads, tasks * (thread + 1) // threads
        atomic_write(board + (RUNS + thread * LINE), end << 32 | start)


@helper
def _take(run: Pointer, from_front: bool) -> int:
    """A task, or -1 if the run has none left."""
    while True:
        word = atomic_read(run)
        start, end = word & 0xFFFFFFFF, word >> 32
        if start == end:
            return -1
        if atomic_replace(run, word, word + 1 if from_front else word - (1 << 32)):
            return start if from_front else end - 1


@helper
def _work(board: Pointer, threads: int, thread: int) -> bool:
    """Do every task that is to be had, and say whether there was any."""
    done = address = 0
    for distance in range(threads):
        run = board + (RUNS + (thread + distance) % threads * LINE)
        task = _take(run, distance == 0)
        while task >= 0:
            # Only now is it certain which job this is: none can end while a task of it is unreported.
            address = atomic_read(board + JOB)
            call(words_at(address)[KERNEL], task, words_at(address) + ARGUMENTS, MAX_ARGUMENTS)
            done, task = done + 1, _take(run, distance == 0)
    if done and atomic_add(board + UNFINISHED, -done) == done:
        _deal(board, threads, address + 8 * JOB_WORDS)
    return done > 0


@Kernel
def take_part(board: Pointer, threads: int, thread: int, program: int, jobs: int) -> None:
    """Thread 0 starts the program, and returns when it is over. The others return once they have long been idle."""
    if thread == 0:
        board[END] = program + 8 * JOB_WORDS * jobs
        _deal(board, threads, program)
    waits = 0
    while atomic_read(board + JOB) or (thread > 0 and waits < SPINS + IDLE_NAPS):
        waits = 0 if _work(board, threads, thread) else waits + 1
        if waits > SPINS:
            _usleep(NAP_MICROSECONDS)
        elif waits:
            pause()
