"""The asyncio client of one engine process, or of several replicas. `AsyncLLM` and the server both use it."""

import asyncio
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from itertools import islice
from typing import Any

from crosswind.backend.registry import installed
from crosswind.child_process import refuse_windows
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo, EngineStats
from crosswind.errors import DeviceError, EngineError
from crosswind.llm.base_client import BaseEngineClient, BaseSubmission
from crosswind.llm.commands import (
    Command,
    DeviceCommand,
    EngineExit,
    Pause,
    ResetPrefixCache,
    Resume,
    Sleep,
    UpdateWeight,
)
from crosswind.llm.engine_plan import ONE_ENGINE, DataParallel, plan_engines
from crosswind.llm.engine_process import EngineProcess, add_stats
from crosswind.llm.replay import ReplayLog
from crosswind.llm.router import Router
from crosswind.log import configure_logging, logger
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.reply import Reply

STEP_TIMEOUT = 300.0
HEALTH_CHECK_SECONDS = 0.25
STARTUP_POLL_SECONDS = 0.01
FIRST_RESTART_SECONDS, LAST_RESTART_SECONDS = 1.0, 60.0
"""The wait before a restart. It doubles each time that a replica cannot start."""


class Submission(BaseSubmission):
    def __init__(self, kind: RequestOutputKind) -> None:
        super().__init__(kind)
        self.engines: dict[Reply, EngineProcess] = {}
        """Where each prompt runs."""
        self._updated: dict[Reply, None] = {}
        self._has_updates = asyncio.Event()

    def add(self, engine: EngineProcess, prompts: list[PreparedPrompt]) -> None:
        self.unfinished += len(prompts)
        engine.add_prompts(self, prompts, range(len(self.replies), len(self.replies) + len(prompts)))
        self.engines |= dict.fromkeys(islice(reversed(self.replies), len(prompts)), engine)

    async def updated_replies(self) -> list[Reply]:
        """Wait for replies that have something new. Each is listed once, however often it has changed."""
        await self._has_updates.wait()
        self._has_updates.clear()
        replies = list(self._updated)
        self._updated.clear()
        self.unfinished -= sum(reply.finished for reply in replies)
        return replies

    def on_update(self, reply: Reply) -> None:
        self._updated[reply] = None
        self._has_updates.set()

    def wake(self) -> None:
        """Make `updated_replies` return, even with nothing new."""
        self._has_updates.set()


