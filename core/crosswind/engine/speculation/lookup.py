"""Drafts by n-gram: where a request's last tokens have occurred before, it is guessed to go on as it did there."""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from crosswind.engine.request import Request

DEFAULT_SHORTEST, DEFAULT_LONGEST = 2, 4
LONG_MATCH = 8  # matches of this length and more are trusted alike
LEARNING_RATE = 0.2
MOST_TOKENS_SINGLY = 32  # more than these, such as a prompt, are indexed in bulk
MOST_TOKENS_AT_ONCE = 1024  # about a millisecond's work, so that a long prompt holds up no step


class Echo:
    """The earlier place that one sequence is repeating. A token costs a few hash lookups, however long the context.

    Every guess is compared with the token that came, whether it was drafted or not. So a request that has stopped
    drafting learns, at no cost, when to begin again.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._ends: dict[int, int] = {}  # where each n-gram ended last, by its hash: a collision is only a bad guess
        self._length = 0
        self._source = self._matched = 0  # the tokens before `_source` match the last `_matched`
        self._chances = [matched / (matched + 3) for matched in range(LONG_MATCH + 1)]  # that such a match goes on

    def read(self, token_ids: Sequence[int]) -> None:
        """Catch up with the sequence, which only grows. A long one takes several calls."""
        if len(token_ids) - self._length > MOST_TOKENS_AT_ONCE:
            self._index(token_ids, self._length + MOST_TOKENS_AT_ONCE - 1)
            return
        if len(token_ids) - self._length > MOST_TOKENS_SINGLY:
            self._index(token_ids, len(token_ids) - 1)
        for end in range(self._length + 1, len(token_ids) + 1):
            if self._matched:
                self._follow(token_ids[self._source] == token_ids[end - 1])
            for size in self._sizes:
                if size <= end:
                    key = hash(tuple(token_ids[end - size : end]))
                    if size > self._matched and key in self._ends:
                        self._source, self._matched = self._ends[key], size
                    self._ends[key] = end
        self._length = len(token_ids)

    def reach(self, most: int, price: float) -> int:
        """How many guesses in a row are right with a chance above `price`."""
        chance = 1.0
        for count in range(most):
            chance *= self._chances[min(self._matched + count, LONG_MATCH)]
            if chance <= price:
                return count
        return most

    def guess(self, token_ids: Sequence[int], count: int) -> list[int]:
        """A copy that reaches the end of the sequence goes on with what it has copied."""
        return list(itertools.islice(itertools.cycle(token_ids[self._source : self._source + count]), count))

    def _follow(self, right: bool) -> None:
        kind = min(self._matched, LONG_MATCH)
        self._chances[kind] += (right - self._chances[kind]) * LEARNING_RATE
        self._source += 1
        self._matched = self._matched + 1 if right else 0

    def _index(self, token_ids: Sequence[int], length: int) -> None:
        for size in self._sizes:
            first_end = max(self._length + 1, size)
            if first_end <= length:
                columns = [token_ids[first_end - back : length + 1 - back] for back in range(size, 0, -1)]
                self._ends.update(zip(map(hash, zip(*columns, strict=True)), itertools.count(first_end)))
        self._length, self._matched = length, 0


class Lookup:
    """A `Drafter` that guesses past a token in flight too, so looking for a match never makes the device wait."""

    needs_last_token = False

    def __init__(self, shortest: int | None = None, longest: int | None = None) -> None:
        longest = longest or max(DEFAULT_LONGEST, shortest or 0)
        shortest = shortest or min(DEFAULT_SHORTEST, longest)
        self._sizes = sorted({shortest, (shortest + longest) // 2, longest})  # a match grows through those between
        self._echoes: WeakKeyDictionary[Request, Echo] = WeakKeyDictionary()

    def worth_drafting(self, request: Request, most: int, price: float) -> int:
        echo = self._echoes.get(request) or self._echoes.setdefault(request, Echo(self._sizes))
        echo.read(request.token_ids)
        in_flight = request.computed - len(request.token_ids)
        return max(echo.reach(in_flight + most, price) - in_flight, 0)

    def draft(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        drafts = {}
        for request, count in counts.items():
            in_flight = request.computed - len(request.token_ids)
            drafts[request] = self._echoes[request].guess(request.token_ids, in_flight + count)[in_flight:]
        return drafts

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        """An echo learns from the tokens themselves."""

    def forget(self) -> None:
        """It keeps nothing on the device."""

    def close(self) -> None:
        self._echoes.clear()
