"""Parses a reply into a chat message. A whole reply is parsed as a stream of one chunk, so the two always agree."""

import json
from dataclasses import dataclass, field

from crosswind.backend.tool_parser import CallReader, CallStart, Piece
from crosswind.text.tools.incremental import TrailingSpaceBuffer
from crosswind.text.tools.reasoning import ReasoningParser, ReasoningState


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
    """Splits off the reasoning, and finds calls in the rest. White space around the tags and calls is dropped."""

    def __init__(self, state: ReasoningState, calls: CallReader | None, parallel: bool = True) -> None:
        self._reasoning = ReasoningParser(state)
        self._calls = calls
        self._parallel = parallel
        self._arguments: list[list[str]] = []  # of each call so far
        self._reasoning_space, self._content_space = TrailingSpaceBuffer(), TrailingSpaceBuffer()
        self._after_call = False

    @property
    def has_complete_calls(self) -> bool:
        """There is a call, and the last one was not cut off."""
        kept = self._arguments if self._parallel else self._arguments[:1]
        try:
            json.loads("".join(kept[-1]), strict=False)
        except (IndexError, ValueError, RecursionError):
            return False
        return True

    def read(self, text: str, last: bool) -> DeltaMessage:
        events = self._reasoning.read(text, last)
        reasoning = "".join(each.text for each in events if not isinstance(each, str))
        delta = DeltaMessage(self._reasoning_space.feed(reasoning))
        answer = "".join(each for each in events if isinstance(each, str))
        if self._calls is None:
            delta.content = answer
            return delta
        delta.content = "".join([self._add(piece, delta.calls) for piece in self._calls.read(answer, last)])
        if last and not self._after_call:
            delta.content += self._content_space.flush()
        if not self._parallel:
            delta.calls = [call for call in delta.calls if call.index == 0]
        return delta

    def _add(self, piece: Piece, calls: list[DeltaToolCall]) -> str:
        """Add a call's piece to `calls`, or return the content that can be sent now."""
        if isinstance(piece, str):
            words = self._content_space.feed(piece)
            self._after_call &= not words
            return words
        if isinstance(piece, CallStart):
            calls.append(DeltaToolCall(len(self._arguments), piece.name))
            self._arguments.append([])
            self._content_space.flush()
            self._after_call = True
        else:
            if not calls:
                calls.append(DeltaToolCall(len(self._arguments) - 1, None))
            calls[-1].arguments += piece.text
            self._arguments[-1].append(piece.text)
        return ""
