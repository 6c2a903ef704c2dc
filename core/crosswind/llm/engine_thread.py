"""The thread that runs an `LLM`'s engine. Signals never reach it, so Ctrl-C cannot land inside a step."""

import gc
import os
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineInfo
from crosswind.engine.startup import Launch, start
from crosswind.errors import DeviceError, EngineError
from crosswind.log import logger
from crosswind.outputs import RequestOutput
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.collector import Collector
from crosswind.text.intake import Job
from crosswind.text.reply import Reply

THREAD_NAME = "crosswind-engine"

T = TypeVar("T")
Result = tuple[int, RequestOutput | EngineError]
"""A job's place in its call, and an output or its error."""


class _Command(NamedTuple):
    action: Callable[[Engine], object]
    inbox: SimpleQueue[Any]
    """Where its sender waits."""


class _Call:
    """One caller's jobs. The caller only reads `inbox`; all else happens on the engine's thread."""

    def __init__(self, jobs: Sequence[Job], kind: RequestOutputKind, at_once: bool) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._jobs = jobs
        self._kind = kind
        self._at_once = at_once
        self._running: dict[Reply, int] = {}
        self._unsent: list[Result] = []

    def begin(self, collector: Collector, engine: Engine) -> None:
        listener = self._hear
        for index, job in enumerate(self._jobs):
            self._running[collector.add(job, self._kind, listener)] = index
            for request in job.requests:
                engine.add(request)
        self._jobs = ()

    def cancel(self, collector: Collector, engine: Engine) -> None:
        for reply in list(self._running):
            engine.abort(collector.abort(reply))

    def _hear(self, reply: Reply) -> None:
        index = self._running.pop(reply) if reply.finished else self._running[reply]
        self._unsent.append((index, reply.error or reply.take()))
        if not self._running or not self._at_once:
            self.inbox.put(self._unsent)
            self._unsent = []


class EngineThread:
    """Holds no reference to its `LLM`, which can therefore be collected, and close it.

    Callers and the thread meet only in `SimpleQueue`s. Those need no lock that an interrupt could leave held, and a
    finaliser may put into them at any moment, even on this thread.
    """

    def __init__(self, launch: Launch) -> None:
        self.collector = Collector(None)
        self._commands: SimpleQueue[_Command | None] = SimpleQueue()  # None asks it to close
        self._inboxes: WeakSet[SimpleQueue[Any]] = WeakSet()  # of the callers that may still be waiting
        self._started: SimpleQueue[EngineInfo | BaseException] = SimpleQueue()
        self._ended: Callable[[], Exception] | None = None  # makes the error that callers get from then on
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(launch,), name=THREAD_NAME, daemon=True)

    def start(self) -> None:
        if any(thread.name == THREAD_NAME for thread in threading.enumerate()):
            gc.collect()  # an LLM that was dropped within a reference cycle must give its memory back first
        self._thread.start()

    def wait_until_ready(self) -> EngineInfo:
        return _receive(self._started)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("An LLM cannot be used after a fork. Make one in the process that uses it.")
        if self._ended:
            raise self._ended()

    def ask(self, question: Callable[[Engine], T]) -> T:
        """Call it between two steps."""
        inbox: SimpleQueue[Any] = SimpleQueue()
        self._send(lambda engine: inbox.put(question(engine)), inbox)
        return _receive(inbox)

    def run(self, jobs: Sequence[Job], kind: RequestOutputKind, at_once: bool = False) -> Generator[Result, None, None]:
        """Results as they come, or with `at_once` all at the end: a caller that wakes takes the GIL from the engine.

        Closing the iterator aborts whatever still runs.
        """
        call, unfinished = _Call(jobs, kind, at_once), len(jobs)
        try:
            self._send(partial(call.begin, self.collector), call.inbox)
            while unfinished:
                for index, outcome in _receive(call.inbox):
                    unfinished -= isinstance(outcome, EngineError) or outcome.finished
                    yield index, outcome
        finally:
            if unfinished and not self._ended:
                self._commands.put(_Command(partial(call.cancel, self.collector), call.inbox))

    def close(self) -> None:
        """Returns when everything has been given back, unless the garbage collector calls it on the thread itself."""
        self._commands.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _send(self, action: Callable[[Engine], object], inbox: SimpleQueue[Any]) -> None:
        self.check_open()
        self._commands.put(_Command(action, inbox))
        self.check_open()  # the thread sets `_ended` before its last look at the queue, so one of us sees the other

    def _run(self, launch: Launch) -> None:
        try:
            engine = start(launch)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the weights loaded so far
            self._started.put(error)
            return
        self._started.put(engine.info)
        ended: Callable[[], Exception] = partial(EngineError, "This LLM is closed.")
        try:
            self._serve(engine)
        except DeviceError as error:
            ended = partial(DeviceError, str(error))
        except BaseException as error:
            logger.exception("The engine has stopped.")
            ended = partial(EngineError, f"The engine has stopped after {type(error).__name__}: {error}")
        try:
            self._turn_away(ended)
        finally:
            engine.close()

    def _serve(self, engine: Engine) -> None:
        while True:
            if engine.busy and self._commands.empty():
                engine.abort(self.collector.read(engine.step()))
            elif not self._obey(engine):
                return

    def _obey(self, engine: Engine) -> bool:
        """Wait for a command and carry it out. False if it is to close."""
        command = self._commands.get()
        if command:
            self._inboxes.add(command.inbox)
            command.action(engine)
        return command is not None

    def _turn_away(self, ended: Callable[[], Exception]) -> None:
        """Nobody may be left waiting. A call first gets the outputs that it has earned."""
        self._ended = ended
        try:
            self.collector.fail_all(str(ended()))
        finally:
            while not self._commands.empty():
                if command := self._commands.get():
                    self._inboxes.add(command.inbox)
            for inbox in self._inboxes:
                inbox.put(ended())


def _receive(inbox: SimpleQueue[Any]) -> Any:
    message = inbox.get()
    if isinstance(message, BaseException):
        raise message
    return message
