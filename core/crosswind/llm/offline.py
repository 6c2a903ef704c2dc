"""`LLM`: a model in this process, for scripts and notebooks."""

import copy
import itertools
import numbers
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, TypeVar, overload

from crosswind.config import EngineConfig
from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineStats
from crosswind.engine.startup import Launch, prepare
from crosswind.errors import EngineError, InputError
from crosswind.inputs import PromptType
from crosswind.llm.engine_thread import EngineThread
from crosswind.llm.in_order import Outcome, Piece, in_order
from crosswind.llm.progress import with_progress
from crosswind.outputs import RequestOutput
from crosswind.sampling_params import RequestOutputKind, SamplingParams
from crosswind.text.chat import Message, render_chat
from crosswind.text.intake import Intake, Job, refuse_adapter
from crosswind.text.prompts import Prompt
from crosswind.text.tokenizer import Tokenizer

Prompts = PromptType | Iterable[PromptType] | None
Params = SamplingParams | Sequence[SamplingParams] | None
Self = TypeVar("Self", bound="LLM")

PIECE = 16
"""Prompts that `generate_iter` reads in one go. The engine's thread cannot have the GIL meanwhile."""


class LLM:
    """A loaded model. The options are the fields of `EngineConfig`, and those that a backend adds.

    Calls from several threads share the engine's batches. `close()`, `with` and `del` each give everything back.
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any) -> None:
        self._start(prepare(EngineConfig.from_options(model=model, tokenizer=tokenizer, **options)))
        del self  # libraries keep errors from their imports, and with them this frame, which must not keep the LLM

    @overload
    def generate(
        self,
        prompts: Prompts = None,
        sampling_params: Params = None,
        *,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self, prompts: Prompts = None, sampling_params: Params = None, *, return_exceptions: bool, **options: Any
    ) -> Sequence[Outcome]: ...

    def generate(  # type: ignore[misc]  # the overloads leave the keywords to this signature
        self,
        prompts: Prompts = None,
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: None = None,
        return_exceptions: bool = False,
    ) -> Sequence[Outcome]:
        """Complete one prompt or many, under one `SamplingParams` or one each. The outputs are in the same order.

        A bad prompt raises `InputError` before anything runs. One that fails later raises `EngineError` once the
        others have finished. With `return_exceptions`, either error takes that prompt's place in the list instead.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise InputError("Pass either prompts or prompt_token_ids.", "prompt")
        refuse_adapter(lora_request)
        listed = _listed(prompt_token_ids if prompts is None else prompts)
        return self._run(self._read(listed, sampling_params, priority), use_tqdm, return_exceptions)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        priority: int | Sequence[int] | None = None,
        lora_request: None = None,
        return_exceptions: bool = False,
        **template_options: Any,
    ) -> list[Any]:
        """`generate` for one conversation or many.

        `template_options` are `chat_template`, `add_generation_prompt`, `continue_final_message`, `tools` and
        `chat_template_kwargs`.
        """
        refuse_adapter(lora_request)
        template_options.pop("chat_template_content_format", None)  # content always reaches the template as a string
        many = isinstance(messages, list | tuple) and any(isinstance(item, list | tuple) for item in messages[:1])
        prompts = [self._render(each, template_options) for each in (messages if many else [messages])]
        return self._run(self._read(prompts, sampling_params, priority), use_tqdm, return_exceptions)

    def generate_iter(
        self,
        prompts: Iterable[PromptType | Sequence[Message]],
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        **template_options: Any,
    ) -> Generator[Outcome, None, None]:
        """For each prompt or conversation, in order, its output or its own error. Memory is bounded, however many.

        Both iterables are read lazily, some way ahead. Dropping the iterator aborts what still runs.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("generate_iter takes an iterable of prompts. Put a single one in a list.", "prompt")
        self._engine.check_open()
        pairs = _paired(prompts, self.get_default_sampling_params() if sampling_params is None else sampling_params)
        return in_order(self._engine, self._read_lazily(pairs, template_options), self._read_ahead)

    def stream(
        self,
        prompt: PromptType | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **template_options: Any,
    ) -> Generator[str, None, None]:
        """The text for one prompt or conversation, as it is produced. Dropping the iterator aborts the request."""
        is_chat = _is_conversation(prompt)
        if template_options and not is_chat:
            raise InputError(f"{next(iter(template_options))} applies only to a list of messages.")
        given = self._render(prompt, template_options) if is_chat else prompt
        (job,) = self._read([given], sampling_params, None)
        if isinstance(job, InputError):
            raise job.copy()
        if job.params.n > 1 or not (job.params.detokenize and self._tokenizer):
            raise InputError("stream gives one text, so it needs a tokenizer, n=1 and detokenize=True.")
        return self._pieces(job)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        if self._tokenizer is None:
            raise ValueError("There is no tokenizer, because skip_tokenizer_init is set.")
        return self._tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when none are passed: the values of the model's `generation_config.json`."""
        return SamplingParams(**self._intake.model_defaults)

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

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, launch: Launch) -> None:
        self.config = config = launch.setup.config
        # As many wait as run, so that even a step that ends every sequence is followed by a full one.
        self._read_ahead = 2 * launch.setup.max_num_seqs
        self._engine = EngineThread(launch)
        del launch  # as for `self`: see `__init__`
        self._finalizer = weakref.finalize(self, self._engine.close)
        try:
            self._engine.start()
            self._tokenizer = None if config.skip_tokenizer_init else Tokenizer.load(config)  # while the weights load
            self._engine.collector.tokenizer = self._tokenizer
            self.info = self._engine.wait_until_ready()
            self._intake = Intake(config, self.info, self._tokenizer)
        except BaseException:
            self.close()
            raise
        del self

    def _render(self, messages: Any, template_options: dict[str, Any]) -> Prompt | InputError:
        try:
            return render_chat(self._tokenizer, messages, **template_options)
        except InputError as error:
            return error.copy()

    def _read(self, prompts: list[Any], params: Params, priority: Any) -> Iterable[Job | InputError]:
        self._engine.check_open()
        each = _one_each("sampling_params", self.get_default_sampling_params() if params is None else params, prompts)
        priorities = None if priority is None else _one_each("priority", priority, prompts)
        return self._intake.read(prompts, each, priorities)

    def _read_lazily(self, pairs: Iterator[tuple[Any, Any]], template_options: dict[str, Any]) -> Iterator[Piece]:
        while True:
            prompts, params = [], []
            try:
                for prompt, each in itertools.islice(pairs, PIECE):
                    prompts.append(self._render(prompt, template_options) if _is_conversation(prompt) else prompt)
                    params.append(each)
            except Exception:
                yield self._intake.read(prompts, params)  # what came before the failure still runs
                raise
            if not prompts:
                return
            yield self._intake.read(prompts, params)

    def _run(
        self, read: Iterable[Job | InputError], use_tqdm: bool | Callable[..., Any], return_exceptions: bool
    ) -> list[Any]:
        outcomes: list[Any] = []  # a job keeps its prompt's place until its output takes it
        for job in read:
            if isinstance(job, InputError) and not return_exceptions:
                raise InputError(f"Prompt {job.index}: {job}", job.param, job.index)
            outcomes.append(job)
        places = [place for place, job in enumerate(outcomes) if isinstance(job, Job)]
        jobs = [outcomes[place] for place in places]
        with closing(self._engine.run(jobs, RequestOutputKind.FINAL_ONLY, at_once=not use_tqdm)) as results:
            for index, outcome in with_progress(results, len(jobs), use_tqdm) if use_tqdm else results:
                outcomes[places[index]] = outcome
        if not return_exceptions and any(isinstance(outcome, EngineError) for outcome in outcomes):
            raise _failure(outcomes)
        return outcomes

    def _pieces(self, job: Job) -> Generator[str, None, None]:
        with closing(self._engine.run([job], RequestOutputKind.DELTA)) as results:
            for _, output in results:
                if isinstance(output, EngineError):
                    raise EngineError(str(output))
                if text := output.outputs[0].text:
                    yield text


