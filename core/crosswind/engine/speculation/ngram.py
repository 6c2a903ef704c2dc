"""Prompt lookup: if a request's last tokens have occurred before, propose the tokens that followed them there."""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from crosswind.engine.request import Request
from crosswind.engine.speculation.decoder import Proposer

DEFAULT_MIN_NGRAM, DEFAULT_MAX_NGRAM = 2, 4
LONG_MATCH = 8  # matches of this length or more share one acceptance rate
LEARNING_RATE = 0.2
BULK_THRESHOLD = 32  # more new tokens than this, such as a prompt, are indexed in bulk
MAX_TOKENS_PER_UPDATE = 1024  # about a millisecond's work, so that a long prompt delays no step


class NgramIndex:
    """Tracks which earlier part of one sequence is being repeated. A token costs a few hash lookups in any context.

    Every prediction is compared with the token that came, even if it was not proposed. So a request that has stopped
    speculating finds out, at no cost, when to start again.
    """

    def __init__(self, ngram_sizes: Sequence[int]) -> None:
        self._ngram_sizes = ngram_sizes
        self._ngram_ends: dict[int, int] = {}  # where each n-gram last ended, by hash: a collision is only a bad guess
        self._length = 0
        self._match_end = self._match_length = 0  # the earlier tokens that equal the sequence's last ones
        self._acceptance_rates = [length / (length + 3) for length in range(LONG_MATCH + 1)]  # by match length

    def update(self, token_ids: Sequence[int]) -> None:
        """Index the tokens that were appended since the last call. A long sequence takes several calls."""
        if len(token_ids) - self._length > MAX_TOKENS_PER_UPDATE:
            self._index_in_bulk(token_ids, self._length + MAX_TOKENS_PER_UPDATE - 1)
            return
        if len(token_ids) - self._length > BULK_THRESHOLD:
            self._index_in_bulk(token_ids, len(token_ids) - 1)
        for end in range(self._length + 1, len(token_ids) + 1):
            if self._match_length:
                self._extend_match(token_ids[self._match_end] == token_ids[end - 1])
            for size in self._ngram_sizes:
                if size <= end:
                    key = hash(tuple(token_ids[end - size : end]))
                    if size > self._match_length and key in self._ngram_ends:
                        self._match_end, self._match_length = self._ngram_ends[key], size
                    self._ngram_ends[key] = end
        self._length = len(token_ids)

    def num_likely_tokens(self, limit: int, threshold: float) -> int:
        """How many predicted tokens are all correct with a probability above `threshold`."""
        probability = 1.0
        for count in range(limit):
            probability *= self._acceptance_rates[min(self._match_length + count, LONG_MATCH)]
            if probability <= threshold:
                return count
        return limit

    def predict(self, token_ids: Sequence[int], count: int) -> list[int]:
        """The tokens after the match. If they reach the end of the sequence, they repeat."""
        return list(itertools.islice(itertools.cycle(token_ids[self._match_end : self._match_end + count]), count))

    def _extend_match(self, correct: bool) -> None:
        length = min(self._match_length, LONG_MATCH)
        self._acceptance_rates[length] += (correct - self._acceptance_rates[length]) * LEARNING_RATE
        self._match_end += 1
        self._match_length = self._match_length + 1 if correct else 0

    def _index_in_bulk(self, token_ids: Sequence[int], length: int) -> None:
        for size in self._ngram_sizes:
            first_end = max(self._length + 1, size)
            if first_end <= length:
                columns = [token_ids[first_end - back : length + 1 - back] for back in range(size, 0, -1)]
                self._ngram_ends.update(zip(map(hash, zip(*columns, strict=True)), itertools.count(first_end)))
        self._length, self._match_length = length, 0


class NgramProposer(Proposer):
    """It also predicts the token that is still on the device, so looking for a match never makes the device wait."""

    def __init__(self, min_ngram: int | None = None, max_ngram: int | None = None) -> None:
        longest = max_ngram or max(DEFAULT_MAX_NGRAM, min_ngram or 0)
        shortest = min_ngram or min(DEFAULT_MIN_NGRAM, longest)
        self._ngram_sizes = sorted({shortest, (shortest + longest) // 2, longest})  # a match grows to the other sizes
        self._indexes: WeakKeyDictionary[Request, NgramIndex] = WeakKeyDictionary()

    def num_useful_drafts(self, request: Request, limit: int, cost: float) -> int:
        index = self._indexes.get(request) or self._indexes.setdefault(request, NgramIndex(self._ngram_sizes))
        index.update(request.token_ids)
        in_flight = request.num_computed_tokens - len(request.token_ids)
        return max(index.num_likely_tokens(in_flight + limit, cost) - in_flight, 0)

    def propose(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        drafts = {}
        for request, count in counts.items():
            in_flight = request.num_computed_tokens - len(request.token_ids)
            drafts[request] = self._indexes[request].predict(request.token_ids, in_flight + count)[in_flight:]
        return drafts
