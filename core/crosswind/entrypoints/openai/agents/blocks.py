"""Divides a reply into blocks of reasoning, text and calls. Responses calls them items, and Messages content blocks."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal

import msgspec

from crosswind.entrypoints.openai.agents.translation import TranslatedRequest
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.json_parts import json_parts
from crosswind.entrypoints.openai.message_reader import MessageReader
from crosswind.entrypoints.openai.response_builder import Json, StreamBuilder
from crosswind.entrypoints.openai.tool_use import ToolUse
from crosswind.outputs import CompletionOutput, RequestOutput

BlockKind = Literal["reasoning", "text", "call"]

SLICE_LENGTH = 4096  # characters that are parsed at once, so that a long reply does not block the event loop


@dataclass(slots=True)
class ReplyBlock:
    kind: BlockKind
    index: int
    name: str = ""
    """Of the tool, for a call."""
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


def is_json_object(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def named_event(content: Json) -> Iterator[bytes]:
    yield b"event: %b\ndata: " % content["type"].encode()
    yield from json_parts(content)
    yield b"\n\n"


class BlockResponseBuilder(StreamBuilder):
    """One block is open at a time. A subclass gives the events of each stage, and the whole response."""

    _body: TranslatedRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.id = self.id.replace("-", "_", 1)
        self.streamed = self._body.stream
        (parser,) = ToolUse(self._body.chat, self._settings).message_parsers(self.prepared_prompts[0].reasoning, 1)
        self._reader = MessageReader(parser, self._tokenizer)
        self._blocks: list[ReplyBlock] = []
        self._held_back: list[tuple[BlockKind, str]] = []
        self._cached_tokens = 0
        self._has_started = False

    def response_parts(self, outputs: Iterable[RequestOutput]) -> Iterator[bytes]:
        (output,) = outputs
        self._cached_tokens = output.num_cached_tokens
        for piece in _slices(output):
            yield from (b"" for _ in self._read(piece))
            yield b""
        yield from json_parts(self._whole_response())

    def stream_chunks(self, prompt_index: int, output: RequestOutput) -> Iterator[bytes]:
        self._cached_tokens = output.num_cached_tokens
        for piece in _slices(output):
            yield from self._encode(self._read(piece))
            yield b""

    def keep_alive_chunks(self) -> Iterator[bytes]:
        return self._encode([self._keep_alive_event()])

    def final_chunks(self, error: ApiError | None) -> Iterator[bytes]:
        return self._encode(self._error_events(error) if error else self._final_events())

    def _encode(self, events: Iterable[Json]) -> Iterator[bytes]:
        """The first events wait for the first token if they can, because only then are the cached tokens known."""
        if not self._has_started:
            self._has_started = True
            events = chain(self._first_events(), events)
        return chain.from_iterable(map(self._event_parts, events))

    def _event_parts(self, content: Json) -> Iterator[bytes]:
        return named_event(content)

    def _read(self, output: CompletionOutput) -> Iterator[Json]:
        """Text after a call is held back to the end, because a call's block must stay open for all its arguments."""
        delta = self._reader.read(output)
        texts: list[tuple[BlockKind, str]] = [("reasoning", delta.reasoning), ("text", delta.content)]
        if self._blocks and self._blocks[-1].kind == "call":
            self._held_back += texts
        else:
            yield from self._add_texts(texts)
        for call in delta.calls:
            if call.name is not None:
                yield from self._open("call", call.name)
            yield from self._extend(call.arguments)
        if output.finish_reason:
            yield from self._add_texts(self._held_back)
            yield from self._close(is_complete=output.finish_reason == "stop")

    def _add_texts(self, texts: list[tuple[BlockKind, str]]) -> Iterator[Json]:
        for kind, text in texts:
            if text and (not self._blocks or self._blocks[-1].kind != kind):
                yield from self._open(kind)
            yield from self._extend(text)

    def _open(self, kind: BlockKind, name: str = "") -> Iterator[Json]:
        yield from self._close(is_complete=True)
        self._blocks.append(ReplyBlock(kind, len(self._blocks), name))
        yield from self._opening_events(self._blocks[-1])

    def _extend(self, text: str) -> Iterator[Json]:
        if text:
            self._blocks[-1].pieces.append(text)
            yield from self._delta_events(self._blocks[-1], text)

    def _close(self, is_complete: bool) -> Iterator[Json]:
        """A call is complete if its arguments are, however the reply ends."""
        if self._blocks:
            block = self._blocks[-1]
            if block.kind == "call":
                is_complete = is_json_object(block.text)
            block.status = "completed" if is_complete else "incomplete"
            yield from self._closing_events(block)

    @abstractmethod
    def _whole_response(self) -> Json: ...

    @abstractmethod
    def _first_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opening_events(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _delta_events(self, block: ReplyBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closing_events(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _final_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _error_events(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def _keep_alive_event(self) -> Json: ...


def _slices(output: RequestOutput) -> Iterator[CompletionOutput]:
    """The new text in pieces. Only the last has the tokens and the finish reason."""
    for choice in output.outputs:
        start = 0
        while len(choice.text) - start > SLICE_LENGTH:
            yield replace(choice, text=choice.text[start : start + SLICE_LENGTH], token_ids=[], finish_reason=None)
            start += SLICE_LENGTH
        yield replace(choice, text=choice.text[start:]) if start else choice
