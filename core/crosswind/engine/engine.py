"""The step loop: plan a step, submit it, and take in the result of the oldest."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from crosswind.backend import Executor, Future
from crosswind.engine.adapter_slots import AdapterSlots
from crosswind.engine.amendment import Amendment
from crosswind.engine.beams.searches import Searches
from crosswind.engine.grammar import Grammars
from crosswind.engine.guide import Guide
from crosswind.engine.lobby import Lobby
from crosswind.engine.messages import EngineInfo, EngineOutputs, EngineStats, NewRequest
from crosswind.engine.plan import Plan
from crosswind.engine.scheduler import Scheduler
from crosswind.errors import DeviceError
from crosswind.log import logger

# Each library has its own error for it, some only a message, and a worker's arrives as text.
OUT_OF_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory", re.IGNORECASE)
MEMORY_REMEDY = (
    "Memory ran out. Close whatever else uses the device, or start the engine with a lower gpu_memory_utilization, "
    "max_num_batched_tokens or max_num_seqs."
)


class Engine:
    """Token ids in, token ids out. The thread that started it makes every call.

    Features meet the loop in three places. The `Lobby` holds a request until it can run, an `Amendment` adds to a step
    and takes from its result, and the `Guide` comes between a step's forward pass and its draw.
    """

    def __init__(
        self,
        info: EngineInfo,
        scheduler: Scheduler,
        executor: Executor[Any],
        steps_in_flight: int,
        max_adapters: int,
        amendments: Sequence[Amendment],
    ) -> None:
        self.info = info
        self._scheduler = scheduler
        self._executor = executor
        self._steps_in_flight = steps_in_flight
        self._in_flight: deque[tuple[Plan, Future]] = deque()  # oldest first
        searches = Searches(scheduler, info.max_model_len)
        self._amendments = (searches, *amendments)
        self._guide = Guide(scheduler, info.vocab_size)
        self._lobby = Lobby(scheduler, AdapterSlots(max_adapters, executor.load_adapter), self._guide, searches)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._in_flight or self._lobby.num_unregistered)

    @property
    def grammars(self) -> Grammars | None:
        """Whoever has the tokenizer sets this, before the first request with a constraint."""
        return self._guide.grammars

    @grammars.setter
    def grammars(self, grammars: Grammars) -> None:
        self._guide.grammars = grammars

    def add(self, request: NewRequest) -> None:
        self._lobby.add(request)

    def abort(self, request_ids: Iterable[int]) -> None:
        """Nothing more is heard of these requests. Those that have already ended are passed over."""
        for request_id in request_ids:
            self._lobby.abort(request_id)

    def step(self) -> EngineOutputs:
        """Give the device work for later, then wait for its oldest. Raises `DeviceError` if the device is lost."""
        progress = EngineOutputs()
        try:
            self._lobby.let_in(progress, not self._in_flight)
            self._feed(progress)
            if self._in_flight:
                self._receive(progress)
                if not self._in_flight and self._steps_in_flight > 1:
                    self._feed(progress)  # the device waited for that result, and need not wait for our caller too
        except Exception as error:
            if not isinstance(error, DeviceError):  # whose message says it all
                logger.exception("A step failed, and with it the requests that were running.")
            self._recover(_with_remedy(f"A step failed with {type(error).__name__}: {error}"), progress)
        return progress

    def check_device(self) -> None:
        """Wait for the device, and raise `DeviceError` if it is lost."""
        try:
            self._executor.check()
        except Exception as error:
            reason = f"The device no longer answers, and the engine must be restarted: {error}"
            raise DeviceError(_with_remedy(reason)) from error

    def reset_prefix_cache(self) -> None:
        self._scheduler.blocks.pool.unpublish_all()

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        stats.waiting += self._lobby.num_unregistered
        return stats

    def close(self) -> None:
        self._in_flight.clear()
        with ExitStack() as stack:  # each is closed, whichever raises
            stack.callback(self._executor.close)
            for amendment in self._amendments:
                stack.callback(amendment.close)

    def _feed(self, progress: EngineOutputs) -> None:
        """Submit steps until enough are in flight, or the next cannot be planned without a result."""
        in_flight = self._in_flight
        while len(in_flight) < self._steps_in_flight and not (in_flight and in_flight[-1][0].awaited):
            plan = self._scheduler.schedule(progress)
            if plan is None:
                return
            for amendment in self._amendments:
                amendment.amend(plan)
            in_flight.append((plan, self._executor.submit(plan.step)))
            self._guide_if_oldest(progress)

    def _receive(self, progress: EngineOutputs) -> None:
        plan, future = self._in_flight.popleft()
        result = future.result()
        for amendment in self._amendments:
            result = amendment.sift(plan, result, progress)
        self._scheduler.update(plan, result, progress)
        for amendment in self._amendments:
            amendment.follow_up(progress)
        self._guide_if_oldest(progress)

    def _guide_if_oldest(self, progress: EngineOutputs) -> None:
        """Masks need the tokens of the step before. With at most two in flight, no step is submitted meanwhile."""
        if len(self._in_flight) == 1 and (plan := self._in_flight[0][0]).step.guided:
            self._guide.guide(plan, self._executor, progress)

    def _recover(self, reason: str, progress: EngineOutputs) -> None:
        self.check_device()
        self._in_flight.clear()
        self._scheduler.recover(reason, progress)
        for amendment in self._amendments:
            amendment.recover(progress)


def _with_remedy(reason: str) -> str:
    return f"{reason}\n{MEMORY_REMEDY}" if OUT_OF_MEMORY.search(reason) else reason
