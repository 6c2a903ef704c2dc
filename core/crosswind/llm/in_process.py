"""The part of `LLM` that owns the engine: it starts it, runs jobs on it, and gives it back."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineStats
from crosswind.engine.startup import Launch
from crosswind.errors import EngineError, InputError
from crosswind.llm.arguments import one_each
from crosswind.llm.engine_thread import EngineThread
from crosswind.llm.front_end import FrontEnd
from crosswind.llm.in_order import Outcome
from crosswind.llm.progress import with_progress
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import InputProcessor, PreparedPrompt
from crosswind.text.tokenizer import Tokenizer

Self = TypeVar("Self", bound="InProcess")

YOUNG_OBJECTS = 20_000


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Raises the garbage collector's threshold for a while, unless the application or another call already has.

    A request is some twenty objects. At Python's usual threshold every few thousand requests set off a walk of the
    whole heap, torch's included, which for short prompts took half of the time spent in Python.
    """
    usual = gc.get_threshold()
    raised = 0 < usual[0] < YOUNG_OBJECTS
    try:
        if raised:
            gc.set_threshold(YOUNG_OBJECTS)
        yield
    finally:
        if raised:
            gc.set_threshold(*usual)


class InProcess(FrontEnd):
    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Running requests go on unharmed, so it always succeeds."""
        self._engine.ask(Engine.reset_prefix_cache)
        return True

    def stats(self) -> EngineStats:
        """The queues and the cache now, and totals since the start."""
        return self._engine.ask(Engine.stats)

    def close(self) -> None:
        """Give back the weights, the cache and the thread. Calls that are still running raise `EngineError`."""
        self._engine.close()
        self._finalizer.detach()
        self._input_processor.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, launch: Launch) -> None:
        config = launch.setup.config
        self._engine = EngineThread(launch)
        del launch  # as for `self`: see `LLM.__init__`
        self._finalizer = weakref.finalize(self, self._engine.close)
        try:
            self._engine.start()
            self._tokenizer = None if config.skip_tokenizer_init else Tokenizer.load(config)  # while the weights load
            self._engine.output_processor.tokenizer = self._tokenizer
            self.info = self._engine.wait_until_ready()
            self._input_processor = InputProcessor(config, self.info, self._tokenizer, in_process=True)
            self._engine.use_vocabulary(self._input_processor.token_table, self._input_processor.eos_ids)
        except BaseException:
            self._finalizer()
            raise
        del self

    def _read(
        self, prompts: list[Any], params: Sequence[Any], priority: Any, lora_request: Any
    ) -> Iterable[PreparedPrompt | InputError]:
        self._engine.check_open()
        priorities = None if priority is None else one_each("priority", priority, prompts)
        return self._input_processor.read(prompts, params, priorities, one_each("lora_request", lora_request, prompts))

    @_collecting_rarely()
    def _run(
        self, read: Iterable[PreparedPrompt | InputError], use_tqdm: bool | Callable[..., Any], return_exceptions: bool
    ) -> list[Any]:
        outcomes: list[Any] = []  # a job keeps its prompt's place until its output takes it
        for prepared in read:
            if isinstance(prepared, InputError) and not return_exceptions:
                raise InputError(f"Prompt {prepared.index}: {prepared}", prepared.param, prepared.index)
            outcomes.append(prepared)
        places = [place for place, prepared in enumerate(outcomes) if isinstance(prepared, PreparedPrompt)]
        prepared_prompts = [outcomes[place] for place in places]
        with closing(self._engine.run(prepared_prompts, RequestOutputKind.FINAL_ONLY, at_once=not use_tqdm)) as results:
            for index, outcome in with_progress(results, len(prepared_prompts), use_tqdm) if use_tqdm else results:
                outcomes[places[index]] = outcome
        if not return_exceptions and any(isinstance(outcome, EngineError) for outcome in outcomes):
            raise _failure(outcomes)
        return outcomes


def _failure(outcomes: list[Outcome]) -> EngineError:
    first, *rest = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, EngineError)]
    others = f" (and {len(rest)} more)" if rest else ""
    error = EngineError(f"Prompt {first}{others} failed: {outcomes[first]}")
    error.outputs = outcomes
    return error
