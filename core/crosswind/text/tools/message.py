"""A reply's text as a chat message. A whole reply is read as a stream of one piece, so the two always agree."""

import json
from dataclasses import dataclass, field

from crosswind.backend.tool_parser import CallReader, CallStart, Piece
from crosswind.text.tools.reasoning import ReasoningReader, Thinking, Thought
from crosswind.text.tools.scanner import SpaceHolder


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None
    """Given once, where the call begins."""
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    """What one piece of text adds to the message."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class MessageReader:
    """Reasoning first, and then calls within the answer. White space that only sets a call apart is dropped."""

    def __init__(self, thinking: Thinking, calls: CallReader | None, parallel: bool = True) -> None:
        self._reasoning = ReasoningReader(thinking)
        self._calls = calls
        self._parallel = parallel
        self._arguments: list[list[str]] = []  # of each call so far
        self._space = SpaceHolder()
        self._after_call = False

    @property
    def has_whole_calls(self) -> bool:
        """There is a call, and the last one was not cut off."""
        kept = self._arguments if self._parallel else self._arguments[:1]
        try:
            json.loads("".join(kept[-1]), strict=False)
        except (IndexError, ValueError, RecursionError):
            return False
        return True

    def read(self, text: str, last: bool) -> Delta:
        found = self._reasoning.read(text, last)
        delta = Delta("".join(each.text for each in found if isinstance(each, Thought)))
        answer = "".join(each for each in found if isinstance(each, str))
        if self._calls is None:
            delta.content = answer
            return delta
        delta.content = "".join([self._add(piece, delta.calls) for piece in self._calls.read(answer, last)])
        if last and not self._after_call:
            delta.content += self._space.release()
        if not self._parallel:
            delta.calls = [call for call in delta.calls if call.index == 0]
        return delta

    def _add(self, piece: Piece, calls: list[CallDelta]) -> str:
        """Returns the content that may now be shown."""
        if isinstance(piece, str):
            words = self._space.feed(piece)
            self._after_call &= not words
            return words
        if isinstance(piece, CallStart):
            calls.append(CallDelta(len(self._arguments), piece.name))
            self._arguments.append([])
            self._space.release()
            self._after_call = True
        else:
            if not calls:
                calls.append(CallDelta(len(self._arguments) - 1, None))
            calls[-1].arguments += piece.text
            self._arguments[-1].append(piece.text)
        return ""
