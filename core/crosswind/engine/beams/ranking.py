"""The arithmetic of a beam search, which is that of transformers."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from crosswind.backend import TopLogprobs
from crosswind.engine.messages import FinishReason, Hypothesis, NewRequest, Token

LARGEST_EXPONENT = 600  # an absurd length_penalty must not overflow
SPARE_TOKENS = 256  # that each beam offers besides, where penalties or stop strings may rule its likeliest ones out


class Trail(NamedTuple):
    """A beam's output, from its last token back. Beams share what they have in common."""

    logprob: float
    """Of all its tokens, less their penalties."""
    token: Token | None = None
    before: "Trail | None" = None
    tail: bytes = b""
    """As much of its text as could begin a stop string."""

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
        self._params = params = new.params
        self._width, self._length_penalty, self._early_stopping, self._token_bytes = new.beams
        self._stop_token_ids = frozenset(new.stop_token_ids)
        self._max_tokens = max_tokens
        self._useful = self._width + len(self._stop_token_ids)  # one beam may supply all that stop and all that go on
        self._stops = [stop.encode() for stop in params.stop or ()]
        self._tail_length = max(map(len, self._stops), default=1) - 1
        self._penalised = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0)
        self._in_prompt = frozenset(new.prompt_token_ids if self._penalised else ())
        if self._stops or self._penalised:
            self._useful += SPARE_TOKENS
        self._length = 0
        self._counts: list[dict[int, int]] = [{}]  # of each running beam's tokens, if there are penalties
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
            for place, logprob in enumerate(self._after_penalties(parent, offer))
            if offer.token_ids[place] not in barred
        ]
        candidates.sort(key=itemgetter(0), reverse=True)
        running: list[tuple[int, Trail]] = []
        for order, (logprob, parent, place) in enumerate(candidates):
            if len(running) == self._width or (order == self._width and self._length == self._max_tokens):
                break
            tail, stopped = self._spell(trails[parent].tail, offers[parent].token_ids[place])
            token = self._token(offers[parent], place, stopped)
            trail = Trail(logprob, token, trails[parent], tail)
            if not token.finish_reason:
                running.append((parent, trail))
            elif order < self._width:
                self._ended.append((self._score(logprob, self._length), trail))
        if self._penalised:
            self._counts = [self._counted(parent, trail) for parent, trail in running]
        self._ended.sort(key=itemgetter(0), reverse=True)
        del self._ended[self._width :]
        return running if running and self._may_improve(running[0][1]) else []

    def hypotheses(self) -> list[Hypothesis]:
        return [Hypothesis(trail.tokens(), score) for score, trail in self._ended]

    def _counted(self, parent: int, trail: Trail) -> dict[int, int]:
        assert trail.token
        counts, token_id = self._counts[parent], trail.token.token_id
        return counts | {token_id: counts.get(token_id, 0) + 1}

    def _after_penalties(self, parent: int, offer: TopLogprobs) -> list[float]:
        """As in transformers, they apply to the logprobs and not to the logits."""
        logprobs, params = list(offer.logprobs[: self._useful]), self._params
        if self._penalised:
            counts = self._counts[parent]
            for place, token_id in enumerate(offer.token_ids[: self._useful]):
                if token_id in counts or token_id in self._in_prompt:
                    logprobs[place] *= params.repetition_penalty
                if token_id in counts:
                    logprobs[place] -= params.presence_penalty + params.frequency_penalty * counts[token_id]
        return logprobs

    def _spell(self, tail: bytes, token_id: int) -> tuple[bytes, bool]:
        """The tail after this token, and whether the token completes a stop string."""
        text = tail + (self._token_bytes[token_id] if token_id < len(self._token_bytes) else b"")
        stopped = any(stop in text[max(len(tail) + 1 - len(stop), 0) :] for stop in self._stops)
        return text[max(len(text) - self._tail_length, 0) :], stopped and self._length > self._params.min_tokens

    def _token(self, offer: TopLogprobs, place: int, completes_stop: bool) -> Token:
        token_id, count = offer.token_ids[place], self._params.logprobs
        reason: FinishReason | None = None
        if completes_stop or token_id in self._stop_token_ids:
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
