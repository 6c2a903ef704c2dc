"""Tells what a model thinks, between `<think>` and `</think>`, from what it answers."""

from enum import Enum, auto
from typing import NamedTuple

from crosswind.text.tools.scanner import Reading, Scanner, SpaceHolder

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    """How things stand where the reply begins."""

    POSSIBLE = auto()
    BEGUN = auto()
    OVER = auto()

    @classmethod
    def after(cls, opening: str) -> "Thinking":
        """`opening` is the part of the model's turn that the prompt already holds."""
        if END_THINK in opening:
            return cls.OVER
        return cls.BEGUN if THINK in opening else cls.POSSIBLE


class Thought(NamedTuple):
    text: str


class ReasoningReader(Scanner[Thought | str]):
    """Reasoning can only come first. The white space around the tags belongs to neither it nor the answer."""

    def __init__(self, thinking: Thinking) -> None:
        super().__init__()
        self._thinking = thinking
        self._space = SpaceHolder()

    def parse(self) -> Reading[None]:
        if self._thinking is not Thinking.OVER and (
            (yield from self.accept(THINK)) or self._thinking is Thinking.BEGUN
        ):
            yield from self.skip_space()
            self.settle()
            if (yield from self.pass_on(self._think, END_THINK)):
                self.position = len(END_THINK)
                yield from self.skip_space()
                self.settle()
        yield from self.pass_on(lambda text: self.found.append(text))

    def _think(self, text: str) -> None:
        if words := self._space.feed(text):
            self.found.append(Thought(words))
