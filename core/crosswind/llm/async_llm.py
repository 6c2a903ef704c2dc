"""`AsyncLLM`: a model in a process of its own, for asyncio programs."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineStats
from crosswind.errors import InputError, without_traceback
from crosswind.inputs import PromptType
from crosswind.llm.arguments import with_prompt_adapter, with_tokenization
from crosswind.llm.base_llm import to_pooling_params
from crosswind.llm.commands import ResetPrefixCache
from crosswind.llm.engine_client import STEP_TIMEOUT, EngineClient, Submission
from crosswind.llm.engine_plan import DataParallel
from crosswind.llm.training import AsyncTrainingMethods
from crosswind.llm.with_images import has_images
from crosswind.lora.request import LoRARequest
from crosswind.outputs import EmbeddingRequestOutput, RequestOutput
from crosswind.pooling_params import PoolingParams
from crosswind.prompt_adapter import PromptAdapterRequest
from crosswind.sampling_params import BeamSearchParams, SamplingParams, from_beam_params
from crosswind.text.reply import Reply

T = TypeVar("T")


class _OpenRequest:
    submission: Submission | None = None  # until its prompt has been read


class AsyncLLM(AsyncTrainingMethods):
    """Takes `LLM`'s options, and blocks until the model is loaded. One event loop at a time may use it.

    `shutdown()`, `with` and `del` each end the engine's process. So does a step that outlasts `step_timeout` seconds.
    With `data_parallel_size`, requests are spread over that many replicas, and one that fails is restarted.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        step_timeout: float = STEP_TIMEOUT,
        data_parallel_size: int | None = None,
        data_parallel_backend: Literal["mp", "ray"] | None = None,
        **options: Any,
    ) -> None:
        replicas = DataParallel(1 if data_parallel_size is None else data_parallel_size, data_parallel_backend or "mp")
        config = EngineConfig.from_options(model=model, **options)
        super().__init__(EngineClient(config, step_timeout=step_timeout, data_parallel=replicas))
        # Checking a grammar or reading an image may take seconds, which other requests must not queue behind.
        self._slow_threads = ThreadPoolExecutor(thread_name_prefix="crosswind-slow-prompts")
        self._requests: dict[str, _OpenRequest] = {}

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_adapter_request: PromptAdapterRequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as they come, in the form that `sampling_params.output_kind` names. Leaving early aborts the request.

        A caller that falls behind gets all that it missed in one output.
        """
        prompts = with_prompt_adapter([prompt], prompt_adapter_request)
        (given,), (params,) = with_tokenization(prompts, [self._sampling_params(sampling_params)], tokenization_kwargs)
        return self._run(given, params, request_id, priority, lora_request, Reply.take)

    def beam_search(
        self,
        prompt: PromptType,
        request_id: str | None,
        params: BeamSearchParams,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """One output, whose choices are the beams, best first."""
        return self.generate(prompt, from_beam_params(params), request_id, lora_request=lora_request)

    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[EmbeddingRequestOutput, None]:
        """One output, with the vector that `LLM.encode` gives. It raises `EngineError` if the request is aborted."""
        params = to_pooling_params(truncate_prompt_tokens, pooling_params)
        (given,), (params,) = with_tokenization([prompt], [params], tokenization_kwargs)
        return self._run(given, params, request_id, priority, lora_request, Reply.take_embedding)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its last output has the reason `abort`, and its id is free at once. An id that is not running is ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if (request := self._requests.pop(name, None)) and request.submission:
                self._client.cancel(request.submission)

    async def reset_prefix_cache(self) -> bool:
        """Requests made from now on find nothing that was cached before."""
        await self._client.call(ResetPrefixCache())
        return True

    async def check_health(self) -> None:
        """Raises `EngineError` if the engine has ended, or if no replica is up."""
        await self._client.check_health()

    def stats(self) -> EngineStats:
        """The queues and the cache after the last step, and totals since the start."""
        return self._client.stats

    def shutdown(self) -> None:
        """End the engine's process. Requests that are still running raise `EngineError`."""
        self._client.close()
        self._slow_threads.shutdown(wait=False)

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def _run(
        self, prompt: Any, params: Any, request_id: Any, priority: int, lora_request: Any, take: Callable[[Reply], T]
    ) -> AsyncGenerator[T, None]:
        name = uuid.uuid4().hex if request_id is None else request_id
        if not isinstance(name, str):
            raise InputError(f"request_id must be a string, not {name!r:.80}.", "request_id")
        if name in self._requests:
            raise InputError(f"A request with the id {name!r} is still running.", "request_id")
        self._client.attach()
        self._requests[name] = request = _OpenRequest()
        try:
            has_grammar = isinstance(params, SamplingParams) and (params.structured_outputs or params.guided_decoding)
            threads = self._slow_threads if has_grammar or has_images(prompt) else None
            prepared_prompts = self._client.input_processor.read([prompt], [params], [priority], [lora_request])
            prepared = await asyncio.get_running_loop().run_in_executor(threads, prepared_prompts.__next__)
            if isinstance(prepared, InputError):
                raise without_traceback(prepared)
            prepared.request_id = name
            request.submission = submission = Submission(prepared.params.output_kind)
            self._client.submit(submission, [prepared])
            if self._requests.get(name) is not request:  # it was aborted while its prompt was read
                self._client.cancel(submission)
            while submission.unfinished:
                (reply,) = await submission.updated_replies()
                if reply.finished:
                    self._release(name, request)  # callers often stop at the last output, and then reuse the id
                yield take(reply)
        finally:
            self._release(name, request)

    def _release(self, name: str, request: _OpenRequest) -> None:
        if self._requests.get(name) is request:  # the id may already belong to a later request
            del self._requests[name]
        if request.submission and request.submission.unfinished:
            self._client.cancel(request.submission)


AsyncLLMEngine = AsyncLLM
"""Its older name in vLLM."""
