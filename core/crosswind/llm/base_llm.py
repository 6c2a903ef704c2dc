"""What `LLM` and `AsyncLLM` have in common."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from crosswind.engine.messages import EngineInfo
from crosswind.errors import InputError
from crosswind.llm.base_client import BaseEngineClient
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import SamplingParams

ClientT = TypeVar("ClientT", bound=BaseEngineClient)
Self = TypeVar("Self", bound="BaseLLM[Any]")


class BaseLLM(Generic[ClientT]):
    info: EngineInfo
    """What was decided at start-up."""

    def __init__(self, client: ClientT) -> None:
        self._client = client
        self.info = client.info

    @classmethod
    def from_engine_args(cls: type[Self], engine_args: SimpleNamespace) -> Self:
        return cls(**vars(engine_args))

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        if self._client.tokenizer is None:
            raise ValueError("There is no tokenizer, because skip_tokenizer_init is set.")
        return self._client.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when none are passed: the values of the model's `generation_config.json`."""
        return SamplingParams(**self._client.input_processor.model_defaults)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def _sampling_params(self, given: Any) -> Any:
        """`InputProcessor` would take `PoolingParams` as a request to embed, so they are refused here."""
        if isinstance(given, PoolingParams):
            raise InputError("PoolingParams are for embeddings. To generate, pass SamplingParams.", "sampling_params")
        return self.get_default_sampling_params() if given is None else given


def to_pooling_params(truncate_prompt_tokens: int | None, given: Any, task: Any = None) -> PoolingParams:
    if not isinstance(given, PoolingParams | None):
        raise InputError(f"pooling_params must be a PoolingParams, not {given!r:.80}.", "pooling_params")
    params = given or PoolingParams()
    if task and params.task not in (None, task):
        raise InputError(
            f"The call is to {task}, but pooling_params.task is {params.task!r:.80}. Leave it out.", "task"
        )
    changes = {"truncate_prompt_tokens": truncate_prompt_tokens, "task": task}
    return replace(params, **{name: value for name, value in changes.items() if value is not None})
