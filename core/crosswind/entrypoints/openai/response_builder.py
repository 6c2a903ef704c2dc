"""Turns a request's outputs into JSON. Full and streamed responses share their code, so that they agree."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from msgspec.json import encode

from crosswind import __version__
from crosswind.entrypoints.openai import protocol
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.json_parts import json_parts, object_parts
from crosswind.entrypoints.openai.logprobs import LogprobFormatter, count_characters, prompt_pieces, text_offsets
from crosswind.entrypoints.openai.settings import Settings
from crosswind.outputs import CompletionOutput, RequestOutput
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.tokenizer import Tokenizer

Json = dict[str, Any]
FINGERPRINT = f"crosswind-{__version__}"
DONE = b"data: [DONE]\n\n"


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % encode(content)


class ResponseBuilder(ABC):
    """Holds one request's prompts, and builds the response from their outputs."""

    id_prefix: ClassVar[str]

    def __init__(
        self,
        body: protocol.ModelRequest,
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
        self._header: Json = {"id": self.id, "object": "list", "created": int(time.time()), "model": model}

    def full_response(self, outputs: Iterable[Any]) -> bytes:
        """Takes the final output of each prompt, in the prompts' order."""
        return b"".join(self.response_parts(outputs))

    @abstractmethod
    def response_parts(self, outputs: Iterable[Any]) -> Iterator[bytes]:
        """`full_response` in parts, each of which takes little time. It takes each output only when it is needed."""


class StreamBuilder(ResponseBuilder):
    """It can also give the response as server-sent events. Like `response_parts`, each method gives them in parts."""

    streamed: bool

    @abstractmethod
    def stream_chunks(self, prompt_index: int, output: RequestOutput) -> Iterator[bytes]: ...

    @abstractmethod
    def keep_alive_chunks(self) -> Iterator[bytes]:
        """What shows a client, or a proxy, that a silent stream is still open."""

    @abstractmethod
    def final_chunks(self, error: ApiError | None) -> Iterator[bytes]: ...


class GenerationResponseBuilder(StreamBuilder):
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _body: protocol.GenerationRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        body = self._body
        self.streamed = body.stream
        self.completion_tokens = 0
        self._params = self.prepared_prompts[0].params
        self._has_logprobs = self._params.logprobs is not None or self._params.prompt_logprobs is not None
        tokens_as_ids = body.return_tokens_as_token_ids or self._settings.return_tokens_as_token_ids
        self._logprobs = LogprobFormatter(self._tokenizer, tokens_as_ids, self._params.detokenize)
        self._cached_tokens = 0
        self._started_prompts: set[int] = set()
        self._prompt_logprobs: dict[int, list[Any]] = {}
        self._started_choices: set[int] = set()
        self._stream_options = body.stream_options or protocol.StreamOptions()
        self._header["object"] = self.chunk_object if body.stream else self.response_object

    def response_parts(self, outputs: Iterable[RequestOutput]) -> Iterator[bytes]:
        def fields() -> Iterator[tuple[str, Any]]:
            yield from self._header.items()
            yield "choices", (choice for index, output in enumerate(outputs) for choice in self._choices(index, output))
            yield from ({"usage": self.usage(), "system_fingerprint": FINGERPRINT} | self._request_fields()).items()

        return object_parts(fields())

    def stream_chunks(self, prompt_index: int, output: RequestOutput) -> Iterator[bytes]:
        is_first_chunk = not self._started_choices
        for choice in self._choices(prompt_index, output):
            chunk = {**self._header, "choices": (choice,)}
            if self._stream_options.include_usage and self._stream_options.continuous_usage_stats:
                chunk["usage"] = self.usage()
            if is_first_chunk:
                chunk |= self._request_fields()
                is_first_chunk = False
            if self._has_logprobs:
                yield from chain([b"data: "], json_parts(chunk), [b"\n\n"])
            else:
                yield event(chunk)

    def keep_alive_chunks(self) -> Iterator[bytes]:
        yield b": keep-alive\n\n"

    def final_chunks(self, error: ApiError | None) -> Iterator[bytes]:
        if error:
            yield event(error.body())
        elif self._stream_options.include_usage:
            yield event(self._header | {"choices": [], "usage": self.usage()})
        yield DONE

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    @abstractmethod
    def _build_choices(self, prompt_index: int, index: int, output: CompletionOutput, first: bool) -> Iterator[Json]:
        """The entries of `choices` for one choice's new tokens. `first` marks that choice's first output."""

    def _request_fields(self) -> Json:
        """Extra top-level fields of a full response, or of the first chunk."""
        return {}

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        if prompt_index not in self._started_prompts:
            self._started_prompts.add(prompt_index)
            self._cached_tokens += output.num_cached_tokens
        if output.prompt_logprobs:
            self._prompt_logprobs[prompt_index] = output.prompt_logprobs
        for choice in output.outputs:
            index = prompt_index * self._params.n + choice.index
            first = index not in self._started_choices
            self._started_choices.add(index)
            yield from self._build_choices(prompt_index, index, choice, first)

    def _choice_fields(self, index: int, output: CompletionOutput) -> Json:
        self.completion_tokens += len(output.token_ids)
        return {
            "index": index,
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self._body.return_token_ids else None,
        }

    def _prompt_fields(self, prompt_index: int) -> Json:
        fields: Json = {"prompt_token_ids": None, "prompt_logprobs": None}
        if isinstance(self._body, protocol.ChatRequest) and self._body.return_prompt_text:
            fields["prompt_text"] = self.prepared_prompts[prompt_index].prompt
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self.prepared_prompts[prompt_index].prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(self._prompt_logprobs[prompt_index])
        return fields


class CompletionResponseBuilder(GenerationResponseBuilder):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"
    _body: protocol.CompletionRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._echoes = [self._prompt_text(prepared) if self._body.echo else "" for prepared in self.prepared_prompts]
        self._text_lengths: dict[int, int] = {}

    def _build_choices(self, prompt_index: int, index: int, output: CompletionOutput, first: bool) -> Iterator[Json]:
        if self._body.max_tokens == 0:
            output = CompletionOutput(output.index, "", [], 0.0, None if output.logprobs is None else [], "length")
        choice, echo = self._choice_fields(index, output), self._echoes[prompt_index]
        choice["text"] = echo + output.text if first else output.text
        if output.logprobs is not None:
            token_ids, positions, pieces = output.token_ids, output.logprobs, self._output_pieces(output.token_ids)
            start = self._text_lengths.get(index, len(echo))
            self._text_lengths[index] = start + count_characters(b"".join(pieces))
            offsets = text_offsets(pieces, start)
            if first and self._body.echo:
                prompt = self.prepared_prompts[prompt_index].prompt_token_ids
                echoed = prompt_pieces(self._tokenizer, prompt, echo) if self._tokenizer else [b""] * len(prompt)
                offsets = chain(text_offsets(echoed, 0), offsets)
                token_ids, positions = prompt + token_ids, self._prompt_logprobs[prompt_index] + positions
            choice["logprobs"] = self._logprobs.for_completion(token_ids, positions, offsets)
        yield choice | self._prompt_fields(prompt_index) if first else choice

    def _output_pieces(self, token_ids: list[int]) -> list[bytes]:
        if self._tokenizer is None:
            return [b""] * len(token_ids)
        table = self._tokenizer.visible_bytes if self._params.skip_special_tokens else self._tokenizer.token_bytes
        return [table[token_id] for token_id in token_ids]

    def _prompt_text(self, prepared: PreparedPrompt) -> str:
        if prepared.prompt is not None and len(prepared.prompt_token_ids) != prepared.params.truncate_prompt_tokens:
            return prepared.prompt
        return "".join(self._tokenizer.decode_pieces(prepared.prompt_token_ids)) if self._tokenizer else ""
