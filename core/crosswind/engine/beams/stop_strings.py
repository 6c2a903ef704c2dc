"""Finds stop strings in the text of beams. As for any other output, they apply only after the reasoning."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from crosswind.engine.messages import BeamSearchConfig


class BeamText(NamedTuple):
    suffix: bytes = b""
    """The end of the text, long enough to hold the start of any stop string or tag."""
    num_tags: int = 0
    """How many of the reasoning's tags it has passed."""
    in_answer: bool = False


class BeamStopStrings:
    def __init__(self, stops: Sequence[str], config: BeamSearchConfig) -> None:
        self._stops = _encode(tuple(stops))
        self._suffix_length = max(map(len, self._stops), default=1) - 1
        self._token_bytes = config.token_bytes
        self._tags = config.reasoning_tags

    def append(self, before: BeamText, token_id: int) -> tuple[BeamText, bool]:
        """The text after this token, and whether the token completes a stop string."""
        if not self._stops:
            return before, False
        token = self._token_bytes[token_id] if token_id < len(self._token_bytes) else b""
        text, searched = before.suffix + token, len(before.suffix)
        if self._tags and not before.in_answer:
            after = self._skip_reasoning(text.replace(b"\xff", b""), before.num_tags)  # that byte marks a special token
            if not after.in_answer:
                return after, False
            text, searched = after.suffix, 0
        stopped = any(text.endswith(self._stops, 0, end + 1) for end in range(searched, len(text)))
        return BeamText(text[max(len(text) - self._suffix_length, 0) :], in_answer=True), stopped

    def _skip_reasoning(self, text: bytes, num_tags: int) -> BeamText:
        assert self._tags
        opening, closing = self._tags
        if num_tags == 0:
            if not text.lstrip().startswith(opening):
                return BeamText(text, in_answer=not opening.startswith(text.lstrip()))
            num_tags = 1
        if num_tags == 1:
            if closing not in text:
                return BeamText(text[-len(closing) :], 1)
            text = text.partition(closing)[2]
        return BeamText(text.lstrip(), 2, in_answer=bool(text.strip()))  # white space after the tag belongs to it


@lru_cache(maxsize=1)  # the searches of one call share their stop strings
def _encode(stops: tuple[str, ...]) -> tuple[bytes, ...]:
    return tuple(stop.encode() for stop in stops)
