"""What is particular to a prompt that is embedded or classified, before the engine and after it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from crosswind.engine.messages import EngineInfo
from crosswind.errors import InputError
from crosswind.pooling_params import PoolingParams
from crosswind.text.prompts import Prompt

VectorReader = Callable[[bytes], list[float]]


def check_pooling_params(params: PoolingParams, info: EngineInfo) -> None:
    if params.task == "classify":
        if info.classifier is None:
            raise InputError("This model has no classifier's head, so it cannot classify. Use one that has.", "model")
        if params.dimensions:
            raise InputError("dimensions is for embeddings, and not for a classifier. Leave it out.", "dimensions")
    elif info.pooling is None:
        remedy = "Use an embedding model, or start this one with runner='pooling'"
        raise InputError(f"This model is set up to generate, and cannot embed. {remedy}.", "model")
    elif info.classifier and not info.classifier.embeds:
        raise InputError(
            "This model is a classifier, so ask it to classify or to score. "
            "To embed with the model under its head, start it with runner='pooling'.",
            "model",
        )
    elif params.use_activation is not None:
        message = "use_activation is for a classifier. An embedding's normalisation is the model's own. Leave it out."
        raise InputError(message, "use_activation")
    elif (params.dimensions or 0) > (width := info.pooling.width):
        raise InputError(f"dimensions is {params.dimensions}, but the model gives only {width}.", "dimensions")


class Pooler:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._classifier = info.classifier

    def without_padding(self, token_ids: list[int], params: PoolingParams) -> list[int]:
        """transformers classifies at a decoder's last token that is not padding. Later tokens cannot affect it."""
        if self._classifier and params.task == "classify":
            while len(token_ids) > 1 and token_ids[-1] == self._classifier.padding_id:
                token_ids.pop()
        return token_ids

    def model_input(self, token_ids: list[int], prompt: Prompt) -> list[int]:
        """The ids for the engine. See `ModelRunner.reads_token_types`."""
        if (start := prompt.second_type_start) is None:
            return token_ids
        return token_ids[:start] + list(map(self._second_type_ids.__getitem__, token_ids[start:]))

    def read_vector(self, params: PoolingParams, data: bytes) -> list[float]:
        """What the caller asked for, from the engine's vector."""
        vector, normalised = np.frombuffer(data, np.float32), bool(self._info.pooling and self._info.pooling.normalise)
        if classifier := self._classifier:
            logits, vector, normalised = vector[: len(classifier.labels)], vector[len(classifier.labels) :], True
            if params.task == "classify":
                return (
                    logits if params.use_activation is False else classifier.activate(logits.astype(float))
                ).tolist()
        if params.dimensions:
            vector = vector[: params.dimensions]
            if normalised:
                vector = vector / (np.linalg.norm(vector) or 1)
        return vector.tolist()

    @cached_property
    def _second_type_ids(self) -> list[int]:
        """All prompts share these objects. A new one for each token would take four times the memory."""
        return list(range(self._info.vocab_size, 2 * self._info.vocab_size))
