"""The asyncio client of an engine process. `AsyncLLM` and the HTTP server are both thin layers over it."""

import asyncio
import os
import shutil
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import zmq

from crosswind.backend.registry import installed
from crosswind.child_process import ChildProcess, refuse_windows
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo, EngineStats
from crosswind.errors import EngineError
from crosswind.llm.base_client import BaseEngineClient, BaseSubmission
from crosswind.llm.channel import Channel
from crosswind.llm.commands import Command, CommandResult, EngineExit, StepReport
from crosswind.log import configure_logging, logger
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.reply import Reply

STEP_TIMEOUT = 300.0
HEALTH_CHECK_SECONDS = 0.25
STARTUP_POLL_MS = 100
READ_SECONDS = 0.01  # after this long, the loop's other work gets a turn. One report may hold thousands of logprobs.


class Submission(BaseSubmission):
    def __init__(self, kind: RequestOutputKind) -> None:
        super().__init__(kind)
        self._updated: dict[Reply, None] = {}
        self._has_updates = asyncio.Event()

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
    """The constructor blocks until the engine is ready. After that, one event loop at a time may use the client."""

    def __init__(self, config: EngineConfig, allow_fallback: bool = True, step_timeout: float = STEP_TIMEOUT) -> None:
        super().__init__(config)
        refuse_windows()
        configure_logging()
        self._channel = channel = Channel()
        encoded_config = msgspec.msgpack.encode(vars(config), enc_hook=str)
        arguments = (encoded_config, allow_fallback, channel.folder, logger.getEffectiveLevel())
        self._process = ChildProcess("crosswind.llm.engine_main", *arguments, folder=channel.folder)
        self._end_process = weakref.finalize(self, _end_process, self._process, channel, self._pid)
        try:
            installed()  # a backend may have to prepare for torch, which transformers imports
            self._finish_starting(self._wait_until_ready, in_process=False)
        except BaseException:
            self._end_process()
            raise
        self.stats = EngineStats()
        """As of the last step."""
        self.on_report: Callable[[StepReport], None] | None = None
        self._step_timeout = step_timeout
        self._pending: deque[asyncio.Future[Any] | None] = deque()  # for each command whose result is still to come
        self._waiting_since: float | None = None  # None unless a report is due
        self._next_read: asyncio.Handle | None = None  # set while messages may be left unread
        self._loop: asyncio.AbstractEventLoop | None = None
        self._detach: Callable[[], object] = lambda: None

    @property
    def open_sequences(self) -> int:
        return self._output_processor.open_sequences

    def submit(self, prompts: Sequence[PreparedPrompt], kind: RequestOutputKind) -> Submission:
        """The caller must `cancel` a submission that it does not read to its end."""
        self.attach()
        submission = Submission(kind)
        submission.unfinished = len(prompts)
        self.add_prompts(submission, list(prompts), range(len(prompts)))
        return submission

    async def call(self, command: Command) -> Any:
        """Have the engine execute it, and return the result."""
        self.attach()
        result = asyncio.get_running_loop().create_future()
        self._send(command, result)
        return await result

    def attach(self) -> None:
        """Have the running loop read the engine's messages and check its health. Raises if the engine has ended."""
        self.check_open()
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop and self._loop.is_running():
            raise EngineError("This engine is in use by another event loop. Make every call from that one.")
        self._detach()
        self._loop, self._next_read = loop, None
        # The loop holds the client weakly, so that dropping the client ends the process.
        descriptor = self._channel.incoming.fileno()
        loop.add_reader(descriptor, _weakly(self._read_unless_scheduled))
        self._detach = weakref.finalize(self, _remove_reader, loop, descriptor, self._pid)
        loop.call_soon(_weakly(self._check_regularly), loop)

    async def check_health(self) -> None:
        """Raises if the engine has ended, even if the loop has not yet had a turn to notice."""
        self.attach()
        self._check_process()
        while self._process.exit_status() is not None and not self._exit:  # its last messages are still being read
            await asyncio.sleep(0)
            self._check_process()
        self.check_open()

    def close(self, reason: str = "The engine has been shut down.") -> None:
        """Open requests fail with this reason, and the process is gone on return."""
        if self._exit:
            return
        self._exit = EngineExit(reason)
        self._detach()
        self._end_process()
        self.input_processor.close()
        if not (self._loop and self._loop.is_closed()):
            self._output_processor.fail_all(reason)
            for result in self._pending:
                if result and not result.cancelled():
                    result.set_exception(self._exit.error())

    def _wait_until_ready(self) -> EngineInfo:
        """Raises what `LLM` would have raised."""
        channel = self._channel
        while not channel.incoming.poll(STARTUP_POLL_MS):
            if (reason := self._process.exit_reason()) and not channel.incoming.poll(STARTUP_POLL_MS):
                raise EngineError(f"The engine process {reason}")
        if isinstance(message := channel.receive(), EngineExit):
            raise message.error()
        while not (channel.outgoing.poll(STARTUP_POLL_MS, zmq.POLLOUT) or self._process.exit_reason()):
            pass
        shutil.rmtree(channel.folder, ignore_errors=True)  # the connections stay open, and nobody else can now connect
        return message.value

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
        self._next_read = asyncio.get_running_loop().call_soon(_weakly(self._read))

    def _process_report(self, report: StepReport) -> None:
        self.stats = report.stats
        self._waiting_since = time.monotonic() if report.busy or self._pending else None
        if self.on_report:
            self.on_report(report)
        self._process_outputs(report.outputs)

    def _check_regularly(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._exit and loop is self._loop:
            loop.call_later(HEALTH_CHECK_SECONDS, _weakly(self._check_regularly), loop)
            self._check_process()

    def _check_process(self) -> None:
        exit_reason = self._process.exit_reason()
        self._read_unless_scheduled()
        if self._next_read:  # unread messages may hold outputs, an `EngineExit`, or proof that the engine is not stuck
            return
        if exit_reason:
            self._fail(f"The engine process {exit_reason}")
        elif self._waiting_since and time.monotonic() - self._waiting_since > self._step_timeout:
            self._fail(f"A step has not ended within {self._step_timeout:g} s (step_timeout), so the engine is stuck.")

    def _fail(self, reason: str) -> None:
        if not self._exit:
            logger.error("%s", reason)
            self.close(reason)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if alive := reference():
            alive(*arguments)

    return call


def _end_process(process: ChildProcess, channel: Channel, pid: int) -> None:
    """An engine has nothing to save, and may be stuck in a step, so it is killed."""
    if os.getpid() == pid:  # a fork must leave it alone
        process.close()
        channel.close()


def _remove_reader(loop: asyncio.AbstractEventLoop, descriptor: int, pid: int) -> None:
    if os.getpid() == pid and not loop.is_closed():  # a fork shares the loop's epoll set with its parent
        loop.remove_reader(descriptor)
