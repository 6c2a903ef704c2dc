import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crosswind_cpu.kernels.compiler import Kernel
from crosswind_cpu.kernels.intrinsics import atomic_add, atomic_read, pause
from crosswind_cpu.team import Team


@Kernel
def take_ticket(task, counter, tickets):
    tickets[task] = atomic_add(counter, 1)


@Kernel
def meet(task, arrived, count, met):
    """Each task waits for all the others to begin, for some seconds at most."""
    atomic_add(arrived, 1)
    for _ in range(300_000_000):
        if atomic_read(arrived) == count:
            met[task] = 1
            break
        pause()


def counts(size=1):
    return torch.zeros(size, dtype=torch.int64)


def run_random_programs(size):
    team, rng = Team(size), random.Random(size)
    for _ in range(20):
        counter, jobs = counts(), [counts(rng.choice([0, 1, 2, 3, 7, 500])) for _ in range(rng.randrange(60))]
        with team.hold():
            for tickets in jobs:
                team.launch(take_ticket, len(tickets), counter, tickets)
        taken = [ticket for tickets in jobs for ticket in sorted(tickets.tolist())]
        assert taken == list(range(counter.item()))
    team.close()


@pytest.mark.parametrize("size", [1, 2, 3, 9])
def test_each_task_runs_once_and_no_job_starts_before_the_last_has_ended(size):
    run_random_programs(size)


def test_teams_in_one_process_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_random_programs, [2, 3, 4]))


def test_workers_take_part_rest_when_idle_and_end_on_close():
    before, team = set(threading.enumerate()), Team(3)
    for _ in range(2):
        met = counts(3)
        team.launch(meet, 3, counts(), 3, met)
        assert met.all()
        while any(called.is_set() for _, called in team._workers):
            time.sleep(0.01)
    team.close()
    team.close()
    assert set(threading.enumerate()) <= before


def test_a_recording_runs_only_when_replayed_and_keeps_its_tensors(team):
    counter, tickets = counts(), counts(5)
    with team.record() as program:
        team.launch(take_ticket, 5, counter, tickets)
    tickets = weakref.ref(tickets)
    gc.collect()
    assert counter == 0
    team.replay(program)
    team.replay(program)
    assert sorted(tickets().tolist()) == [5, 6, 7, 8, 9]


def test_launches_held_when_an_error_comes_never_run(team):
    counter = counts()
    with pytest.raises(MemoryError), team.hold():
        team.launch(take_ticket, 5, counter, counts(5))
        raise MemoryError
    team.launch(take_ticket, 2, counter, counts(2))
    assert counter == 2
