"""Separates a model's reasoning, between `<think>` and `</think>`, from its answer."""

from collections.abc import Collection
from enum import Enum, auto

from crosswind.text.tools.incremental import IncrementalParser, Parsing

THINK, END_THINK = "<think>", "</think>"


class ReasoningState(Enum):
    """Whether the prompt has opened or closed the reasoning."""

    POSSIBLE = auto()
    OPEN = auto()
    CLOSED = auto()


class ReplyPart(Enum):
    TAG = auto()
    """`<think>` or `</think>`, with the white space after it."""
    REASONING = auto()
    POSSIBLE_CALL = auto()
    """Reasoning from the first marker of a tool call on. It is a call only if the reasoning is never closed."""
    ANSWER = auto()


class ReasoningParser(IncrementalParser[tuple[ReplyPart, str]]):
    """Labels every part of a reply, and drops nothing. Reasoning can only come first."""

    def __init__(self, state: ReasoningState, call_markers: Collection[str] = ()) -> None:
        super().__init__()
        self._state = state
        self._call_markers = call_markers

    def parse(self) -> Parsing[None]:
        may_open = self._state is not ReasoningState.CLOSED
        if (may_open and (yield from self.accept(THINK))) or self._state is ReasoningState.OPEN:
            yield from self._end_tag()
            marker = yield from self._label_until(ReplyPart.REASONING, END_THINK, *self._call_markers)
            if marker and marker != END_THINK:
                marker = yield from self._label_until(ReplyPart.POSSIBLE_CALL, END_THINK)
            if marker:
                self.position = len(END_THINK)
                yield from self._end_tag()
        yield from self._label_until(ReplyPart.ANSWER)

    def _label_until(self, part: ReplyPart, *markers: str) -> Parsing[str]:
        return self.emit_until(lambda text: (part, text), *markers)

    def _end_tag(self) -> Parsing[None]:
        yield from self.skip_space()
        self.events.append((ReplyPart.TAG, self.consume()))
