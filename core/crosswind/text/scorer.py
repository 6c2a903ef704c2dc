"""Scores documents for queries: with a cross-encoder, or else by the cosine of their embeddings, as in vLLM."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, Literal

import numpy as np

from crosswind.engine.messages import EngineInfo
from crosswind.errors import InputError
from crosswind.models.classifier import Classifier
from crosswind.outputs import EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from crosswind.pooling_params import PoolingParams
from crosswind.text.pair_encoder import EncodedText, PairEncoder, PairLayout
from crosswind.text.prompts import Prompt
from crosswind.text.score_template import ScoreTemplate
from crosswind.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ScoreOptions:
    params: PoolingParams
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    chat_template: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template."""


class Scorer:
    """`prompts` makes what the engine runs under `params`, and `read_scores` reads the outputs.

    There is one query for all the documents, or one for each.
    """

    def __init__(self, tokenizer: Tokenizer | None, info: EngineInfo, options: ScoreOptions) -> None:
        if info.pooling is None:
            remedy = "Use a reranker or an embedding model. Qwen3-Reranker needs classifier_from_token in hf_overrides"
            raise InputError(f"This model is set up to generate, and cannot score. {remedy}.", "model")
        if tokenizer is None:
            raise InputError("Scoring needs a tokenizer, but skip_tokenizer_init is set.", "model")
        given = options.params
        self._options = options
        self._encoder = PairEncoder(tokenizer, info, given.truncate_prompt_tokens, options.truncation_side)
        self._join: Callable[[EncodedText, EncodedText], Prompt] | None = None
        if info.classifier:
            self._join = self._choose_join(tokenizer, info, info.classifier)
            self.params = PoolingParams(
                task="classify", dimensions=given.dimensions, use_activation=given.use_activation
            )
        elif options.chat_template or options.variables:
            name = "chat_template" if options.chat_template else _variables_name(options.variables)
            raise InputError(f"An embedding model takes texts as they are, with no template. Leave {name} out.", name)
        else:  # in vLLM, use_activation normalises an embedding, which changes no cosine
            self.params = PoolingParams(dimensions=given.dimensions)

    def num_prompts(self, queries: Sequence[str], documents: Sequence[str]) -> int:
        return len(documents) + (0 if self._join else len(queries))

    def prompts(self, queries: Sequence[str], documents: Sequence[str]) -> Iterator[Prompt]:
        """Lazily, so that a caller can stop at its own limit. An embedding model gets a query before its documents."""
        encode, options = self._encoder.encode, self._options
        encoded_queries = encode(queries, options.max_tokens_per_query)
        encoded_queries = repeat(next(encoded_queries)) if len(queries) == 1 else encoded_queries
        pairs = zip(encoded_queries, encode(documents, options.max_tokens_per_doc), strict=False)
        for index, (query, document) in enumerate(pairs):
            try:
                if self._join:
                    yield self._join(query, document)
                else:
                    yield from map(self._encoder.alone, (query, document) if index < len(queries) else (document,))
            except InputError as error:
                prefix = f"Pair {index}: " if len(documents) > 1 else ""
                raise InputError(f"{prefix}{error}", error.param, index) from None

    def _choose_join(
        self, tokenizer: Tokenizer, info: EngineInfo, classifier: Classifier
    ) -> Callable[[EncodedText, EncodedText], Prompt]:
        if (count := len(classifier.labels)) != 1:
            raise InputError(f"This model has {count} labels, and a score needs one. Use classify instead.", "model")
        source, given = self._options.chat_template, self._options.variables
        kind, defaults = classifier.pair_format
        if source or kind == "template":
            template = ScoreTemplate(tokenizer, source or None, given if source else {**defaults, **given})
            self._encoder.check_template(template)
            # vLLM adds special tokens around a template's text. A model's own template writes them itself.
            return partial(self._encoder.as_text, template=template, add_special_tokens=bool(source))
        if given:
            name = _variables_name(given)
            raise InputError(f"{name} needs a template, and there is none (--chat-template). Leave it out.", name)
        if kind == "concatenation":
            return partial(self._encoder.as_text, template=None, add_special_tokens=True)
        layout = PairLayout.of(tokenizer, bool(info.pooling and info.pooling.token_types))
        if layout.second_type_offset is not None and not info.reads_token_types:
            message = f"The {info.device} backend does not support token types, which this model needs for a pair."
            raise InputError(f"{message} Run it on another device.", "model")
        return partial(self._encoder.with_separators, layout=layout)


def check_pairs(queries: Sequence[str], documents: Sequence[str], name: str) -> None:
    """`name` is the caller's for the documents."""
    if not documents or len(queries) not in (1, len(documents)):
        raise InputError(
            f"There are {len(queries)} queries and {len(documents)} documents. "
            "Give at least one document, and either one query for all of them or one for each.",
            name,
        )


def read_scores(outputs: Iterable[EmbeddingRequestOutput], embedded_queries: int) -> Iterator[ScoringRequestOutput]:
    """One for each document, from the outputs of `Scorer.prompts`. With a cross-encoder, no query is embedded."""
    remaining = iter(outputs)
    for index, output in enumerate(remaining):
        if index < embedded_queries:
            query, output = output, next(remaining)
        if embedded_queries:
            yield _cosine(query, output)
        else:
            score = ScoringOutput(output.outputs.embedding[0])
            yield ScoringRequestOutput(output.request_id, score, output.prompt_token_ids, output.num_cached_tokens)


def _variables_name(variables: Mapping[str, Any]) -> str:
    return "instruction" if "instruction" in variables else "chat_template_kwargs"


def _cosine(query: EmbeddingRequestOutput, document: EmbeddingRequestOutput) -> ScoringRequestOutput:
    first, second = np.array(query.outputs.embedding), np.array(document.outputs.embedding)
    return ScoringRequestOutput(
        f"{query.request_id}_{document.request_id}",
        ScoringOutput(float((first * second).sum() / (np.linalg.norm(first) * np.linalg.norm(second) or 1))),
        query.prompt_token_ids + document.prompt_token_ids,
        query.num_cached_tokens + document.num_cached_tokens,
    )
