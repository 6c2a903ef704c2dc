"""A parser written as if it had the whole text. It is a generator, which pauses wherever it has to see more."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

T = TypeVar("T")
Found = TypeVar("Found")
Reading = Generator[None, None, T]

AT_ONCE = 1024  # characters: settling and searching each take time for all that is not yet settled


class Scanner(ABC, Generic[Found]):
    """No method here decides anything on a part of what it needs, so how the text was split cannot matter."""

    def __init__(self) -> None:
        self.text = ""
        """From the first character that is not settled."""
        self.position = 0
        self.found: list[Found] = []
        self._ended = False
        self._parser = self.parse()

    @abstractmethod
    def parse(self) -> Reading[None]:
        """Go through the whole text, and add to `found`."""

    def read(self, text: str, last: bool) -> list[Found]:
        for start in range(0, len(text) or 1, AT_ONCE):
            held, self.text = self.text, ""
            held += text[start : start + AT_ONCE]  # CPython extends a string in place if only a local holds it
            self.text, self._ended = held, last and start + AT_ONCE >= len(text)
            next(self._parser, None)
        found, self.found = self.found, []
        return found

    def settle(self) -> str:
        """Give up the text before `position`, which can then no longer be gone back to."""
        passed, self.text, self.position = self.text[: self.position], self.text[self.position :], 0
        return passed

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self._ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip_space(self) -> Reading[str]:
        """Then peek."""
        while (character := (yield from self.peek())).isspace():
            self.position += 1
        return character

    def accept(self, word: str, or_its_start: bool = False) -> Reading[bool]:
        """Pass white space and `word`, if they come next. `or_its_start` also takes a word that the end cuts short."""
        start = self.position
        yield from self.skip_space()
        for expected in word:
            character = yield from self.peek()
            if not character and or_its_start:
                break
            if character != expected:
                self.position = start
                return False
            self.position += 1
        return True

    def pass_on(self, emit: Callable[[str], None], *markers: str) -> Reading[str]:
        """Emit the text up to the first of the markers, and return that one. Without any, emit all and return ""."""
        while True:
            places = [(place, marker) for marker in markers if (place := self.text.find(marker)) >= 0]
            self.position, marker = min(places, default=(len(self.text), ""))
            if not marker and not self._ended:
                self.position -= max((_overlap(self.text, marker) for marker in markers), default=0)
            if self.position:
                emit(self.settle())
            if marker or self._ended:
                return marker
            yield


class SpaceHolder:
    """Holds back the white space at the end of a text, until it is known what follows."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        """Up to its last word, with what was held before it."""
        words = text.rstrip()
        shown = self.release() + words if words else ""
        self._held.append(text[len(words) :])
        return shown

    def release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


def _overlap(text: str, marker: str) -> int:
    """How much of the text's end could be the marker's start."""
    return next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)