class LaunchedLLM(LLM):
    """For Crosswind's own commands, which call `prepare` themselves and may make their own jobs. Not public."""

    def __init__(self, launch: Launch) -> None:
        self._start(launch)
        self.tokenizer = self._tokenizer
        self.intake = self._intake

    def run_in_order(self, pieces: Iterator[Piece]) -> Generator[Outcome, None, None]:
        """`generate_iter` for jobs from `intake`."""
        return in_order(self._engine, pieces, self._read_ahead)


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def _paired(prompts: Iterable[Any], params: Any) -> Iterator[tuple[Any, Any]]:
    """`params` may outlast the prompts, and may yield one object that it keeps changing."""
    each = map(copy.copy, params) if _is_many(params) else itertools.repeat(params)
    for index, prompt in enumerate(prompts):
        try:
            yield prompt, next(each)
        except StopIteration:
            raise InputError(f"sampling_params ran out at prompt {index}.", "sampling_params", index) from None


def _is_many(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | Mapping)


def _listed(prompts: Any) -> list[Any]:
    """One prompt or many, as a list of prompts."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    is_token_ids = items and all(issubclass(kind, numbers.Integral) for kind in set(map(type, items)))
    return [items] if is_token_ids else items


def _one_each(name: str, given: Any, prompts: list[Any]) -> list[Any]:
    if not _is_many(given):
        return [given] * len(prompts)
    values = list(given)
    if len(values) != len(prompts):
        raise InputError(f"There are {len(prompts)} prompts but {len(values)} values of {name}.", name)
    return values


def _failure(outcomes: list[Outcome]) -> EngineError:
    first, *rest = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, EngineError)]
    others = f" (and {len(rest)} more)" if rest else ""
    error = EngineError(f"Prompt {first}{others} failed: {outcomes[first]}")
    error.outputs = outcomes
    return error
