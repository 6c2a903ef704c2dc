"""`LLM`: a model in this process, for scripts and notebooks."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, overload

from crosswind.beam_search import BeamSearchOutput, BeamSearchSequence
from crosswind.config import EngineConfig
from crosswind.engine.startup import Launch, prepare
from crosswind.errors import EngineError, InputError, detached
from crosswind.inputs import PromptType
from crosswind.llm.arguments import each_of, is_conversation, listed, one_each
from crosswind.llm.front_end import for_pooling
from crosswind.llm.in_order import Outcome, Piece, in_order
from crosswind.llm.in_process import InProcess
from crosswind.lora.request import LoRARequest
from crosswind.outputs import CompletionOutput, EmbeddingRequestOutput, RequestOutput
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams, for_beams
from crosswind.text.chat import Message, render_chat
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.prompts import Prompt

Prompts = PromptType | Iterable[PromptType] | None
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
ShowProgress = bool | Callable[..., Any]

PIECE = 16
"""Prompts that `generate_iter` reads in one go. The engine's thread cannot have the GIL meanwhile."""


class LLM(InProcess):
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
        use_tqdm: ShowProgress = True,
        *,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: Adapters = None,
        return_exceptions: bool = False,
    ) -> Sequence[Outcome]:
        """Complete one prompt or many, under one `SamplingParams` and adapter or one each. The outputs are in order.

        A bad prompt raises `InputError` before anything runs. One that fails later raises `EngineError` once the
        others have finished. With `return_exceptions`, either error takes that prompt's place in the list instead.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise InputError("Pass either prompts or prompt_token_ids.", "prompt")
        given = listed(prompt_token_ids if prompts is None else prompts)
        return self._run(
            self._prepare_prompts(given, sampling_params, priority, lora_request), use_tqdm, return_exceptions
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: ShowProgress = True,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",  # content always reaches the template as a string
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: Adapters = None,
        return_exceptions: bool = False,
        **unknown: Any,  # refused, with the advice that a template's variables go in `chat_template_kwargs`
    ) -> list[Any]:
        """`generate` for one conversation or many."""
        template_options = unknown | {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        many = isinstance(messages, list | tuple) and any(isinstance(item, list | tuple) for item in messages[:1])
        prompts = [self._render(each, template_options) for each in (messages if many else [messages])]
        return self._run(
            self._prepare_prompts(prompts, sampling_params, priority, lora_request), use_tqdm, return_exceptions
        )

    def generate_iter(
        self,
        prompts: Iterable[PromptType | Sequence[Message]],
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Iterable[LoRARequest | None] | None = None,
        **template_options: Any,
    ) -> Generator[Outcome, None, None]:
        """For each prompt or conversation, in order, its output or its own error. Memory is bounded, however many.

        The iterables are read lazily, some way ahead. Dropping the iterator aborts what still runs.
        `template_options`, here and in `stream`, are the keywords of `chat` that concern the template.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("generate_iter takes an iterable of prompts. Put a single one in a list.", "prompt")
        self._engine.check_open()
        params = each_of("sampling_params", self._for_sampling(sampling_params))
        rows = zip(prompts, params, each_of("lora_request", lora_request), strict=False)
        return in_order(self._engine, self._read_lazily(rows, template_options))

    def stream(
        self,
        prompt: PromptType | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **template_options: Any,
    ) -> Generator[str, None, None]:
        """The text for one prompt or conversation, as it is produced. Dropping the iterator aborts the request."""
        is_chat = is_conversation(prompt)
        if template_options and not is_chat:
            raise InputError(f"{next(iter(template_options))} applies only to a list of messages.")
        given = self._render(prompt, template_options) if is_chat else prompt
        (prepared,) = self._prepare_prompts([given], sampling_params, None, lora_request)
        if isinstance(prepared, InputError):
            raise detached(prepared)
        if prepared.params.n > 1 or not (prepared.params.detokenize and self._tokenizer):
            raise InputError("stream gives one text, so it needs a tokenizer, n=1 and detokenize=True.")
        return self._pieces(prepared)

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: ShowProgress = False,
        concurrency_limit: int | None = None,  # the scheduler runs as many searches as fit
    ) -> list[BeamSearchOutput]:
        """For each prompt, its `params.beam_width` best continuations."""
        outputs = self._run(
            self._prepare_prompts(listed(prompts), for_beams(params), None, lora_request), use_tqdm, False
        )
        return [
            BeamSearchOutput([self._beam(output, choice, params) for choice in output.outputs]) for output in outputs
        ]

    def embed(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        use_tqdm: ShowProgress = True,
        *,
        truncate_prompt_tokens: int | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: Adapters = None,
        return_exceptions: bool = False,
        pooling_task: Literal["embed"] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, in order. Errors are as for `generate`."""
        if pooling_task not in (None, "embed"):
            raise InputError(f"Crosswind does not support pooling_task={pooling_task!r:.80}.", "pooling_task")
        given = listed(prompts)
        params = one_each("pooling_params", pooling_params, given, lambda p: for_pooling(p, truncate_prompt_tokens))
        return self._run(self._read(given, params, priority, lora_request), use_tqdm, return_exceptions)

    encode = embed

    def _prepare_prompts(
        self, prompts: list[Any], params: Params, priority: Any, adapters: Any
    ) -> Iterable[PreparedPrompt | InputError]:
        return self._read(prompts, one_each("sampling_params", params, prompts, self._for_sampling), priority, adapters)

    def _beam(self, output: RequestOutput, choice: CompletionOutput, params: BeamSearchParams) -> BeamSearchSequence:
        tokens = output.prompt_token_ids + choice.token_ids
        hides_stop = choice.finish_reason == "stop" and not params.include_stop_str_in_output
        text = self._tokenizer.decode(tokens[:-1] if hides_stop else tokens) if self._tokenizer else None
        return BeamSearchSequence(
            tokens, choice.logprobs or [], choice.cumulative_logprob, text, choice.finish_reason, choice.stop_reason
        )

    def _render(self, messages: Any, template_options: dict[str, Any]) -> Prompt | InputError:
        try:
            return render_chat(self._tokenizer, messages, **template_options)
        except InputError as error:
            return detached(error)

    def _read_lazily(self, rows: Iterator[tuple[Any, Any, Any]], template_options: dict[str, Any]) -> Iterator[Piece]:
        while True:
            prompts, params, adapters = [], [], []
            try:
                for prompt, each, adapter in itertools.islice(rows, PIECE):
                    prompts.append(self._render(prompt, template_options) if is_conversation(prompt) else prompt)
                    params.append(each)
                    adapters.append(adapter)
            except Exception:
                yield self._input_processor.read(
                    prompts, params, None, adapters
                )  # what came before the failure still runs
                raise
            if not prompts:
                return
            yield self._input_processor.read(prompts, params, None, adapters)

    def _pieces(self, prepared: PreparedPrompt) -> Generator[str, None, None]:
        with closing(self._engine.run([prepared], RequestOutputKind.DELTA)) as results:
            for _, output in results:
                if isinstance(output, EngineError):
                    raise EngineError(str(output))
                if text := output.outputs[0].text:
                    yield text


class LaunchedLLM(LLM):
    """For Crosswind's own commands, which call `prepare` themselves and may make their own jobs. Not public."""

    def __init__(self, launch: Launch) -> None:
        self._start(launch)
        self.config = launch.setup.config
        self.tokenizer = self._tokenizer
        self.input_processor = self._input_processor

    def run_in_order(self, pieces: Iterator[Piece]) -> Generator[Outcome, None, None]:
        """`generate_iter` for jobs from `input_processor`."""
        return in_order(self._engine, pieces)
