"""The arithmetic of a beam search, which is that of transformers."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from crosswind.backend import TopLogprobs
from crosswind.engine.messages import FinishReason, Hypothesis, NewRequest, Token

LARGEST_EXPONENT = 600  # an absurd length_penalty must not overflow


class Trail(NamedTuple):
    """A beam's output, from its last token back. Beams share what they have in common."""

    logprob: float
    """Of all its tokens."""
    token: Token | None = None
    before: "Trail | None" = None

    def tokens(self) -> list[Token]:
        tokens, trail = [], self
        while trail.token and trail.before:
            tokens.append(trail.token)
            trail = trail.before
        return tokens[::-1]


class Ranking:
    """Takes every beam's likeliest tokens, and keeps the best continuations and the best hypotheses."""

    def __init__(self, new: NewRequest, max_tokens: int) -> None:
        assert new.beams
        self._request_id = new.request_id
        self._params = new.params
        self._width, self._length_penalty, self._early_stopping = new.beams
        self._stop_token_ids = frozenset(new.stop_token_ids)
        self._max_tokens = max_tokens
        self._useful = self._width + len(self._stop_token_ids)  # one beam may supply all that stop and all that go on
        self._length = 0
        self._ended: list[tuple[float, Trail]] = []  # best first

    @property
    def num_top(self) -> int:
        """How many tokens each beam must offer."""
        return max(self._useful, self._params.logprobs or 0)

    def advance(self, trails: Sequence[Trail], offers: Sequence[TopLogprobs]) -> list[tuple[int, Trail]]:
        """The beams that go on, best first, each with the index of its parent. None do once the search is over."""
        self._length += 1
        barred = self._stop_token_ids if self._length <= self._params.min_tokens else ()
        candidates = [
            (trail.logprob + logprob, parent, place)
            for parent, (trail, offer) in enumerate(zip(trails, offers, strict=True))
            for place, logprob in enumerate(offer.logprobs[: self._useful])
            if offer.token_ids[place] not in barred
        ]
        candidates.sort(key=itemgetter(0), reverse=True)
        running: list[tuple[int, Trail]] = []
        for order, (logprob, parent, place) in enumerate(candidates):
            if len(running) == self._width or (order == self._width and self._length == self._max_tokens):
                break
            token = self._token(offers[parent], place)
            trail = Trail(logprob, token, trails[parent])
            if not token.finish_reason:
                running.append((parent, trail))
            elif order < self._width:
                self._ended.append((self._score(logprob, self._length), trail))
        self._ended.sort(key=itemgetter(0), reverse=True)
        del self._ended[self._width :]
        return running if running and self._may_improve(running[0][1]) else []

    def hypotheses(self) -> list[Hypothesis]:
        return [Hypothesis(trail.tokens(), score) for score, trail in self._ended]

    def _token(self, offer: TopLogprobs, place: int) -> Token:
        token_id, count = offer.token_ids[place], self._params.logprobs
        reason: FinishReason | None = None
        if token_id in self._stop_token_ids:
            reason = "stop"
        elif self._length == self._max_tokens:
            reason = "length"
        top = None if count is None else TopLogprobs(place + 1, offer.token_ids[:count], offer.logprobs[:count])
        return Token(self._request_id, token_id, offer.logprobs[place], top, reason)

    def _may_improve(self, best: Trail) -> bool:
        if len(self._ended) < self._width:
            return True
        if self._early_stopping is True:
            return False
        length = self._max_tokens if self._early_stopping == "never" and self._length_penalty > 0 else self._length
        return self._score(best.logprob, length) > self._ended[-1][0]

    def _score(self, logprob: float, length: int) -> float:
        exponent = -self._length_penalty * math.log(length)
        return logprob * math.exp(min(exponent, LARGEST_EXPONENT))
