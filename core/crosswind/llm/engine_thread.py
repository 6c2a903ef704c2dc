"""The thread that runs an `LLM`'s engine. Signals never reach it, so Ctrl-C cannot interrupt a step."""

import gc
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

from crosswind.engine.engine import Engine
from crosswind.engine.startup import Launch, start
from crosswind.errors import DeviceError, EngineError
from crosswind.llm.base_client import BaseSubmission, SingleEngineClient
from crosswind.llm.commands import Command, EngineExit, Pause, execute
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.grammar.matchers import GrammarMatchers
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.reply import Reply

THREAD_NAME = "crosswind-engine"

IndexedOutput = tuple[int, Any]
"""A prompt's index, and its `RequestOutput`, `EmbeddingRequestOutput` or `EngineError`."""
Inbox = SimpleQueue[Any]
"""Where a caller waits for results, or for the exception that tells it that the engine has ended."""


class EngineThread(SingleEngineClient):
    """Holds no reference to its `LLM`, so that the `LLM` can be garbage-collected and then close it.

    Callers and the thread share only `SimpleQueue`s. Those have no lock that an interrupt could leave held, and a
    finaliser may put into them at any moment, even on this thread. Outputs are processed on the engine's thread too.

    In lockstep with other processes, it steps only while a caller waits, so that no step depends on timing.
    """

    in_process = True
    _engine: Engine

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.setup.config)
        self._in_lockstep = self.config.runs_in_lockstep
        self.max_num_seqs = launch.setup.max_num_seqs
        self._tasks: SimpleQueue[tuple[Callable[[], object], Inbox] | None] = SimpleQueue()  # None closes the engine
        self._inboxes: WeakSet[Inbox] = WeakSet()  # of the callers that may still be waiting
        started: Inbox = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(launch, started), name=THREAD_NAME, daemon=True)
        del launch  # libraries keep errors from their imports, and with them this frame, which must not keep the model
        if any(thread.name == THREAD_NAME for thread in threading.enumerate()):
            gc.collect()  # an LLM that was dropped within a reference cycle must free its memory first
        try:
            self._thread.start()
            self._finish_starting(partial(receive, started))
            self._output_processor.tokenizer = self.tokenizer
        except BaseException:
            self._stop()
            raise

    def call(self, command: Command) -> Any:
        """Have the engine execute it, and return the result, or raise it if it is an error."""
        if self._in_lockstep and isinstance(command, Pause):
            self._call(partial(self._step_until, SimpleQueue()))
        return self._call(lambda: execute(self._engine, command))

    def wait(self, inbox: Inbox) -> Any:
        """The next outputs that the engine puts there."""
        while self._in_lockstep and inbox.empty():
            self._call(partial(self._step_until, inbox))
        return receive(inbox)

    def run(
        self, prompts: list[PreparedPrompt], kind: RequestOutputKind, all_at_once: bool = False
    ) -> Generator[IndexedOutput, None, None]:
        """Closing the iterator aborts whatever still runs."""
        with closing(ThreadSubmission(self, kind, all_at_once)) as submission:
            submission.add(prompts, range(len(prompts)))
            while submission.unfinished:
                yield from submission.receive()

    def schedule(self, task: Callable[[], object], inbox: Inbox) -> None:
        """Have the thread call `task` between two steps. If the engine ends, now or later, `inbox` gets the error."""
        self.check_open()
        self._tasks.put((task, inbox))
        self.check_open()  # the thread sets `_exit` before it last reads the queue, so no task can go unnoticed

    def close(self) -> None:
        """Returns when everything is freed, unless the garbage collector calls it on the engine's own thread."""
        self._stop()
        self.input_processor.close()

    def _call(self, function: Callable[[], object]) -> Any:
        inbox: Inbox = SimpleQueue()
        self.schedule(lambda: inbox.put(function()), inbox)
        return receive(inbox)

    def _stop(self) -> None:
        self._tasks.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    # The rest runs on the engine's thread.

    def _send(self, command: Command) -> None:
        execute(self._engine, command)

    def _run(self, launch: Launch, started: Inbox) -> None:
        try:
            self._engine = engine = start(launch)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the weights loaded so far
            started.put(error)
            return
        started.put(engine.info)
        try:
            while self._run_next():
                pass
            self._exit = EngineExit("This LLM is closed.")
        except BaseException as error:
            self._exit = EngineExit.after(error, DeviceError)
        try:
            self._fail_callers(self._exit)
        finally:
            del self._engine
            engine.close()
            if isinstance(engine.grammars, GrammarMatchers):
                engine.grammars.close()

    def _run_next(self) -> bool:
        """Run a task or, if none is queued, a step. An idle engine waits for a task. False means that it must close."""
        if self._engine.busy and self._tasks.empty() and not self._in_lockstep:
            self._process_outputs(self._engine.step())
        elif queued := self._tasks.get():
            task, inbox = queued
            self._inboxes.add(inbox)
            task()
        else:
            return False
        return True

    def _step_until(self, inbox: Inbox) -> None:
        """Until it has outputs. A task can come meanwhile only from a caller that has stopped waiting."""
        while self._engine.busy and inbox.empty() and self._tasks.empty():
            self._process_outputs(self._engine.step())

    def _fail_callers(self, engine_exit: EngineExit) -> None:
        """No caller may be left waiting. Each gets its finished outputs first, and then the error."""
        try:
            self._output_processor.fail_all(engine_exit.reason)
        finally:
            while not self._tasks.empty():
                if queued := self._tasks.get():
                    self._inboxes.add(queued[1])
            for inbox in self._inboxes:
                inbox.put(engine_exit.error())


class ThreadSubmission(BaseSubmission):
    """The caller's thread calls every method but `on_update`. A reply is dropped as soon as it has finished.

    With `all_at_once`, outputs are held until every prompt has finished, because a caller that wakes up takes the GIL
    from the engine.
    """

    def __init__(self, client: EngineThread, kind: RequestOutputKind, all_at_once: bool = False) -> None:
        super().__init__(kind)
        self._client = client
        self._all_at_once = all_at_once
        self._inbox: Inbox = SimpleQueue()
        self._unsent: list[IndexedOutput] = []

    @property
    def has_outputs(self) -> bool:
        return not self._inbox.empty()

    def add(self, prompts: list[PreparedPrompt], indices: Sequence[int]) -> None:
        self.unfinished += len(prompts)
        self._client.schedule(partial(self._client.add_prompts, self, prompts, indices), self._inbox)

    def receive(self) -> list[IndexedOutput]:
        """Waits for at least one."""
        outputs: list[IndexedOutput] = self._client.wait(self._inbox)
        self.unfinished -= sum(isinstance(output, EngineError) or output.finished for _, output in outputs)
        return outputs

    def close(self) -> None:
        """Abort whatever still runs."""
        if self.unfinished:
            with suppress(EngineError, DeviceError):  # the engine has ended, so nothing runs
                self._client.schedule(partial(self._client.cancel, self), self._inbox)

    def on_update(self, reply: Reply) -> None:
        index = self.replies.pop(reply) if reply.finished else self.replies[reply]
        self._unsent.append((index, reply.take_result()))
        if not self.replies or not self._all_at_once:
            self._inbox.put(self._unsent)
            self._unsent = []


def receive(inbox: Inbox) -> Any:
    message = inbox.get()
    if isinstance(message, BaseException):
        try:
            raise message
        finally:
            del message  # or this frame and the error would keep each other, and the caller's LLM, alive
    return message
