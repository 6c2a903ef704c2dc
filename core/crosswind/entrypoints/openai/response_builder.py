"""Writes a request's outputs as JSON. A whole answer is made as a stream's chunks are, so that the two agree."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np

from crosswind import __version__
from crosswind.entrypoints.openai.logprobs import LogprobWriter, prompt_pieces, text_offsets
from crosswind.entrypoints.openai.protocol import (
    Body,
    CompletionRequest,
    EmbeddingRequest,
    GenerationRequest,
    StreamOptions,
)
from crosswind.entrypoints.openai.settings import Settings
from crosswind.outputs import CompletionOutput, EmbeddingRequestOutput, Logprobs, RequestOutput
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.tokenizer import Tokenizer

Json = dict[str, Any]
FINGERPRINT = f"crosswind-{__version__}"
FEW_EMBEDDINGS = 8
DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)


class ResponseBuilder(ABC):
    """What one request is owed for its jobs."""

    id_prefix: ClassVar[str]

    def __init__(
        self,
        body: Body,
        prepared_prompts: Sequence[PreparedPrompt],
        request_id: str,
        settings: Settings,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.id = f"{self.id_prefix}-{request_id}"
        self.prepared_prompts = prepared_prompts
        self.prompt_tokens = sum(len(prepared.prompt_token_ids) for prepared in prepared_prompts)
        self._body = body
        self._settings = settings
        self._tokenizer = tokenizer
        model = body.lora_name or body.model or settings.served_model_name[0]
        self._head = {"id": self.id, "object": "list", "created": int(time.time()), "model": model}

    @property
    @abstractmethod
    def is_large(self) -> bool:
        """Whether writing it whole would hold up an event loop."""

    @abstractmethod
    def full_response(self, outputs: Iterable[Any]) -> bytes:
        """From the jobs' last outputs, in order."""


class EmbeddingResponseBuilder(ResponseBuilder):
    id_prefix = "embd"
    _body: EmbeddingRequest

    @property
    def is_large(self) -> bool:
        return len(self.prepared_prompts) > FEW_EMBEDDINGS

    def full_response(self, outputs: Iterable[EmbeddingRequestOutput]) -> bytes:
        data = [
            {"index": index, "object": "embedding", "embedding": self._vector(output.outputs.embedding)}
            for index, output in enumerate(outputs)
        ]
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": 0, "total_tokens": self.prompt_tokens}
        return _encode(self._head | {"data": data, "usage": usage})

    def _vector(self, values: list[float]) -> list[float] | bytes:
        """msgspec writes bytes in base64."""
        return np.array(values, "<f4").tobytes() if self._body.encoding_format == "base64" else values


