"""Prompt lookup: if a request's last tokens have occurred before, propose the tokens that followed them there."""

import copy
import itertools
from array import array
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from crosswind.engine.request import Request, SharedPrompt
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
        self._prompt_ngram_ends: dict[int, int] = {}  # shared with the other choices: see `fork`
        self.length = 0
        self._match_end = self._match_length = 0  # the earlier tokens that equal the sequence's last ones
        self._acceptance_rates = [length / (length + 3) for length in range(LONG_MATCH + 1)]  # by match length

    def update(self, token_ids: Sequence[int]) -> None:
        """Index the tokens that were appended since the last call. A long sequence takes several calls."""
        if len(token_ids) - self.length > MAX_TOKENS_PER_UPDATE:
            self._index_in_bulk(token_ids, self.length + MAX_TOKENS_PER_UPDATE - 1)
            return
        if len(token_ids) - self.length > BULK_THRESHOLD:
            self._index_in_bulk(token_ids, len(token_ids) - 1)
        for end in range(self.length + 1, len(token_ids) + 1):
            if self._match_length:
                self._extend_match(token_ids[self._match_end] == token_ids[end - 1])
            for size in self._ngram_sizes:
                if size <= end:
                    key = hash(tuple(token_ids[end - size : end]))
                    if size > self._match_length and (
                        earlier := self._ngram_ends.get(key) or self._prompt_ngram_ends.get(key)
                    ):
                        self._match_end, self._match_length = earlier, size
                    self._ngram_ends[key] = end
        self.length = len(token_ids)

    def fork(self) -> "NgramIndex":
        """An index that continues this one's sequence, and shares its n-grams. This one must not grow afterwards."""
        index = copy.copy(self)
        index._ngram_ends, index._prompt_ngram_ends = {}, self._ngram_ends
        index._acceptance_rates = self._acceptance_rates.copy()
        return index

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
            first_end = max(self.length + 1, size)
            if first_end <= length:
                columns = [token_ids[first_end - back : length + 1 - back] for back in range(size, 0, -1)]
                self._ngram_ends.update(zip(map(hash, zip(*columns, strict=True)), itertools.count(first_end)))
        self.length, self._match_length = length, 0


class NgramProposer(Proposer):
    """It also predicts the token that is still on the device, so looking for a match never makes the device wait."""

    def __init__(self, min_ngram: int | None = None, max_ngram: int | None = None) -> None:
        longest = max_ngram or max(DEFAULT_MAX_NGRAM, min_ngram or 0)
        shortest = min_ngram or min(DEFAULT_MIN_NGRAM, longest)
        self._ngram_sizes = sorted({shortest, (shortest + longest) // 2, longest})  # a match grows to the other sizes
        self._prompt_indexes: WeakKeyDictionary[SharedPrompt, NgramIndex] = WeakKeyDictionary()
        self._indexes: WeakKeyDictionary[Request, tuple[NgramIndex, array[int]]] = WeakKeyDictionary()

    def num_useful_drafts(self, request: Request, limit: int, cost: float) -> int:
        if request not in self._indexes and not self._index_prompt(request):
            return 0
        index, token_ids = self._indexes[request]
        token_ids.extend(request.output_token_ids[len(token_ids) - request.num_prompt_tokens :])
        index.update(token_ids)
        in_flight = request.num_computed_tokens - len(token_ids)
        return max(index.num_likely_tokens(in_flight + limit, cost) - in_flight, 0)

    def propose(self, counts: dict[Request, int]) -> dict[Request, list[int]]:
        drafts = {}
        for request, count in counts.items():
            index, token_ids = self._indexes[request]
            in_flight = request.num_computed_tokens - len(token_ids)
            drafts[request] = index.predict(token_ids, in_flight + count)[in_flight:]
        return drafts

    def _index_prompt(self, request: Request) -> bool:
        """Index more of the prompt, once for all its choices. When that is done, give the request its own index."""
        prompt_index = self._prompt_indexes.setdefault(request.prompt, NgramIndex(self._ngram_sizes))
        prompt_index.update(request.prompt.token_ids)
        if is_done := prompt_index.length == request.num_prompt_tokens:
            self._indexes[request] = prompt_index.fork(), request.get_token_ids()
        return is_done
