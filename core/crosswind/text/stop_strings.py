"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence

from crosswind.text.tools.reasoning import NO_REASONING, Reasoning, ReasoningSplitter, ReasoningState, ReplyPart


class StopStrings:
    """Holds back the end of the text for as long as it could be the start of a stop string.

    Unless `reasoning` is closed, the reply may begin with reasoning, and stop strings apply only after it.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool, reasoning: Reasoning = NO_REASONING) -> None:
        self._reasoning = None if reasoning.state is ReasoningState.CLOSED else ReasoningSplitter(reasoning)
        self._in_answer = False
        self._stops = stops
        self._include_stop = include_stop
        self._overlap = max(map(len, stops)) - 1
        self._tail = ""  # the last `_overlap` characters; held back, unless a stop string is to be shown anyway

    def feed(self, text: str, enabled: bool = True, last: bool = False) -> tuple[str, str | None]:
        """The text that may now be shown, and the stop string that ends it, if any. Nothing stops unless `enabled`."""
        if self._reasoning is None:
            return self._search(text, enabled)
        reasoning: list[str] = []
        answer: list[str] = []
        for part, piece in self._reasoning.read(text, last):
            self._in_answer |= part is ReplyPart.ANSWER
            (answer if self._in_answer else reasoning).append(piece)
        shown, stop = self._search("".join(answer), enabled)
        return "".join(reasoning) + shown, stop

    def flush(self) -> str:
        """The text that was held back. Call it after the last `feed`."""
        return "" if self._include_stop else self._tail

    def _search(self, text: str, enabled: bool) -> tuple[str, str | None]:
        seen, window = len(self._tail), self._tail + text
        shown = seen if self._include_stop else 0
        if enabled and text and (found := self._first_to_end(window, seen)):
            end, stop = found
            self._tail = ""
            return window[shown : end if self._include_stop else end - len(stop)], stop
        ready = max(len(window) - self._overlap, 0)
        self._tail = window[ready:]
        return text if self._include_stop else window[:ready], None

    def _first_to_end(self, window: str, seen: int) -> tuple[int, str] | None:
        """The end and the text of the first stop string to end after `seen`. A tie goes to the one listed first."""
        best = None
        for stop in self._stops:
            if stop in window and (start := window.find(stop, max(seen + 1 - len(stop), 0))) >= 0:
                end = start + len(stop)
                if best is None or end < best[0]:
                    best = end, stop
        return best