class GenerationResponseBuilder(ResponseBuilder):
    """An output's `place` is that of its prompt in the request."""

    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _body: GenerationRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        body = self._body
        self.streamed = body.stream
        self.completion_tokens = 0
        self._params = self.prepared_prompts[0].params
        self._logprobs = LogprobWriter(self._tokenizer, body.return_tokens_as_token_ids)
        self._cached_tokens = 0
        self._seen: set[int] = set()  # the places that have had an output
        self._prompt_scores: dict[int, list[Logprobs | None]] = {}
        self._begun: set[int] = set()  # the choices that have had a chunk
        options = body.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._continuous_usage = options.include_usage and options.continuous_usage_stats
        self._head["object"] = self.chunk_object if body.stream else self.response_object

    @property
    def is_large(self) -> bool:
        return self._params.logprobs is not None or self._params.prompt_logprobs is not None

    def full_response(self, outputs: Iterable[RequestOutput]) -> bytes:
        choices = [choice for place, output in enumerate(outputs) for choice in self._choices(place, output)]
        rest = {"usage": self.usage(), "system_fingerprint": FINGERPRINT}
        return _encode(self._head | {"choices": choices} | rest | self._request_fields())

    def chunks(self, place: int, output: RequestOutput) -> Iterator[bytes]:
        opening = not self._begun
        for choice in self._choices(place, output):
            chunk = {**self._head, "choices": (choice,)}
            if self._continuous_usage:
                chunk["usage"] = self.usage()
            if opening:
                chunk |= self._request_fields()
                opening = False
            yield event(chunk)

    def last_chunks(self) -> bytes:
        return (event(self._head | {"choices": [], "usage": self.usage()}) if self._final_usage else b"") + DONE

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    @abstractmethod
    def _build_choices(self, place: int, index: int, output: CompletionOutput, first: bool) -> Iterator[Json]:
        """The entries of `choices` for what is new in one choice."""

    def _request_fields(self) -> Json:
        """Further fields of a whole answer, or of the first chunk."""
        return {}

    def _choices(self, place: int, output: RequestOutput) -> Iterator[Json]:
        if place not in self._seen:
            self._seen.add(place)
            self._cached_tokens += output.num_cached_tokens
        if output.prompt_logprobs:
            self._prompt_scores[place] = output.prompt_logprobs
        for choice in output.outputs:
            index = place * self._params.n + choice.index
            first = index not in self._begun
            self._begun.add(index)
            yield from self._build_choices(place, index, choice, first)

    def _choice_fields(self, index: int, output: CompletionOutput) -> Json:
        self.completion_tokens += len(output.token_ids)
        return {
            "index": index,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self._body.return_token_ids else None,
        }

    def _prompt_fields(self, place: int) -> Json:
        scored = self._body.prompt_logprobs is not None
        return {
            "prompt_token_ids": self.prepared_prompts[place].prompt_token_ids if self._body.return_token_ids else None,
            "prompt_logprobs": self._logprobs.for_prompt(self._prompt_scores[place]) if scored else None,
        }


class CompletionResponseBuilder(GenerationResponseBuilder):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"
    _body: CompletionRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._echoes = [self._prompt_text(prepared) if self._body.echo else "" for prepared in self.prepared_prompts]
        self._text_lengths: dict[int, int] = {}

    def _build_choices(self, place: int, index: int, output: CompletionOutput, first: bool) -> Iterator[Json]:
        if self._body.max_tokens == 0:
            output = CompletionOutput(output.index, "", [], 0.0, None if output.logprobs is None else [], "length")
        choice = self._choice_fields(index, output)
        choice["text"] = self._echoes[place] + output.text if first else output.text
        if output.logprobs is not None:
            choice["logprobs"] = self._scores(place, index, output.token_ids, output.logprobs, first)
        yield choice | self._prompt_fields(place) if first else choice

    def _scores(
        self, place: int, index: int, token_ids: list[int], positions: Sequence[Logprobs | None], first: bool
    ) -> Json:
        tokenizer, echo, prompt = self._tokenizer, self._echoes[place], self.prepared_prompts[place].prompt_token_ids
        pieces = [b""] * len(token_ids)
        if tokenizer:
            table = tokenizer.visible_bytes if self._params.skip_special_tokens else tokenizer.token_bytes
            pieces = [table[token_id] for token_id in token_ids]
        offsets, self._text_lengths[index] = text_offsets(pieces, self._text_lengths.get(index, len(echo)))
        if first and self._body.echo:
            pieces = prompt_pieces(tokenizer, prompt, echo) if tokenizer else [b""] * len(prompt)
            offsets = text_offsets(pieces, 0)[0] + offsets
            token_ids, positions = prompt + token_ids, [*self._prompt_scores[place], *positions]
        return self._logprobs.for_completion(token_ids, positions, offsets)

    def _prompt_text(self, prepared: PreparedPrompt) -> str:
        if prepared.prompt is not None and len(prepared.prompt_token_ids) != prepared.params.truncate_prompt_tokens:
            return prepared.prompt
        return self._tokenizer.decode(prepared.prompt_token_ids) if self._tokenizer else ""
