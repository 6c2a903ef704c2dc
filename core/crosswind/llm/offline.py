"""`LLM`: a model in this process, for scripts and notebooks."""

import gc
import itertools
import os
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Literal, overload

from crosswind.beam_search import BeamSearchOutput, BeamSearchSequence
from crosswind.config import EngineConfig
from crosswind.distributed.ray_caller import fit_to_caller
from crosswind.engine.messages import EngineStats
from crosswind.engine.startup import Launch, prepare
from crosswind.errors import EngineError, InputError, without_traceback
from crosswind.inputs import PromptType
from crosswind.llm.arguments import (
    Adapters,
    PromptAdapters,
    Prompts,
    as_prompt_list,
    is_conversation,
    iter_per_prompt,
    per_prompt,
    with_prompt_adapter,
    with_tokenization,
)
from crosswind.llm.base_llm import BaseLLM
from crosswind.llm.commands import GetStats, ResetPrefixCache
from crosswind.llm.engine_thread import EngineThread
from crosswind.llm.in_order import OutputOrError, PromptGroup, run_in_order
from crosswind.llm.pooling_llm import PoolingLLM
from crosswind.llm.progress import ShowProgress, with_progress
from crosswind.llm.training import TrainingMethods
from crosswind.llm.with_images import PromptsWithImages, has_images, prompt_error
from crosswind.lora.request import LoRARequest
from crosswind.outputs import CompletionOutput, RequestOutput
from crosswind.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams, from_beam_params
from crosswind.text.chat import render_chat
from crosswind.text.conversation import Message
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.prompts import Prompt

Params = SamplingParams | Sequence[SamplingParams] | None

PROMPTS_PER_READ = 16
"""Prompts that `generate_iter` reads at a time. Meanwhile the engine's thread waits for the GIL."""

GC_THRESHOLD = 20_000


@contextmanager
def _raised_gc_threshold() -> Iterator[None]:
    """Raises the garbage collector's threshold for a while, unless the application or another call already has.

    At Python's usual threshold, the outputs that a call keeps set off full collections, and each walks all of torch.
    Making fewer objects is not enough: with many short prompts, the outputs alone do that (benchmarks/gc_threshold.py).
    """
    usual = gc.get_threshold()
    raised = 0 < usual[0] < GC_THRESHOLD
    try:
        if raised:
            gc.set_threshold(GC_THRESHOLD)
        yield
    finally:
        if raised:
            gc.set_threshold(*usual)


