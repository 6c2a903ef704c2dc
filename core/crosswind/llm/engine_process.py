"""The client's end of one engine process: it sends commands, reads reports, and notices when the process fails."""

import asyncio
import math
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

import zmq

from crosswind.child_process import ChildProcess
from crosswind.engine.messages import EngineStats
from crosswind.errors import EngineError
from crosswind.llm.base_client import BaseEngineClient, SingleEngineClient
from crosswind.llm.channel import Channel
from crosswind.llm.commands import Command, CommandResult, EngineExit, StepReport
from crosswind.llm.engine_plan import EnginePlan
from crosswind.log import logger

LAST_MESSAGE_MS = 100
READ_SECONDS = 0.01  # after this long, the loop's other work gets a turn. One report may hold thousands of logprobs.
NO_GAUGES = dict.fromkeys(
    ("running", "swapped", "waiting", "used_blocks", "used_host_blocks", "used_states", "used_host_states"), 0
)


class EngineProcess(SingleEngineClient):
    """It takes prompts once `has_started` has returned True, and `open` has been called."""

    def __init__(self, index: int, plan: EnginePlan, step_timeout: float) -> None:
        super().__init__(plan.config)
        self.index = index
        self.stats = EngineStats()
        """As of the last step. The totals include those of the processes that this one replaces."""
        self.on_report: Callable[[StepReport], None] | None = None
        self._plan, self._step_timeout = plan, step_timeout
        self._channel = channel = Channel()
        self._descriptor = channel.incoming.fileno()
        module = "crosswind.llm.ray_engine" if plan.actor else "crosswind.llm.engine_main"
        arguments = (plan.encode(), channel.folder, logger.getEffectiveLevel())
        self._process = ChildProcess(module, *arguments, folder=channel.folder)
        self._start_time, self._start_timeout = time.monotonic(), math.inf
        self._longest_start = 0.0  # in seconds, of this process and those that it replaces
        self._earlier_totals: EngineStats | None = None
        self._on_failure: Callable[[EngineProcess], None] | None = None  # None until it is opened
        self._pending: deque[asyncio.Future[Any] | None] = deque()  # for each command whose result is still to come
        self._waiting_since: float | None = None  # None unless a report is due
        self._next_read: asyncio.Handle | None = None  # set while messages may be left unread
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_up(self) -> bool:
        return self._on_failure is not None and not self._exit

    @property
    def has_exited(self) -> bool:
        return self._process.exit_status() is not None

    @property
    def open_sequences(self) -> int:
        return self._output_processor.open_sequences

    def has_started(self) -> bool:
        """It does not wait. It raises what `LLM` would have raised."""
        channel, reason = self._channel, self._process.exit_reason()
        if not hasattr(self, "info"):
            seconds = time.monotonic() - self._start_time
            self._longest_start = max(self._longest_start, seconds)
            if channel.incoming.poll(LAST_MESSAGE_MS if reason else 0):
                if isinstance(message := channel.receive(), EngineExit):
                    raise message.error()
                self.info = message.value
            elif seconds > self._start_timeout:
                raise EngineError(f"It was not ready after {seconds:.0f} s. The next try may take twice as long.")
        if reason:
            raise EngineError(f"The engine process {reason}")
        return hasattr(self, "info") and bool(channel.outgoing.poll(0, zmq.POLLOUT))

    def open(self, client: BaseEngineClient, on_failure: Callable[["EngineProcess"], None]) -> None:
        """All the processes of a client use its tokenizer and its input processor."""
        shutil.rmtree(self._channel.folder, ignore_errors=True)  # the connections stay, and nobody else can now connect
        self.tokenizer = self._output_processor.tokenizer = client.tokenizer
        self.input_processor = client.input_processor
        self._on_failure = on_failure

    def replacement(self) -> "EngineProcess":
        """Starts a new process in the place of this one, which has exited.

        Its timeout grows with each start that times out, so a node that must first download the model succeeds too.
        """
        self.wait_until_gone()
        new = EngineProcess(self.index, replace(self._plan, is_restart=True), self._step_timeout)
        new.stats = new._earlier_totals = self.stats
        new.on_report, new._longest_start = self.on_report, self._longest_start
        new._start_timeout = 2 * self._longest_start + self._step_timeout
        return new

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """Have this loop read the engine's messages."""
        self._detach()
        self._loop, self._next_read = loop, None
        loop.add_reader(self._descriptor, self._read_unless_scheduled)

    def call(self, command: Command) -> asyncio.Future[Any]:
        result = asyncio.get_running_loop().create_future()
        self._send(command, result)
        return result

    def replay(self, commands: Iterable[Command]) -> None:
        """If one of them gives an error, this engine fails, because it would differ from the other replicas."""

        def check(result: asyncio.Future[Any]) -> None:
            if not result.exception() and isinstance(error := result.result(), Exception):
                self._fail(f"It could not be brought to the state of the other replicas. {error}")

        for command in commands:
            self.call(command).add_done_callback(check)

    def check(self) -> None:
        """Fails the open requests if the process has exited or is stuck."""
        exit_reason = self._process.exit_reason()
        self._read_unless_scheduled()
        if self._next_read:  # unread messages may hold outputs, an `EngineExit`, or proof that the engine is not stuck
            return
        if exit_reason:
            self._fail(f"The engine process {exit_reason}")
        elif self._waiting_since and time.monotonic() - self._waiting_since > self._step_timeout:
            self._fail(f"A step has not ended within {self._step_timeout:g} s (step_timeout), so the engine is stuck.")

    def close(self, reason: str = "The engine has been shut down.") -> None:
        """Open requests fail with this reason. It does not wait for the process, which may take seconds to exit."""
        if self._exit:
            return
        self._exit = EngineExit(reason)
        self.stats = replace(self.stats, **NO_GAUGES)
        has_listeners = self._loop and not self._loop.is_closed()
        if os.getpid() == self._pid:  # a fork must leave alone the process, and the loop's epoll set, which it shares
            self._detach()
            self._process.kill()  # it has nothing to save, and may be stuck in a step
        if has_listeners:
            self._output_processor.fail_all(reason)
            for result in self._pending:
                if result and not result.cancelled():
                    result.set_exception(self._exit.error())

    def wait_until_gone(self) -> None:
        """Ends the process, if `close` has not, and frees the channel."""
        if os.getpid() == self._pid:
            self._exit = self._exit or EngineExit("The engine has been shut down.")
            self._detach()
            self._process.close()
            self._channel.close()

    def _detach(self) -> None:
        loop, self._loop = self._loop, None
        if loop and not loop.is_closed():
            loop.remove_reader(self._descriptor)

    def _send(self, command: Command, result: asyncio.Future[Any] | None = None) -> None:
        if not self._exit:
            self._channel.send(command)
            self._pending.append(result)
            self._waiting_since = self._waiting_since or time.monotonic()

    def _read_unless_scheduled(self) -> None:
        if not self._next_read:
            self._read()

    def _read(self) -> None:
        """ZeroMQ's descriptor does not become readable again until every message has been read."""
        self._next_read, deadline = None, time.monotonic() + READ_SECONDS
        while time.monotonic() < deadline:
            match None if self._exit else self._channel.receive():
                case StepReport() as report:
                    self._process_report(report)
                case CommandResult(value):
                    if (result := self._pending.popleft()) and not result.cancelled():
                        result.set_result(value)
                case EngineExit(reason):
                    self._fail(reason)
                case None:
                    return
        self._next_read = asyncio.get_running_loop().call_soon(self._read)

    def _process_report(self, report: StepReport) -> None:
        if self._earlier_totals:
            report.stats = add_stats(self._earlier_totals, report.stats)
        self.stats = report.stats
        self._waiting_since = time.monotonic() if report.busy or self._pending else None
        if self.on_report:
            self.on_report(report)
        self._process_outputs(report.outputs)

    def _fail(self, reason: str) -> None:
        if self._on_failure and not self._exit:
            self.close(reason)
            self._on_failure(self)


def add_stats(first: EngineStats, second: EngineStats) -> EngineStats:
    return EngineStats(*(getattr(first, field.name) + getattr(second, field.name) for field in fields(EngineStats)))
