"""Embedding, scoring, reranking, classifying and pooling: from a request to prompts, and from their outputs to JSON."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from crosswind.checks import whole_number
from crosswind.entrypoints.openai.json_parts import json_parts
from crosswind.entrypoints.openai.pooling_protocol import (
    ClassifyRequest,
    PairRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from crosswind.entrypoints.openai.preprocessor import Preprocessor, renaming_fields
from crosswind.entrypoints.openai.protocol import EmbeddingRequest
from crosswind.entrypoints.openai.response_builder import Json, ResponseBuilder
from crosswind.errors import InputError
from crosswind.outputs import EmbeddingRequestOutput
from crosswind.pooling_params import PoolingParams
from crosswind.text.chat import render_chat
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.scorer import ScoreOptions, Scorer, check_pairs, read_scores

QUERY_FIELDS = ("queries", "query", "text_1", "data_1")
DOCUMENT_FIELDS = ("documents", "items", "text_2", "data_2")


def prepare_embeddings(preprocessor: Preprocessor, body: EmbeddingRequest) -> list[PreparedPrompt]:
    if preprocessor.info.pooling is None:
        message = "This model is served to generate, and gives no embeddings. Serve it with --runner pooling."
        raise InputError(message, "model")
    _check_encoding(body)
    params = PoolingParams(dimensions=body.dimensions, truncate_prompt_tokens=body.truncate_prompt_tokens)
    with renaming_fields({"prompt": "input"}):
        prompts = preprocessor.split_prompts(body.input, "input")
        return preprocessor.prepare_prompts(body, prompts, len(prompts), params)


def prepare_pairs(preprocessor: Preprocessor, body: ScoreRequest | RerankRequest) -> list[PreparedPrompt]:
    (_, queries), (name, documents) = _texts(body, QUERY_FIELDS), _texts(body, DOCUMENT_FIELDS)
    preprocessor.check_limit(name, "documents", len(documents), "max_prompts")
    check_pairs(queries, documents, name)
    if isinstance(body, RerankRequest):
        whole_number("top_n", body.top_n, 0)
    if not body.add_special_tokens:
        raise InputError("A pair always gets its special tokens. Leave add_special_tokens out.", "add_special_tokens")
    with renaming_fields({"prompt": name}):
        scorer = Scorer(preprocessor.tokenizer, preprocessor.info, _score_options(preprocessor, body))
        count = scorer.num_prompts(queries, documents)
        return preprocessor.prepare_prompts(body, scorer.prompts(queries, documents), count, scorer.params)


def prepare_classification(preprocessor: Preprocessor, body: ClassifyRequest) -> list[PreparedPrompt]:
    return _prepare_inputs(preprocessor, body, "classify", None)


def prepare_pooling(preprocessor: Preprocessor, body: PoolingRequest) -> list[PreparedPrompt]:
    _check_encoding(body)
    task = body.task or ("classify" if preprocessor.info.classifier else "embed")
    return _prepare_inputs(preprocessor, body, task, body.dimensions)


def _check_encoding(body: EmbeddingRequest | PoolingRequest) -> None:
    for name, is_set in (("embed_dtype", body.embed_dtype != "float32"), ("endianness", body.endianness == "big")):
        if is_set and body.encoding_format != "base64":
            raise InputError(f'{name} has no effect unless encoding_format is "base64".', name)


def _score_options(preprocessor: Preprocessor, body: PairRequest) -> ScoreOptions:
    """The server's template is not for an embedding model, and its default variables may be meant for conversations."""
    template = preprocessor.settings.chat_template if preprocessor.info.classifier else None
    defaults = preprocessor.settings.default_chat_template_kwargs if template else None
    instruction = {"instruction": body.instruction} if body.instruction else {}
    return ScoreOptions(
        PoolingParams(truncate_prompt_tokens=body.truncate_prompt_tokens, use_activation=body.use_activation),
        whole_number("max_tokens_per_query", body.max_tokens_per_query, 0) or None,
        whole_number("max_tokens_per_doc", body.max_tokens_per_doc, 0) or None,
        body.truncation_side,
        template,
        {**(defaults or {}), **(body.chat_template_kwargs or {}), **instruction},
    )


def _texts(body: PairRequest, names: tuple[str, ...]) -> tuple[str, list[str]]:
    """The one of these fields that the request has, and its texts."""
    name, *others = [name for name in names if getattr(body, name, None) is not None] or [""]
    if not name:
        raise InputError(f"The request needs {names[0]}: a text, or a list of texts.", names[0])
    if others:
        raise InputError(f"{others[0]} is another name for {name}. Give only one of them.", others[0])
    listed = given if isinstance(given := getattr(body, name), list) else [given]
    texts: list[Any] = [each.get("text") if isinstance(each, dict) and len(each) == 1 else each for each in listed]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'Crosswind scores only text. In {name}, give each as a string, or as {{"text": ...}}.', name)
    return name, texts


