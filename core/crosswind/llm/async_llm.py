"""`AsyncLLM`: a model in a process of its own, for asyncio programs."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterable
from types import SimpleNamespace
from typing import Any

from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineStats
from crosswind.errors import InputError
from crosswind.inputs import PromptType
from crosswind.llm.engine_client import STEP_TIMEOUT, Call, EngineClient
from crosswind.outputs import RequestOutput
from crosswind.sampling_params import SamplingParams
from crosswind.text.intake import refuse_adapter


class AsyncEngineArgs(SimpleNamespace):
    """vLLM's holder of options, for `AsyncLLM.from_engine_args`. They are checked there."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model=model, **options)


class AsyncLLM:
    """Takes `LLM`'s options, and blocks until the model is loaded. One event loop at a time may use it.

    `shutdown()`, `with` and `del` each end the engine's process. So does a step that outlasts `step_timeout` seconds.
    """

    def __init__(self, model: str | os.PathLike[str], *, step_timeout: float = STEP_TIMEOUT, **options: Any) -> None:
        self.config = EngineConfig.from_options(model=model, **options)
        self._client = EngineClient(self.config, step_timeout=step_timeout)
        self.info = self._client.info
        self._calls: dict[str, Call | None] = {}  # None while the prompt is being read
        self._aborted_early: set[str] = set()

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as they come, in the form that `sampling_params.output_kind` names. Leaving early aborts the request.

        A caller that falls behind gets all that it missed in one output.
        """
        refuse_adapter(lora_request)
        name = uuid.uuid4().hex if request_id is None else request_id
        if not isinstance(name, str):
            raise InputError(f"request_id must be a string, not {name!r:.80}.", "request_id")
        if name in self._calls:
            raise InputError(f"A request with the id {name!r} is still running.", "request_id")
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        self._calls[name] = call = None
        try:
            job = await asyncio.to_thread(next, self._client.intake.read([prompt], [params], [priority]))
            if isinstance(job, InputError):
                raise job.copy()
            job.request_id = name
            self._calls[name] = call = self._client.submit([job], job.params.output_kind)
            if name in self._aborted_early:
                self._client.cancel(call)
            while call.unfinished:
                (reply,) = await call.news()
                if reply.finished:
                    self._forget(name)  # callers often stop at the last output, and may then use the id again
                yield reply.take()
        finally:
            if call is None or call.unfinished:
                self._forget(name)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its last output has the reason `abort`. An id that is not running is passed over."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if call := self._calls.get(name):
                self._client.cancel(call)
            elif name in self._calls:
                self._aborted_early.add(name)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        if self._client.tokenizer is None:
            raise ValueError("There is no tokenizer, because skip_tokenizer_init is set.")
        return self._client.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when none are passed: the values of the model's `generation_config.json`."""
        return SamplingParams(**self._client.intake.model_defaults)

    async def reset_prefix_cache(self) -> bool:
        """Requests made from now on find nothing that was cached before."""
        self._client.reset_prefix_cache()
        return True

    async def check_health(self) -> None:
        """Raises `EngineError` if the engine has ended."""
        self._client.attach()

    def stats(self) -> EngineStats:
        """The queues and the cache after the last step, and totals since the start."""
        return self._client.stats

    def shutdown(self) -> None:
        """End the engine's process. Requests that are still running raise `EngineError`."""
        self._client.close()

    def __enter__(self) -> "AsyncLLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _forget(self, name: str) -> None:
        self._aborted_early.discard(name)
        if call := self._calls.pop(name):
            self._client.cancel(call)


AsyncLLMEngine = AsyncLLM
"""Its older name in vLLM."""
