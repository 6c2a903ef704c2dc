"""The step loop."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from crosswind.backend import Executor, Future
from crosswind.engine.messages import EngineInfo, EngineStats, NewRequest, Progress
from crosswind.engine.plan import Plan
from crosswind.engine.scheduler import Scheduler
from crosswind.errors import DeviceError
from crosswind.log import logger


class Engine:
    """Token ids in, token ids out. The thread that started it makes every call."""

    def __init__(self, info: EngineInfo, scheduler: Scheduler, executor: Executor[Any], steps_in_flight: int) -> None:
        self.info = info
        self._scheduler = scheduler
        self._executor = executor
        self._steps_in_flight = steps_in_flight
        self._in_flight: deque[tuple[Plan, Future]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._in_flight)

    def add(self, request: NewRequest) -> None:
        self._scheduler.add(request)

    def abort(self, request_ids: Iterable[int]) -> None:
        """Nothing more is heard of these requests. Those that have already ended are passed over."""
        for request_id in request_ids:
            if request := self._scheduler.requests.get(request_id):
                self._scheduler.finish(request)

    def step(self) -> Progress:
        """Give the device work for later, then wait for its oldest. Raises `DeviceError` if the device is lost."""
        progress = Progress()
        try:
            while len(self._in_flight) < self._steps_in_flight and (plan := self._scheduler.schedule(progress)):
                self._in_flight.append((plan, self._executor.submit(plan.step)))
            if self._in_flight:
                plan, future = self._in_flight.popleft()
                self._scheduler.update(plan, future.result(), progress)
        except Exception as error:
            logger.exception("A step failed, and with it the requests that were running.")
            self._wait_for_device()
            self._in_flight.clear()
            self._scheduler.recover(f"A step failed with {type(error).__name__}: {error}", progress)
        return progress

    def reset_prefix_cache(self) -> None:
        self._scheduler.blocks.pool.unpublish_all()

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def close(self) -> None:
        self._in_flight.clear()
        self._executor.close()

    def _wait_for_device(self) -> None:
        try:
            self._executor.to_host(self._executor.to_device(np.zeros(1, np.int32)))
        except Exception as error:
            raise DeviceError(f"The device no longer answers, and the engine must be restarted: {error}") from error
