"""Separates a model's reasoning, between `<think>` and `</think>`, from its answer."""

from enum import Enum, auto
from typing import NamedTuple

from crosswind.text.tools.incremental import IncrementalParser, Parsing

THINK, END_THINK = "<think>", "</think>"


class ReasoningState(Enum):
    """Whether the prompt has opened or closed the reasoning."""

    POSSIBLE = auto()
    OPEN = auto()
    CLOSED = auto()


class ReasoningText(NamedTuple):
    text: str


class ReasoningParser(IncrementalParser[ReasoningText | str]):
    """Reasoning can only come first. A plain string is a part of the answer."""

    def __init__(self, state: ReasoningState) -> None:
        super().__init__()
        self._state = state

    def parse(self) -> Parsing[None]:
        may_open = self._state is not ReasoningState.CLOSED
        if (may_open and (yield from self.accept(THINK))) or self._state is ReasoningState.OPEN:
            yield from self.skip_space()
            self.consume()
            if (yield from self.emit_until(ReasoningText, END_THINK)):
                self.position = len(END_THINK)
                yield from self.skip_space()
                self.consume()
        yield from self.emit_until(str)
