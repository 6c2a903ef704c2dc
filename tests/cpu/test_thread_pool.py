import gc
import random
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crosswind_cpu.kernels.compiler import Kernel
from crosswind_cpu.kernels.intrinsics.threads import atomic_add, atomic_load, pause
from crosswind_cpu.thread_pool import ThreadPool


@Kernel
def take_ticket(task, counter, tickets):
    tickets[task] = atomic_add(counter, 1)


@Kernel
def meet(task, arrived, count, met):
    """Each task waits for all the others to begin, for some seconds at most."""
    atomic_add(arrived, 1)
    for _ in range(300_000_000):
        if atomic_load(arrived) == count:
            met[task] = 1
            break
        pause()


def counts(size=1):
    return torch.zeros(size, dtype=torch.int64)


def is_asleep(thread):
    return sys._current_frames()[thread.ident].f_code.co_name == "wait"


def run_random_launches(size):
    pool, rng = ThreadPool(size), random.Random(size)
    for _ in range(20):
        counter, launches = counts(), [counts(rng.choice([0, 1, 2, 3, 7, 500])) for _ in range(rng.randrange(60))]
        with pool.defer_launches():
            for tickets in launches:
                pool.launch(take_ticket, len(tickets), counter, tickets)
        taken = [ticket for tickets in launches for ticket in sorted(tickets.tolist())]
        assert taken == list(range(counter.item()))
    pool.close()


@pytest.mark.parametrize("size", [1, 2, 3, 9])
def test_each_task_runs_once_and_no_launch_starts_before_the_last_has_ended(size):
    run_random_launches(size)


def test_pools_in_one_process_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(run_random_launches, [2, 3, 4]))


def test_workers_run_tasks_sleep_when_idle_and_end_on_close():
    before, pool = set(threading.enumerate()), ThreadPool(3)
    for _ in range(2):
        met = counts(3)
        pool.launch(meet, 3, counts(), 3, met)
        assert met.all()
        while not all(is_asleep(worker) for worker, _ in pool._workers):
            time.sleep(0.01)
    pool.close()
    pool.close()
    assert set(threading.enumerate()) <= before


def test_a_worker_that_is_about_to_sleep_takes_part_in_the_next_launch():
    pool, stopped_polling, launched = ThreadPool(2), threading.Event(), threading.Event()
    run_launches = pool._run_launches

    def run_and_wait_as_if_for_the_gil(state, size, thread, *launches):
        if thread == 0 and stopped_polling.is_set():
            launched.set()
        run_launches(state, size, thread, *launches)
        if thread == 1:
            stopped_polling.set()
            launched.wait()

    pool._run_launches = run_and_wait_as_if_for_the_gil
    pool.flush()
    stopped_polling.wait()
    met = counts(2)
    pool.launch(meet, 2, counts(), 2, met)
    pool.close()
    assert met.all()


def test_a_recording_runs_only_when_replayed_and_keeps_its_tensors(pool):
    counter, tickets = counts(), counts(5)
    with pool.record() as launches:
        pool.launch(take_ticket, 5, counter, tickets)
    tickets = weakref.ref(tickets)
    gc.collect()
    assert counter == 0
    pool.replay(launches)
    pool.replay(launches)
    assert sorted(tickets().tolist()) == [5, 6, 7, 8, 9]


def test_launches_deferred_when_an_error_comes_never_run(pool):
    counter = counts()
    with pytest.raises(MemoryError), pool.defer_launches():
        pool.launch(take_ticket, 5, counter, counts(5))
        raise MemoryError
    pool.launch(take_ticket, 2, counter, counts(2))
    assert counter == 2
