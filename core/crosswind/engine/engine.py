"""The step loop."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from crosswind.backend import NO_ADAPTER, Executor, Future
from crosswind.engine.adapter_slots import AdapterSlots
from crosswind.engine.beams.searches import Searches
from crosswind.engine.grammar import Grammars
from crosswind.engine.guide import Guide
from crosswind.engine.messages import EngineInfo, EngineStats, NewRequest, Progress
from crosswind.engine.plan import Plan
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.speculation.speculator import Speculator
from crosswind.errors import DeviceError
from crosswind.log import logger


class Engine:
    """Token ids in, token ids out. The thread that started it makes every call.

    The scheduler plans each step and takes in its result. Beams, drafts and guidance each amend the one or the other.
    """

    def __init__(
        self,
        info: EngineInfo,
        scheduler: Scheduler,
        executor: Executor[Any],
        steps_in_flight: int,
        max_adapters: int = 1,
        speculator: Speculator | None = None,
    ) -> None:
        self.info = info
        self._scheduler = scheduler
        self._executor = executor
        self._steps_in_flight = steps_in_flight
        self._in_flight: deque[tuple[Plan, Future]] = deque()
        self._adapters = AdapterSlots(max_adapters, executor.load_adapter)
        self._guide = Guide(scheduler, info.vocab_size)
        self._searches = Searches(scheduler, info.max_model_len)
        self._speculator = speculator
        scheduler.on_finish = self._adapters.remove

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._in_flight or self._adapters.num_waiting)

    @property
    def grammars(self) -> Grammars | None:
        """Whoever has the tokenizer sets this, before the first request with a constraint."""
        return self._guide.grammars

    @grammars.setter
    def grammars(self, grammars: Grammars) -> None:
        self._guide.grammars = grammars

    def add(self, request: NewRequest) -> None:
        if request.adapter:
            self._adapters.add(request, request.adapter)
        else:
            self._enter(request, NO_ADAPTER)

    def abort(self, request_ids: Iterable[int]) -> None:
        """Nothing more is heard of these requests. Those that have already ended are passed over."""
        for request_id in request_ids:
            self._searches.abort(request_id)
            if request := self._scheduler.requests.get(request_id):
                self._scheduler.finish(request)
            self._adapters.remove(request_id)

    def step(self) -> Progress:
        """Give the device work for later, then wait for its oldest. Raises `DeviceError` if the device is lost."""
        progress = Progress()
        try:
            if self._adapters.num_waiting:
                for request, slot in self._adapters.seat(progress):
                    self._enter(request, slot)
            if self._guide.num_compiling:
                scheduler = self._scheduler
                idle = not (self._in_flight or scheduler.running or scheduler.swapped or scheduler.waiting)
                self._guide.release_compiled(progress, idle)
            self._feed(progress)
            if self._in_flight:
                self._receive(progress)
                if not self._in_flight and self._steps_in_flight > 1:
                    self._feed(progress)  # the device waited for that result, and need not wait for our caller too
        except Exception as error:
            logger.exception("A step failed, and with it the requests that were running.")
            self._recover(f"A step failed with {type(error).__name__}: {error}", progress)
        return progress

    def check_device(self) -> None:
        """Wait for the device, and raise `DeviceError` if it is lost."""
        try:
            self._executor.check()
        except Exception as error:
            raise DeviceError(f"The device no longer answers, and the engine must be restarted: {error}") from error

    def reset_prefix_cache(self) -> None:
        self._scheduler.blocks.pool.unpublish_all()

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        stats.waiting += self._adapters.num_waiting
        return stats

    def close(self) -> None:
        self._in_flight.clear()
        try:
            if self._speculator:
                self._speculator.close()
        finally:
            self._executor.close()

    def _enter(self, new: NewRequest, adapter_slot: int) -> None:
        if new.beams:
            self._searches.begin(new, adapter_slot)
        elif new.constraint is not None:
            self._guide.compile(self._scheduler.register(new, adapter_slot), new)
        else:
            self._scheduler.waiting.push(self._scheduler.register(new, adapter_slot))

    def _feed(self, progress: Progress) -> None:
        in_flight = self._in_flight
        while len(in_flight) < self._steps_in_flight and not (in_flight and in_flight[-1][0].awaited):
            plan = self._scheduler.schedule(progress)
            if plan is None:
                return
            self._submit(plan, progress)

    def _submit(self, plan: Plan, progress: Progress) -> None:
        if self._searches.by_beam:
            self._searches.tell(plan)
        if self._speculator:
            self._speculator.extend(plan)
        self._in_flight.append((plan, self._executor.submit(plan.step)))
        self._guide_if_oldest(progress)

    def _receive(self, progress: Progress) -> None:
        plan, future = self._in_flight.popleft()
        result = future.result()
        if plan.drafts and self._speculator:
            result = self._speculator.settle(plan, result)
        self._scheduler.update(plan, result, progress)
        if self._searches.by_beam:
            self._searches.advance(plan, progress)
        self._guide_if_oldest(progress)

    def _guide_if_oldest(self, progress: Progress) -> None:
        """Masks need the tokens of the step before. With at most two in flight, no step is submitted meanwhile."""
        if len(self._in_flight) == 1 and (plan := self._in_flight[0][0]).step.guided:
            self._guide.guide(plan, self._executor, progress)

    def _recover(self, reason: str, progress: Progress) -> None:
        self.check_device()
        self._in_flight.clear()
        self._scheduler.recover(reason, progress)
        self._searches.recover(progress)
        if self._speculator:
            self._speculator.drafter.forget()
