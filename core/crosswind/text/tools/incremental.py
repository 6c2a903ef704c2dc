"""A base for parsers of streamed text. A parser is a generator that yields whenever it needs more text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import AnyStr, Generic, TypeVar

T = TypeVar("T")
Event = TypeVar("Event")
Parsing = Generator[None, None, T]
"""A step of a parser. Call it with `yield from`, which gives its result."""

CHUNK_CHARACTERS = 1024  # `consume` and `emit_until` take time in proportion to the buffer, so it is kept short
MAX_WORD = 256  # characters in a name or a key


class IncrementalParser(ABC, Generic[Event]):
    """Every method waits until it has enough text to decide, so the result does not depend on how the text is split."""

    def __init__(self) -> None:
        self.buffer = ""
        self.position = 0
        self.events: list[Event] = []
        self._ended = False
        self._parser = self.parse()

    @abstractmethod
    def parse(self) -> Parsing[None]:
        """Parse the whole text, and append the results to `events`."""

    def read(self, text: str, last: bool) -> list[Event]:
        for start in range(0, len(text) or 1, CHUNK_CHARACTERS):
            buffer, self.buffer = self.buffer, ""
            buffer += text[start : start + CHUNK_CHARACTERS]  # CPython appends in place if only a local holds it
            self.buffer, self._ended = buffer, last and start + CHUNK_CHARACTERS >= len(text)
            next(self._parser, None)
        events, self.events = self.events, []
        return events

    def consume(self) -> str:
        """Remove and return the text before `position`. The parser can no longer backtrack to it."""
        consumed, self.buffer, self.position = self.buffer[: self.position], self.buffer[self.position :], 0
        return consumed

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end of the text."""
        while self.position == len(self.buffer) and not self._ended:
            yield
        return self.buffer[self.position : self.position + 1]

    def skip_space(self) -> Parsing[str]:
        """Move past white space, and return the next character."""
        while (character := (yield from self.peek())).isspace():
            self.position += 1
        return character

    def accept(self, word: str, allow_truncated: bool = False) -> Parsing[bool]:
        """Move past white space and `word`, if they come next. With `allow_truncated`, the text may end inside it."""
        start = self.position
        yield from self.skip_space()
        for expected in word:
            character = yield from self.peek()
            if not character and allow_truncated:
                break
            if character != expected:
                self.position = start
                return False
            self.position += 1
        return True

    def accept_tag(self, tag: str, allow_truncated: bool = False) -> Parsing[bool]:
        """As `accept`, but a newline in `tag` stands for any white space or none, and `*` for a word."""
        start = self.position
        for part in _parts_of(tag):
            if part == "*":
                yield from self.skip_space()
                is_found = bool((yield from self.read_while(lambda word: word[-1].isalnum())))
            else:
                is_found = yield from self.accept(part, allow_truncated)
            if not is_found:
                self.position = start
                return False
        return True

    def accept_any(self, tags: Iterable[str], allow_truncated: bool = False) -> Parsing[str | None]:
        """Move past the first of `tags` that comes next, and return it."""
        for tag in tags:
            if (yield from self.accept_tag(tag, allow_truncated)):
                return tag
        return None

    def is_next(self, *tags: str, allow_truncated: bool = False) -> Parsing[bool]:
        start = self.position
        found = yield from self.accept_any(tags, allow_truncated)
        self.position = start
        return found is not None

    def read_while(self, continues: Callable[[str], bool], limit: int = MAX_WORD) -> Parsing[str]:
        """Move past characters while `continues` holds for the text with the next one, and return that text."""
        text = ""
        while len(text) < limit and (character := (yield from self.peek())) and continues(text + character):
            text += character
            self.position += 1
        return text

    def emit_until(self, event: Callable[[str], Event], *markers: str) -> Parsing[str]:
        """Emit `event(text)` for the text before the first marker, and return that marker, or "" if none comes."""
        return self.pass_until(lambda text: self.events.append(event(text)), *markers)

    def pass_until(self, take: Callable[[str], None], *markers: str) -> Parsing[str]:
        """As `emit_until`, but the text goes to `take`. It starts at the first character that is not consumed."""
        while True:
            found = [(index, marker) for marker in markers if (index := self.buffer.find(marker)) >= 0]
            self.position, marker = min(found, default=(len(self.buffer), ""))
            if not marker and not self._ended:
                self.position -= max((overlap(self.buffer, marker) for marker in markers), default=0)
            if self.position:
                take(self.consume())
            if marker or self._ended:
                return marker
            yield


class TrailingSpaceBuffer:
    """Holds back the white space at the end of a streamed text until other text follows it."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        """The text that can be sent now."""
        stripped = text.rstrip()
        ready = self.flush() + stripped if stripped else ""
        self._held.append(text[len(stripped) :])
        return ready

    def flush(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


@cache  # tags come from the formats, and never from a request
def _parts_of(tag: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, re.findall(r"\*|[^*\n]+", tag))))


def overlap(text: AnyStr, marker: AnyStr) -> int:
    """The length of the longest suffix of `text` that is a proper prefix of `marker`."""
    return next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)
