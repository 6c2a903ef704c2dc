"""The thread that runs an `LLM`'s engine. Signals never reach it, so Ctrl-C cannot land inside a step."""

import gc
import os
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineInfo
from crosswind.engine.startup import Launch, start
from crosswind.errors import DeviceError, EngineError
from crosswind.log import logger
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.grammar.matchers import GrammarMatchers
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.output_processor import OutputProcessor
from crosswind.text.reply import Reply

THREAD_NAME = "crosswind-engine"

T = TypeVar("T")
Result = tuple[int, Any]
"""A job's place in its call, and its `RequestOutput`, `EmbeddingRequestOutput` or `EngineError`."""


class _Command(NamedTuple):
    action: Callable[[Engine], object]
    inbox: SimpleQueue[Any]
    """Where its sender waits."""


class Call:
    """One caller's jobs. The public methods are the caller's; the others run on the engine's thread.

    With `at_once`, results wait until no job runs: a caller that wakes takes the GIL from the engine.
    """

    def __init__(self, thread: "EngineThread", kind: RequestOutputKind, at_once: bool = False) -> None:
        self.unfinished = 0
        self._thread = thread
        self._kind = kind
        self._at_once = at_once
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._running: dict[Reply, int] = {}
        self._unsent: list[Result] = []

    @property
    def has_results(self) -> bool:
        return not self._inbox.empty()

    def submit(self, prepared_prompts: Sequence[tuple[int, PreparedPrompt]]) -> None:
        """Each job comes with the number that its results will carry."""
        self.unfinished += len(prepared_prompts)
        self._thread.send(partial(self._begin, prepared_prompts), self._inbox)

    def receive(self) -> list[Result]:
        """Waits for at least one."""
        results: list[Result] = _receive(self._inbox)
        self.unfinished -= sum(isinstance(outcome, EngineError) or outcome.finished for _, outcome in results)
        return results

    def close(self) -> None:
        """Abort whatever still runs."""
        if self.unfinished:
            with suppress(EngineError, DeviceError):  # the engine has ended, and the jobs with it
                self._thread.send(self._cancel, self._inbox)

    def _begin(self, prepared_prompts: Sequence[tuple[int, PreparedPrompt]], engine: Engine) -> None:
        output_processor, listener = self._thread.output_processor, self._hear
        for index, prepared in prepared_prompts:
            self._running[output_processor.add(prepared, self._kind, listener)] = index
            for request in prepared.requests:
                engine.add(request)

    def _cancel(self, engine: Engine) -> None:
        for reply in list(self._running):
            engine.abort(self._thread.output_processor.abort(reply))

    def _hear(self, reply: Reply) -> None:
        index = self._running.pop(reply) if reply.finished else self._running[reply]
        self._unsent.append((index, reply.error or (reply.take_embedding() if reply.vector else reply.take())))
        if not self._running or not self._at_once:
            self._inbox.put(self._unsent)
            self._unsent = []


class EngineThread:
    """Holds no reference to its `LLM`, which can therefore be collected, and close it.

    Callers and the thread meet only in `SimpleQueue`s. Those need no lock that an interrupt could leave held, and a
    finaliser may put into them at any moment, even on this thread.
    """

    def __init__(self, launch: Launch) -> None:
        self.output_processor = OutputProcessor(None)
        self.read_ahead = 2 * launch.setup.max_num_seqs
        """As many wait as run, so that even a step that ends every sequence is followed by a full one."""
        self._commands: SimpleQueue[_Command | None] = SimpleQueue()  # None asks it to close
        self._inboxes: WeakSet[SimpleQueue[Any]] = WeakSet()  # of the callers that may still be waiting
        self._started: SimpleQueue[EngineInfo | BaseException] = SimpleQueue()
        self._ended: Callable[[], Exception] | None = None  # makes the error that callers get from then on
        self._guides: GrammarMatchers | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(launch,), name=THREAD_NAME, daemon=True)

    def start(self) -> None:
        if any(thread.name == THREAD_NAME for thread in threading.enumerate()):
            gc.collect()  # an LLM that was dropped within a reference cycle must give its memory back first
        self._thread.start()

    def wait_until_ready(self) -> EngineInfo:
        return _receive(self._started)

    def use_vocabulary(self, table: Callable[[], Sequence[bytes]], eos_ids: Sequence[int]) -> None:
        """What grammars need. It is not read until one comes."""

        def hand_over(engine: Engine) -> None:
            engine.grammars = self._guides = GrammarMatchers(engine.info.vocab_size, eos_ids, table)

        self.ask(hand_over)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("An LLM cannot be used after a fork. Make one in the process that uses it.")
        if self._ended:
            raise self._ended()

    def ask(self, question: Callable[[Engine], T]) -> T:
        """Call it between two steps."""
        inbox: SimpleQueue[Any] = SimpleQueue()
        self.send(lambda engine: inbox.put(question(engine)), inbox)
        return _receive(inbox)

    def run(
        self, prepared_prompts: Sequence[PreparedPrompt], kind: RequestOutputKind, at_once: bool = False
    ) -> Generator[Result, None, None]:
        """Results as they come, or with `at_once` all at the end. Closing the iterator aborts whatever still runs."""
        with closing(Call(self, kind, at_once)) as call:
            call.submit(list(enumerate(prepared_prompts)))
            while call.unfinished:
                yield from call.receive()

    def close(self) -> None:
        """Returns when everything has been given back, unless the garbage collector calls it on the thread itself."""
        self._commands.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def send(self, action: Callable[[Engine], object], inbox: SimpleQueue[Any]) -> None:
        """Have it called between two steps. If the engine ends, then or later, the error is put into `inbox`."""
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
            if self._guides:
                self._guides.close()

    def _serve(self, engine: Engine) -> None:
        while True:
            if engine.busy and self._commands.empty():
                engine.abort(self.output_processor.read(engine.step()))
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
            self.output_processor.fail_all(str(ended()))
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
