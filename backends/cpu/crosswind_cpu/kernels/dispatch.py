"""Runs a list of kernel launches on several threads. A launch starts only when the one before it has finished.

Each thread is given a range of the launch's tasks. It takes its own from the front, so that it reads memory in order,
and then steals from the back of the other ranges. The thread that finishes the last task starts the next launch. There
is no barrier: a thread that the OS has descheduled delays the others only if it is in the middle of a task.
"""

from numba import types

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, int64_pointer
from crosswind_cpu.kernels.intrinsics.threads import atomic_add, atomic_load, atomic_store, call, compare_swap, pause

MAX_ARGUMENTS = 20
KERNEL, TASKS, ARGUMENTS = range(3)
LAUNCH_WORDS = ARGUMENTS + MAX_ARGUMENTS
"""A launch is int64 words: a kernel's address, the number of tasks, and the arguments that follow the task's index."""

# The threads share `state`, an array of int64. Words that they compete for lie in different cache lines.
LINE_WORDS = 16
CURRENT = 0  # the address of the running launch, or 0
END = 1  # the address past the last launch
UNFINISHED = LINE_WORDS  # how many of the running launch's tasks are not yet reported as finished
RANGES = 2 * LINE_WORDS  # from here on, a line for each thread, with its range of tasks as `end << 32 | start`

SPINS = 4000  # about 0.1 ms. Then a thread sleeps, which frees its core for the thread that it is waiting for
SLEEP_MICROSECONDS = 20
IDLE_SLEEPS = 50  # enough that a worker is still polling when the next step comes

_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@helper
def _start_launch(state: Pointer, threads: int, address: int) -> None:
    """A launch with a single task runs on this thread, which is faster than sharing it."""
    while address < state[END] and int64_pointer(address)[TASKS] == 1:
        call(int64_pointer(address)[KERNEL], 0, int64_pointer(address) + ARGUMENTS, MAX_ARGUMENTS)
        address += 8 * LAUNCH_WORDS
    if address == state[END]:
        atomic_store(state + CURRENT, 0)
        return
    tasks = int64_pointer(address)[TASKS]
    atomic_store(state + UNFINISHED, tasks)
    atomic_store(state + CURRENT, address)
    for thread in range(threads):
        start, end = tasks * thread // threads, tasks * (thread + 1) // threads
        atomic_store(state + (RANGES + thread * LINE_WORDS), end << 32 | start)


@helper
def _take_task(task_range: Pointer, from_front: bool) -> int:
    """Returns -1 if the range is empty."""
    while True:
        word = atomic_load(task_range)
        start, end = word & 0xFFFFFFFF, word >> 32
        if start == end:
            return -1
        if compare_swap(task_range, word, word + 1 if from_front else word - (1 << 32)):
            return start if from_front else end - 1


@helper
def _run_available_tasks(state: Pointer, threads: int, thread: int) -> bool:
    """Returns whether there were any."""
    done = address = 0
    for distance in range(threads):
        task_range = state + (RANGES + (thread + distance) % threads * LINE_WORDS)
        task = _take_task(task_range, distance == 0)
        while task >= 0:
            # Read only after taking a task: the launch cannot change until this thread reports that task.
            address = atomic_load(state + CURRENT)
            call(int64_pointer(address)[KERNEL], task, int64_pointer(address) + ARGUMENTS, MAX_ARGUMENTS)
            done, task = done + 1, _take_task(task_range, distance == 0)
    if done and atomic_add(state + UNFINISHED, -done) == done:
        _start_launch(state, threads, address + 8 * LAUNCH_WORDS)
    return done > 0


@Kernel
def run_launches(state: Pointer, threads: int, thread: int, first_address: int, count: int) -> None:
    """Thread 0 starts the launches, and returns when all have finished. The others return after an idle period."""
    if thread == 0:
        state[END] = first_address + 8 * LAUNCH_WORDS * count
        _start_launch(state, threads, first_address)
    waits = 0
    while atomic_load(state + CURRENT) or (thread > 0 and waits < SPINS + IDLE_SLEEPS):
        waits = 0 if _run_available_tasks(state, threads, thread) else waits + 1
        if waits > SPINS:
            _usleep(SLEEP_MICROSECONDS)
        elif waits:
            pause()