def _prepare_inputs(
    preprocessor: Preprocessor, body: ClassifyRequest, task: Any, dimensions: int | None
) -> list[PreparedPrompt]:
    if (body.input is None) == (body.messages is None):
        raise InputError("Give either input or messages.", "input")
    truncate, settings = body.truncate_prompt_tokens, preprocessor.settings
    params = PoolingParams(
        task=task, dimensions=dimensions, truncate_prompt_tokens=truncate, use_activation=body.use_activation
    )
    if body.add_special_tokens is None:
        body.add_special_tokens = body.messages is None
    if body.messages is None:
        for name in ("add_generation_prompt", "continue_final_message", "chat_template_kwargs"):
            if getattr(body, name):
                raise InputError(f"{name} is for messages, and has no effect on input. Leave it out.", name)
        prompts = preprocessor.split_prompts(body.input, "input")
    else:
        preprocessor.check_limit("messages", "messages", len(body.messages), "max_messages")
        prompt = render_chat(
            preprocessor.tokenizer,
            body.messages,
            chat_template=settings.chat_template,
            chat_template_content_format=settings.chat_template_content_format,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs={**(settings.default_chat_template_kwargs or {}), **(body.chat_template_kwargs or {})},
        )
        prompts = [prompt]
    with renaming_fields({"prompt": "input" if body.messages is None else "messages"}):
        return preprocessor.prepare_prompts(body, prompts, len(prompts), params)


def _encoded_vectors(
    body: EmbeddingRequest | PoolingRequest, outputs: Iterable[EmbeddingRequestOutput]
) -> Iterator[object]:
    vectors = (output.outputs.embedding for output in outputs)
    if body.encoding_format == "float":
        return vectors
    dtype = np.dtype(body.embed_dtype).newbyteorder(body.endianness)
    return (np.array(vector, dtype).tobytes() for vector in vectors)  # msgspec writes bytes as base64


class _ListResponseBuilder(ResponseBuilder):
    def _list_parts(self, entries: Iterable[Json]) -> Iterator[bytes]:
        data = ({"index": index} | entry for index, entry in enumerate(entries))
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": 0, "total_tokens": self.prompt_tokens}
        return json_parts(self._header | {"data": data, "usage": usage})


class EmbeddingResponseBuilder(_ListResponseBuilder):
    id_prefix = "embd"
    _body: EmbeddingRequest

    def response_parts(self, outputs: Iterable[EmbeddingRequestOutput]) -> Iterator[bytes]:
        vectors = _encoded_vectors(self._body, outputs)
        return self._list_parts({"object": "embedding", "embedding": vector} for vector in vectors)


class ScoreResponseBuilder(_ListResponseBuilder):
    id_prefix = "score"
    _body: PairRequest

    def response_parts(self, outputs: Iterable[EmbeddingRequestOutput]) -> Iterator[bytes]:
        _, documents = _texts(self._body, DOCUMENT_FIELDS)
        scores = []
        for output in read_scores(outputs, len(self.prepared_prompts) - len(documents)):
            scores.append(output.outputs.score)
            yield b""  # thousands of cosines take too long for one turn of the event loop
        yield from self._score_parts(scores, documents)

    def _score_parts(self, scores: list[float], documents: list[str]) -> Iterator[bytes]:
        return self._list_parts({"object": "score", "score": score} for score in scores)


class RerankResponseBuilder(ScoreResponseBuilder):
    id_prefix = "rerank"
    _body: RerankRequest

    def _score_parts(self, scores: list[float], documents: list[str]) -> Iterator[bytes]:
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._body.top_n or None]
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": documents[index]}} if self._body.return_documents else {})
            for index in best_first
        )
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return json_parts({"id": self.id, "model": self._header["model"], "usage": usage, "results": results})


class ClassifyResponseBuilder(_ListResponseBuilder):
    id_prefix = "classify"

    def response_parts(self, outputs: Iterable[EmbeddingRequestOutput]) -> Iterator[bytes]:
        labels = self.prepared_prompts[0].labels
        return self._list_parts(
            {"label": labels[probs.index(max(probs))], "probs": probs, "num_classes": len(probs)}
            for probs in (output.outputs.embedding for output in outputs)
        )


class PoolingResponseBuilder(_ListResponseBuilder):
    id_prefix = "pool"
    _body: PoolingRequest

    def response_parts(self, outputs: Iterable[EmbeddingRequestOutput]) -> Iterator[bytes]:
        return self._list_parts({"object": "pooling", "data": each} for each in _encoded_vectors(self._body, outputs))
