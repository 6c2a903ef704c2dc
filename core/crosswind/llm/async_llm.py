"""`AsyncLLM`: a model in a process of its own, for asyncio programs."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineStats
from crosswind.errors import InputError, detached
from crosswind.inputs import PromptType
from crosswind.llm.engine_client import STEP_TIMEOUT, EngineClient, Submission
from crosswind.llm.front_end import FrontEnd, for_pooling
from crosswind.lora.request import LoRARequest
from crosswind.outputs import EmbeddingRequestOutput, RequestOutput
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import BeamSearchParams, SamplingParams, for_beams
from crosswind.text.reply import Reply

T = TypeVar("T")


class AsyncEngineArgs(SimpleNamespace):
    """vLLM's holder of options, for `AsyncLLM.from_engine_args`. They are checked there."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model=model, **options)


class AsyncLLM(FrontEnd):
    """Takes `LLM`'s options, and blocks until the model is loaded. One event loop at a time may use it.

    `shutdown()`, `with` and `del` each end the engine's process. So does a step that outlasts `step_timeout` seconds.
    """

    def __init__(self, model: str | os.PathLike[str], *, step_timeout: float = STEP_TIMEOUT, **options: Any) -> None:
        self._client = EngineClient(EngineConfig.from_options(model=model, **options), step_timeout=step_timeout)
        self.info, self._input_processor, self._tokenizer = (
            self._client.info,
            self._client.input_processor,
            self._client.tokenizer,
        )
        # Checking a grammar may take seconds, which other requests must not queue behind.
        self._grammar_threads = ThreadPoolExecutor(thread_name_prefix="crosswind-reader")
        self._calls: dict[str, Submission | None] = {}  # None while the prompt is being read
        self._aborted_early: set[str] = set()

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as they come, in the form that `sampling_params.output_kind` names. Leaving early aborts the request.

        A caller that falls behind gets all that it missed in one output.
        """
        return self._run(prompt, self._for_sampling(sampling_params), request_id, priority, lora_request, Reply.take)

    def beam_search(
        self,
        prompt: PromptType,
        request_id: str | None,
        params: BeamSearchParams,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """One output, whose choices are the beams, best first."""
        return self.generate(prompt, for_beams(params), request_id, lora_request=lora_request)

    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[EmbeddingRequestOutput, None]:
        """One output, with the prompt's embedding. It raises `EngineError` if the request is aborted."""
        params = for_pooling(pooling_params, truncate_prompt_tokens)
        return self._run(prompt, params, request_id, priority, lora_request, Reply.take_embedding)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its last output has the reason `abort`. An id that is not running is passed over."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if call := self._calls.get(name):
                self._client.cancel(call)
            elif name in self._calls:
                self._aborted_early.add(name)

    async def reset_prefix_cache(self) -> bool:
        """Requests made from now on find nothing that was cached before."""
        self._client.reset_prefix_cache()
        return True

    async def check_health(self) -> None:
        """Raises `EngineError` if the engine has ended."""
        self._client.check_health()

    def stats(self) -> EngineStats:
        """The queues and the cache after the last step, and totals since the start."""
        return self._client.stats

    def shutdown(self) -> None:
        """End the engine's process. Requests that are still running raise `EngineError`."""
        self._client.close()
        self._grammar_threads.shutdown(wait=False)

    def __enter__(self) -> "AsyncLLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def _run(
        self, prompt: Any, params: Any, request_id: Any, priority: int, lora_request: Any, take: Callable[[Reply], T]
    ) -> AsyncGenerator[T, None]:
        name = uuid.uuid4().hex if request_id is None else request_id
        if not isinstance(name, str):
            raise InputError(f"request_id must be a string, not {name!r:.80}.", "request_id")
        if name in self._calls:
            raise InputError(f"A request with the id {name!r} is still running.", "request_id")
        self._client.attach()
        self._calls[name] = call = None
        try:
            has_grammar = isinstance(params, SamplingParams) and (params.structured_outputs or params.guided_decoding)
            threads = self._grammar_threads if has_grammar else None
            prepared_prompts = self._input_processor.read([prompt], [params], [priority], [lora_request])
            prepared = await asyncio.get_running_loop().run_in_executor(threads, prepared_prompts.__next__)
            if isinstance(prepared, InputError):
                raise detached(prepared)
            prepared.request_id = name
            self._calls[name] = call = self._client.submit([prepared], prepared.params.output_kind)
            if name in self._aborted_early:
                self._client.cancel(call)
            while call.unfinished:
                (reply,) = await call.news()
                if reply.finished:
                    self._forget(name)  # callers often stop at the last output, and may then use the id again
                yield take(reply)
        finally:
            if call is None or call.unfinished:
                self._forget(name)

    def _forget(self, name: str) -> None:
        self._aborted_early.discard(name)
        if call := self._calls.pop(name):
            self._client.cancel(call)


AsyncLLMEngine = AsyncLLM
"""Its older name in vLLM."""
