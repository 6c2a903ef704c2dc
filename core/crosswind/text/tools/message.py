"""Parses a reply into a chat message. A whole reply is parsed as a stream of one chunk, so the two always agree."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field

from crosswind.backend.tool_parser import CallReader, CallStart, Piece
from crosswind.text.tools.incremental import TrailingSpaceBuffer
from crosswind.text.tools.reasoning import ReasoningParser, ReasoningState, ReplyPart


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
        state: ReasoningState,
        calls: CallReader | None,
        parallel: bool = True,
        markers: Collection[str] = (),
        allowed: Collection[str] | None = None,
    ) -> None:
        self._reasoning = ReasoningParser(state, markers)
        self._calls = calls
        self._parallel = parallel
        self._allowed = allowed
        self._possible_call: list[str] = []
        self._arguments: list[_ArgumentsText] = []  # of each call that was kept
        self._is_kept = False  # of the latest call
        self._reasoning_space, self._content_space = TrailingSpaceBuffer(), TrailingSpaceBuffer()
        self._after_call = False

    @property
    def has_complete_calls(self) -> bool:
        """There is a call, and the last one was not cut off."""
        return bool(self._arguments) and self._arguments[-1].is_json()

    def read(self, text: str, last: bool, truncated: bool = False) -> DeltaMessage:
        """`truncated` says that the model did not end the reply itself."""
        reasoning, answer = [], []
        for part, piece in self._reasoning.read(text, last):
            if part is ReplyPart.ANSWER:
                answer.append(piece)
            elif part is ReplyPart.POSSIBLE_CALL:
                self._possible_call.append(piece)
            else:
                reasoning += [piece] if part is ReplyPart.REASONING else self._possible_call
                self._possible_call = []

        pieces: list[Piece] = []
        if last and self._possible_call:
            thought, pieces = self._split_unclosed_reasoning("".join(self._possible_call), truncated)
            reasoning.append(thought)
        elif self._calls:
            pieces = list(self._calls.read("".join(answer), last))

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
