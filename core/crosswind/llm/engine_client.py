"""An engine process as an event loop sees it. `AsyncLLM` and the HTTP server are both thin layers over this."""

import asyncio
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from crosswind.backend.registry import installed
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineStats
from crosswind.errors import EngineError
from crosswind.llm import link
from crosswind.llm.engine_process import EngineProcess
from crosswind.log import logger
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import InputProcessor, PreparedPrompt
from crosswind.text.output_processor import OutputProcessor
from crosswind.text.reply import Reply
from crosswind.text.tokenizer import Tokenizer
from crosswind.weights.finding import ModelFiles

STEP_TIMEOUT = 300.0
WATCH_SECONDS = 0.25
REPORTS_AT_ONCE = 64  # then the loop's other work gets a turn


class Submission:
    """The replies to jobs that were submitted together."""

    def __init__(self) -> None:
        self.replies: dict[Reply, int] = {}
        """Each with its job's place."""
        self.unfinished = 0
        """Replies whose end `news` has not yet told."""
        self._news: dict[Reply, None] = {}
        self._arrived = asyncio.Event()

    async def news(self) -> list[Reply]:
        """Wait for replies that have something to `take`. However long the caller stays away, each is listed once."""
        await self._arrived.wait()
        self._arrived.clear()
        replies = list(self._news)
        self._news.clear()
        for reply in replies:
            self.unfinished -= reply.finished
        return replies

    def hear(self, reply: Reply) -> None:
        self._news[reply] = None
        self._arrived.set()


class EngineClient:
    """Making one blocks until the engine is ready. From then on it belongs to one event loop at a time.

    `input_processor` and `tokenizer` may be used from any thread.
    """

    def __init__(self, config: EngineConfig, allow_fallback: bool = True, step_timeout: float = STEP_TIMEOUT) -> None:
        self.config = config
        self._process = EngineProcess(config, allow_fallback)
        try:
            installed()  # a backend may have to prepare for torch, which transformers imports
            self.tokenizer = None if config.skip_tokenizer_init else self._load_tokenizer()
            self.info = self._process.wait_until_ready()
            self.input_processor = InputProcessor(config, self.info, self.tokenizer)
        except BaseException:
            self._process.close()
            raise
        self.stats = EngineStats()
        """As of the last step."""
        self.ended: str | None = None
        """Why the engine no longer runs."""
        self.on_report: Callable[[link.StepReport], None] | None = None
        self._output_processor = OutputProcessor(self.tokenizer)
        self._step_timeout = step_timeout
        self._sent = 0
        self._silent_since: float | None = None  # while a report is due
        self._loop: asyncio.AbstractEventLoop | None = None
        self._detach: Callable[[], object] = lambda: None
        self._vocabulary: link.UseVocabulary | None = None  # as much of it as the engine has needed

    @property
    def open_sequences(self) -> int:
        return self._output_processor.open_sequences

    def submit(self, prepared_prompts: Sequence[PreparedPrompt], kind: RequestOutputKind) -> Submission:
        """The caller must `cancel` a call that it does not see to its end."""
        self.attach()
        call = Submission()
        call.replies = {
            self._output_processor.add(prepared, kind, call.hear): place
            for place, prepared in enumerate(prepared_prompts)
        }
        call.unfinished = len(prepared_prompts)
        requests = [request for prepared in prepared_prompts for request in prepared.requests]
        if constraints := [request.constraint for request in requests if request.constraint]:
            self._share_vocabulary(with_table=any(constraint.source for constraint in constraints))
        self._send(link.Add.pack(requests))
        return call

    def cancel(self, call: Submission) -> None:
        """What still runs ends with the reason `abort`."""
        if request_ids := [request_id for reply in call.replies for request_id in self._output_processor.abort(reply)]:
            self._send(link.Abort(request_ids))

    def reset_prefix_cache(self) -> None:
        self.attach()
        self._send(link.ResetPrefixCache())

    def attach(self) -> None:
        """Have the running loop read the engine's reports and watch over it. Raises if the engine has ended."""
        if self.ended:
            raise EngineError(self.ended)
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop and self._loop.is_running():
            raise EngineError("This engine is in use by another event loop. Make every call from that one.")
        self._detach()
        self._loop = loop
        # The loop holds the client weakly, so that dropping it ends the process.
        loop.add_reader(self._process.descriptor, _weakly(self._read))
        self._detach = weakref.finalize(self, _remove_reader, loop, self._process.descriptor)
        loop.call_soon(_weakly(self._watch), loop)

    def check_health(self) -> None:
        """Raises if the engine has ended, even if the loop has not yet had a turn to notice."""
        self.attach()
        self._inspect()
        if self.ended:
            raise EngineError(self.ended)

    def close(self, reason: str = "The engine has been shut down.") -> None:
        """Open requests fail with this reason, and the process is gone on return."""
        if not self.ended:
            self.ended = reason
            self._detach()
            self._process.close()
            self.input_processor.close()
            if not (self._loop and self._loop.is_closed()):
                self._output_processor.fail_all(reason)

    def _load_tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer.load(self.config)
        except ValueError:
            ModelFiles(self.config)  # a misspelt model has no tokenizer either, and this says so better
            raise

    def _share_vocabulary(self, with_table: bool) -> None:
        if self._vocabulary is None or (with_table and not self._vocabulary.table):
            self._vocabulary = link.UseVocabulary(
                self.input_processor.token_table() if with_table else [], self.input_processor.eos_ids
            )
            self._send(self._vocabulary)

    def _send(self, command: link.Command) -> None:
        if not self.ended:
            self._process.send(command)
            self._sent += 1
            self._silent_since = self._silent_since or time.monotonic()

    def _read(self) -> None:
        for _ in range(REPORTS_AT_ONCE):
            event = None if self.ended else self._process.receive()
            if isinstance(event, link.StepReport):
                self._take(event)
            elif isinstance(event, link.Stopped):
                self._fail(event.reason)
            else:
                return
        asyncio.get_running_loop().call_soon(self._read)

    def _take(self, report: link.StepReport) -> None:
        self.stats = report.stats
        self._silent_since = time.monotonic() if report.busy or report.obeyed < self._sent else None
        if self.on_report:
            self.on_report(report)
        if unwanted := self._output_processor.read(report.progress):
            self._send(link.Abort(unwanted))

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.ended or loop is not self._loop:
            return
        loop.call_later(WATCH_SECONDS, _weakly(self._watch), loop)
        self._inspect()

    def _inspect(self) -> None:
        death = self._process.cause_of_death()
        self._read()  # its last word says more, and a loop that was blocked has not yet seen the reports
        if death:
            self._fail(death)
        elif self._silent_since and time.monotonic() - self._silent_since > self._step_timeout:
            self._fail(f"A step has not ended within {self._step_timeout:g} s (step_timeout), so the engine is stuck.")

    def _fail(self, reason: str) -> None:
        if not self.ended:
            logger.error("%s", reason)
            self.close(reason)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if alive := reference():
            alive(*arguments)

    return call


def _remove_reader(loop: asyncio.AbstractEventLoop, descriptor: int) -> None:
    if not loop.is_closed():
        loop.remove_reader(descriptor)