class EngineClient(BaseEngineClient):
    """The constructor blocks until every engine is ready. After that, one event loop at a time may use the client.

    The client ends with its engine if it has only one. If it has several, one that fails is restarted.
    """

    def __init__(
        self,
        config: EngineConfig,
        allow_fallback: bool = True,
        step_timeout: float = STEP_TIMEOUT,
        data_parallel: DataParallel = ONE_ENGINE,
    ) -> None:
        refuse_windows()
        configure_logging()
        plans = plan_engines(config, allow_fallback, data_parallel)
        super().__init__(plans[0].config)
        self.engines: list[EngineProcess] = []
        self._end_processes = weakref.finalize(self, _wait_until_gone, self.engines)
        try:
            self.engines += (EngineProcess(index, plan, step_timeout) for index, plan in enumerate(plans))
            installed()  # a backend may have to prepare for torch, which transformers imports
            self._finish_starting(self._wait_until_ready)
        except BaseException:
            self._end_processes()
            raise
        for engine in self.engines:
            engine.open(self, _weakly(self._on_failure))
        self._router = Router([_cache_tokens(engine.info) for engine in self.engines])
        self._restarts: dict[int, tuple[float, float]] = {}  # by replica: when to start it, and how long it has waited
        self._replay = ReplayLog()
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def stats(self) -> EngineStats:
        """Of all the engines together."""
        return reduce(add_stats, (engine.stats for engine in self.engines))

    @property
    def open_sequences(self) -> int:
        return sum(engine.open_sequences for engine in self.engines)

    @property
    def unavailable(self) -> str | None:
        """Why no request can run now."""
        if self._exit or any(engine.is_up for engine in self.engines):
            return self.ended
        return "Every replica has failed, and is being restarted. Try again shortly."

    def submit(self, submission: Submission, prompts: list[PreparedPrompt]) -> None:
        """Adds prompts to it. The caller must `cancel` a submission that it does not read to its end."""
        self.attach()
        engines = self._engines_that_are_up()
        if len(self.engines) == 1:
            submission.add(engines[0], prompts)
            return
        for prompt in prompts:
            replica = self._router.route(prompt.requests[0], {each.index: each.open_sequences for each in engines})
            submission.add(self.engines[replica], [prompt])

    def cancel(self, submission: Submission) -> None:
        """Its prompts that still run end with the reason `abort`."""
        running = defaultdict(list)
        for reply, engine in submission.engines.items():
            if not reply.finished:
                running[engine].append(reply)
        for engine, replies in running.items():
            engine.abort(replies)

    async def call(self, command: Command) -> Any:
        """Have every engine execute it. Of their results it returns the first that is true, such as an error."""
        self.attach()
        if isinstance(command, Pause | Resume):  # even with no replica up, or a restarted one might stay paused
            self._replay.record(command)
        engines = self._engines_that_are_up()
        if isinstance(command, ResetPrefixCache | Sleep | UpdateWeight):
            for engine in engines:
                self._router.forget(engine.index, _cache_tokens(engine.info))
        results = [engine.call(command) for engine in engines]
        done = asyncio.gather(*results, return_exceptions=True)
        if len(self.engines) > 1 and isinstance(command, DeviceCommand):
            self._replay.record_if_successful(command, done)
        await asyncio.shield(done)
        # A replica that has died meanwhile is no reason to fail, since its replacement is brought up to date.
        values = [result.result() for result in results if not result.exception()] or [results[0].result()]
        return next(filter(None, values), values[0])

    def attach(self) -> None:
        """Have the running loop read the engines' messages and check their health. Raises if the client has ended."""
        self.check_open()
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop and self._loop.is_running():
            raise EngineError("This engine is in use by another event loop. Make every call from that one.")
        self._loop = loop
        for engine in self.engines:
            if engine.is_up:
                engine.attach(loop)
        loop.call_soon(_weakly(self._check_regularly), loop)  # weakly, so that dropping the client ends the processes

    async def check_health(self) -> None:
        """Raises if no engine is up, even if the loop has not yet had a turn to notice."""
        self.attach()
        self._check_engines()
        while any(engine.is_up and engine.has_exited for engine in self.engines):  # its last messages are being read
            await asyncio.sleep(0)
            self._check_engines()
        self._engines_that_are_up()

    def close(self, reason: str = "The engine has been shut down.") -> None:
        """Open requests fail with this reason, and the processes are gone on return."""
        if not self._exit:
            self._exit = EngineExit(reason)
            for engine in self.engines:
                engine.close(reason)
            self._end_processes()
            self.input_processor.close()

    def _wait_until_ready(self) -> EngineInfo:
        """A prompt must fit on every replica, so the one with the shortest context describes them all."""
        while not all([engine.has_started() for engine in self.engines]):  # noqa: C419  # any of them may raise
            time.sleep(STARTUP_POLL_SECONDS)
        return min((engine.info for engine in self.engines), key=lambda info: info.max_model_len)

    def _engines_that_are_up(self) -> list[EngineProcess]:
        if reason := self.unavailable:
            raise EngineError(reason)
        return [engine for engine in self.engines if engine.is_up]

    def _check_regularly(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._exit and loop is self._loop:
            loop.call_later(HEALTH_CHECK_SECONDS, _weakly(self._check_regularly), loop)
            self._check_engines()

    def _check_engines(self) -> None:
        for engine in self.engines:
            if engine.is_up:
                engine.check()
            elif not self._exit:
                self._continue_restart(engine)

    def _on_failure(self, engine: EngineProcess) -> None:
        assert engine.ended
        if len(self.engines) == 1:
            logger.error("%s", engine.ended)
            self.close(engine.ended)
        else:
            logger.error("Replica %d has failed, and will be restarted. %s", engine.index, engine.ended)
            self._restarts[engine.index] = time.monotonic() + FIRST_RESTART_SECONDS, FIRST_RESTART_SECONDS

    def _continue_restart(self, engine: EngineProcess) -> None:
        """It never waits, because the other replicas' streams run on the same event loop."""
        due, delay = self._restarts[engine.index]
        try:
            if not engine.ended and engine.has_started() and self._replay.is_complete:
                self._put_into_service(engine)
            elif engine.ended and engine.has_exited and time.monotonic() >= due:  # its device is free again
                self.engines[engine.index] = engine.replacement()
        except (ValueError, OSError, DeviceError, EngineError) as error:
            engine.close(str(error))
            delay = min(2 * delay, LAST_RESTART_SECONDS)
            self._restarts[engine.index] = time.monotonic() + delay, delay
            logger.error("Replica %d has not started. The next try is in %g s. %s", engine.index, delay, error)
            if self.unavailable and all(waited > FIRST_RESTART_SECONDS for _, waited in self._restarts.values()):
                self.close(f"Every replica has failed, and none could be restarted. {error}")

    def _put_into_service(self, engine: EngineProcess) -> None:
        if (length := engine.info.max_model_len) < self.info.max_model_len:
            raise DeviceError(f"Its KV cache holds {length} tokens, and max_model_len is {self.info.max_model_len}.")
        engine.open(self, _weakly(self._on_failure))
        engine.attach(asyncio.get_running_loop())
        engine.replay(self._replay.commands)
        self._router.forget(engine.index, _cache_tokens(engine.info))
        logger.info("Replica %d is up again.", engine.index)


def _cache_tokens(info: EngineInfo) -> int:
    return info.num_blocks * info.block_size if info.prefix_caching else 0


def _wait_until_gone(engines: list[EngineProcess]) -> None:
    for engine in engines:
        engine.wait_until_gone()


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if alive := reference():
            alive(*arguments)

    return call