class LLM(PoolingLLM, TrainingMethods):
    """A loaded model. The options are the fields of `EngineConfig`, and those that a backend adds.

    Calls from several threads share the engine's batches. `close()`, `with` and `del` each free the model.
    """

    def __init__(self, model: str | os.PathLike[str], tokenizer: str | None = None, **options: Any) -> None:
        config = EngineConfig.from_options(model=model, tokenizer=tokenizer, **options)
        super().__init__(EngineThread(prepare(fit_to_caller(config))))
        weakref.finalize(self, self._client.close)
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
    ) -> Sequence[OutputOrError]: ...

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
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_adapter_request: PromptAdapters = None,
    ) -> Sequence[OutputOrError]:
        """Complete one prompt or many, under one `SamplingParams` and adapter or one each. The outputs are in order.

        A bad prompt raises `InputError` before anything runs. One that fails later raises `EngineError` once the
        others have finished. With `return_exceptions`, either error takes that prompt's place in the list instead.
        Images are read while the engine runs, so a damaged one raises only when its turn comes.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise InputError("Pass either prompts or prompt_token_ids.", "prompt")
        given = as_prompt_list(prompt_token_ids if prompts is None else prompts)
        given = with_prompt_adapter(given, prompt_adapter_request)
        prepared = self._prepare_prompts(given, sampling_params, priority, lora_request, tokenization_kwargs)
        return self._run(prepared, use_tqdm, return_exceptions)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: ShowProgress = True,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
        lora_request: Adapters = None,
        return_exceptions: bool = False,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        prompt_adapter_request: PromptAdapters = None,
        **unknown: Any,  # refused, with the advice that a template's variables go in `chat_template_kwargs`
    ) -> list[Any]:
        """`generate` for one conversation or many."""
        template_options = unknown | {
            "chat_template": chat_template,
            "chat_template_content_format": chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        many = isinstance(messages, list | tuple) and any(isinstance(item, list | tuple) for item in messages[:1])
        prompts = [self._render(each, template_options) for each in (messages if many else [messages])]
        prompts = with_prompt_adapter(prompts, prompt_adapter_request)
        prepared = self._prepare_prompts(prompts, sampling_params, priority, lora_request, tokenization_kwargs)
        return self._run(prepared, use_tqdm, return_exceptions)

    def generate_iter(
        self,
        prompts: Iterable[PromptType | Sequence[Message]],
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Iterable[LoRARequest | None] | None = None,
        **template_options: Any,
    ) -> Generator[OutputOrError, None, None]:
        """For each prompt or conversation, in order, its output or its own error. Memory is bounded, however many.

        The iterables are read lazily, some way ahead. Dropping the iterator aborts what still runs.
        `template_options`, here and in `stream`, are the keywords of `chat` that concern the template.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("generate_iter takes an iterable of prompts. Put a single one in a list.", "prompt")
        self._client.check_open()
        params = iter_per_prompt("sampling_params", self._sampling_params(sampling_params))
        rows = zip(prompts, params, iter_per_prompt("lora_request", lora_request), strict=False)
        return run_in_order(self._client, self._read_lazily(rows, template_options))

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
            raise without_traceback(prepared)
        if prepared.params.n > 1 or not (prepared.params.detokenize and self._client.tokenizer):
            raise InputError("stream gives one text, so it needs a tokenizer, n=1 and detokenize=True.")
        return self._stream_text(prepared)

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: ShowProgress = False,
        concurrency_limit: int | None = None,  # the scheduler runs as many searches as fit
    ) -> list[BeamSearchOutput]:
        """For each prompt, its `params.beam_width` best continuations."""
        prepared = self._prepare_prompts(as_prompt_list(prompts), from_beam_params(params), None, lora_request)
        outputs = self._run(prepared, use_tqdm, return_exceptions=False)
        return [
            BeamSearchOutput([self._beam(output, choice, params) for choice in output.outputs]) for output in outputs
        ]

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Running requests go on unharmed, so it always succeeds."""
        self._client.call(ResetPrefixCache())
        return True

    def stats(self) -> EngineStats:
        """The queues and the cache now, and totals since the start."""
        return self._client.call(GetStats())

    def close(self) -> None:
        """Free the weights, the cache and the thread. Calls that are still running raise `EngineError`."""
        self._client.close()

    def _read(self, prompts: list[Any], params: Sequence[Any], priority: Any, lora_request: Any) -> PromptGroup:
        self._client.check_open()
        priorities = None if priority is None else per_prompt("priority", priority, prompts)
        adapters = per_prompt("lora_request", lora_request, prompts)
        if any(map(has_images, prompts)):
            return PromptsWithImages(self._client, prompts, params, priorities, adapters)
        return self._client.input_processor.read(prompts, params, priorities, adapters)

    @_raised_gc_threshold()
    def _run(self, prepared_prompts: PromptGroup, use_tqdm: ShowProgress, return_exceptions: bool) -> list[Any]:
        if isinstance(prepared_prompts, PromptsWithImages):
            results = prepared_prompts.run(use_tqdm, return_exceptions)
        else:
            results = self._run_at_once(prepared_prompts, use_tqdm, return_exceptions)
        if not return_exceptions and any(isinstance(result, EngineError) for result in results):
            raise _error_with_outputs(results)
        return results

    def _run_at_once(self, prepared_prompts: PromptGroup, use_tqdm: ShowProgress, return_exceptions: bool) -> list[Any]:
        results: list[Any] = []  # each prepared prompt is later replaced by its output
        for prepared in prepared_prompts:
            if isinstance(prepared, InputError) and not return_exceptions:
                raise prompt_error(prepared, prepared.index)
            results.append(prepared)
        indices = [index for index, prepared in enumerate(results) if isinstance(prepared, PreparedPrompt)]
        valid = [results[index] for index in indices]
        with closing(self._client.run(valid, RequestOutputKind.FINAL_ONLY, all_at_once=not use_tqdm)) as outputs:
            for index, output in with_progress(outputs, len(valid), use_tqdm) if use_tqdm else outputs:
                results[indices[index]] = output
        return results

    def _prepare_prompts(
        self, prompts: list[Any], params: Params, priority: Any, adapters: Any, tokenization_kwargs: Any = None
    ) -> PromptGroup:
        many = per_prompt("sampling_params", params, prompts, self._sampling_params)
        return self._read(*with_tokenization(prompts, many, tokenization_kwargs), priority, adapters)

    def _beam(self, output: RequestOutput, choice: CompletionOutput, params: BeamSearchParams) -> BeamSearchSequence:
        tokens = output.prompt_token_ids + choice.token_ids
        hides_stop = choice.finish_reason == "stop" and not params.include_stop_str_in_output
        text = self._client.tokenizer.decode(tokens[:-1] if hides_stop else tokens) if self._client.tokenizer else None
        return BeamSearchSequence(
            tokens, choice.logprobs or [], choice.cumulative_logprob, text, choice.finish_reason, choice.stop_reason
        )

    def _render(self, messages: Any, template_options: dict[str, Any]) -> Prompt | InputError:
        try:
            return render_chat(
                self._client.tokenizer, messages, self._client.input_processor.images, **template_options
            )
        except InputError as error:
            return without_traceback(error)

    def _read_lazily(self, rows: Iterator[tuple[Any, ...]], template_options: dict[str, Any]) -> Iterator[PromptGroup]:
        read = self._client.input_processor.read
        while True:
            prompts, params, adapters = [], [], []
            try:
                for prompt, each, adapter in itertools.islice(rows, PROMPTS_PER_READ):
                    prompts.append(self._render(prompt, template_options) if is_conversation(prompt) else prompt)
                    params.append(each)
                    adapters.append(adapter)
            except Exception:
                yield read(prompts, params, None, adapters)  # the prompts before the failure still run
                raise
            if not prompts:
                return
            yield read(prompts, params, None, adapters)

    def _stream_text(self, prepared: PreparedPrompt) -> Generator[str, None, None]:
        with closing(self._client.run([prepared], RequestOutputKind.DELTA)) as results:
            for _, output in results:
                if isinstance(output, EngineError):
                    raise EngineError(str(output))
                if text := output.outputs[0].text:
                    yield text


def _error_with_outputs(results: list[OutputOrError]) -> EngineError:
    first, *rest = [index for index, result in enumerate(results) if isinstance(result, EngineError)]
    others = f" (and {len(rest)} more)" if rest else ""
    error = EngineError(f"Prompt {first}{others} failed: {results[first]}")
    error.outputs = results
    return error


class InternalLLM(LLM):
    """For Crosswind's own commands, which call `prepare` and `input_processor` themselves. Not public."""

    def __init__(self, launch: Launch) -> None:
        BaseLLM.__init__(self, client := EngineThread(launch))
        weakref.finalize(self, client.close)
        self.config, self.tokenizer, self.input_processor = client.config, client.tokenizer, client.input_processor

    def run_in_order(self, groups: Iterator[PromptGroup]) -> Generator[OutputOrError, None, None]:
        """`generate_iter` for prompts that `input_processor` has prepared."""
        return run_in_order(self._client, groups)
