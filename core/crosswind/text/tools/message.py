"""Parses a reply into a chat message. A whole reply is parsed as a stream of one chunk, so the two always agree."""

import json
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from crosswind.backend.tool_parser import CallReader, CallStart, Piece
from crosswind.text.tools.incremental import TrailingSpaceBuffer
from crosswind.text.tools.reasoning import Reasoning, ReasoningSplitter, ReplyPart


@dataclass(slots=True)
class DeltaToolCall:
    index: int
    name: str | None
    """Set only in a call's first delta."""
    arguments: str = ""


@dataclass(slots=True)
class DeltaMessage:
    """What one chunk of text adds to the message."""

    reasoning: str = ""
    content: str = ""
    calls: list[DeltaToolCall] = field(default_factory=list)


class MessageParser:
    """Splits off the reasoning, and finds calls in the rest. White space around the tags and calls is dropped.

    `markers` are those of the tool parser. Calls of tools that are not `allowed` are dropped, if that is given.
    """

    def __init__(
        self,
        reasoning: Reasoning,
        calls: CallReader | None,
        parallel: bool = True,
        markers: Collection[str] = (),
        allowed: Collection[str] | None = None,
    ) -> None:
        self._reasoning = ReasoningSplitter(reasoning, markers)
        self._calls = calls
        self._parallel = parallel
        self._allowed = allowed
        self._possible_call: list[str] = []
        self._arguments: list[_ArgumentsText] = []  # of each call that was kept
        self._is_kept = False  # of the latest call
        self._reasoning_space, self._content_space = TrailingSpaceBuffer(), TrailingSpaceBuffer()
        self._after_call = False
        self._num_bytes = self._num_reasoning_bytes = 0

    @property
    def has_complete_calls(self) -> bool:
        """There is a call, and the last one was not cut off."""
        return bool(self._arguments) and self._arguments[-1].is_json()

    def count_reasoning_tokens(self, token_ids: Iterable[int], token_bytes: Mapping[int, bytes]) -> int:
        """How many of the reply's tokens are reasoning, with its tags. Call it after the last `read`."""
        if not self._num_reasoning_bytes:
            return 0
        ends = list(accumulate(map(len, map(token_bytes.__getitem__, token_ids))))
        return min(bisect_left(ends, self._num_reasoning_bytes) + 1, len(ends))

    def read(self, text: str, last: bool, truncated: bool = False) -> DeltaMessage:
        """`truncated` says that the model did not end the reply itself."""
        reasoning, answer = [], []
        for part, piece in self._reasoning.read(text, last):
            self._num_bytes += _size(piece)
            if part is ReplyPart.ANSWER:
                answer.append(piece)
            elif part is ReplyPart.POSSIBLE_CALL:
                self._possible_call.append(piece)
            elif part is not ReplyPart.ANSWER_TAG:
                reasoning += [piece] if part is ReplyPart.REASONING else self._possible_call
                self._possible_call, self._num_reasoning_bytes = [], self._num_bytes

        is_unclosed = last and bool(self._possible_call)
        pieces = list(self._calls.read("".join(answer), last and not is_unclosed)) if self._calls else []
        if is_unclosed:
            thought, calls = self._split_unclosed_reasoning("".join(self._possible_call), truncated)
            reasoning.append(thought)
            pieces += calls
            self._num_reasoning_bytes += _size(thought)

        delta = DeltaMessage(self._reasoning_space.feed("".join(reasoning)))
        if self._calls is None:
            delta.content = "".join(answer)
            return delta
        delta.content = "".join([self._add(piece, delta.calls) for piece in pieces])
        if last and not self._after_call:
            delta.content += self._content_space.flush()
        return delta

    def _split_unclosed_reasoning(self, text: str, truncated: bool) -> tuple[str, list[Piece]]:
        """A model that calls a tool may forget `</think>`. But if the reasoning was cut off, a call is only a draft."""
        pieces = [] if truncated or not self._calls else list(self._calls.read(text, True))
        for index, piece in enumerate(pieces):
            if not isinstance(piece, str):
                return "".join(map(str, pieces[:index])), pieces[index:]
        return text, []

    def _add(self, piece: Piece, calls: list[DeltaToolCall]) -> str:
        """Add a call's piece to `calls`, or return the content that can be sent now."""
        if isinstance(piece, str):
            words = self._content_space.feed(piece)
            self._after_call &= not words
            return words
        if isinstance(piece, CallStart):
            self._content_space.flush()
            self._after_call = True
            is_allowed = self._allowed is None or piece.name in self._allowed
            self._is_kept = is_allowed and (self._parallel or not self._arguments)
            if self._is_kept:
                calls.append(DeltaToolCall(len(self._arguments), piece.name))
                self._arguments.append(_ArgumentsText())
        elif self._is_kept:
            if not calls:
                calls.append(DeltaToolCall(len(self._arguments) - 1, None))
            calls[-1].arguments += self._arguments[-1].add(piece.text)
        return ""


class _ArgumentsText:
    """The text of one call's arguments. Models write raw newlines and tabs inside strings, which JSON forbids."""

    def __init__(self) -> None:
        self._characters: list[str] = []
        self._quoted = self._escaped = False

    def add(self, text: str) -> str:
        """Returns the text with those control characters escaped."""
        start = len(self._characters)
        for character in text:
            must_escape = self._quoted and not self._escaped and character < " "
            self._characters.append(json.dumps(character)[1:-1] if must_escape else character)
            self._quoted ^= character == '"' and not self._escaped
            self._escaped = self._quoted and not self._escaped and character == "\\"
        return "".join(self._characters[start:])

    def is_json(self) -> bool:
        try:
            json.loads("".join(self._characters), parse_int=str, parse_constant=int)  # `int` refuses NaN and Infinity
        except (ValueError, RecursionError):
            return False
        return True


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
