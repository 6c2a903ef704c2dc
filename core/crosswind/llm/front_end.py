"""What `LLM` and `AsyncLLM` have in common."""

from typing import Any

from crosswind.engine.messages import EngineInfo
from crosswind.errors import InputError
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import SamplingParams
from crosswind.text.input_processor import InputProcessor
from crosswind.text.tokenizer import Tokenizer


class FrontEnd:
    info: EngineInfo
    """What was decided at start-up."""
    _input_processor: InputProcessor
    _tokenizer: Tokenizer | None

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        if self._tokenizer is None:
            raise ValueError("There is no tokenizer, because skip_tokenizer_init is set.")
        return self._tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when none are passed: the values of the model's `generation_config.json`."""
        return SamplingParams(**self._input_processor.model_defaults)

    def _for_sampling(self, given: Any) -> Any:
        """`InputProcessor` tells generation from pooling by the parameters, so each method passes only its own kind."""
        if isinstance(given, PoolingParams):
            raise InputError("PoolingParams are for embeddings. To generate, pass SamplingParams.", "sampling_params")
        return self.get_default_sampling_params() if given is None else given


def for_pooling(given: Any, truncate_prompt_tokens: int | None) -> PoolingParams:
    if not isinstance(given, PoolingParams | None):
        raise InputError(f"pooling_params must be a PoolingParams, not {given!r:.80}.", "pooling_params")
    params = given or PoolingParams()
    if truncate_prompt_tokens is None:
        return params
    return PoolingParams(dimensions=params.dimensions, truncate_prompt_tokens=truncate_prompt_tokens)
