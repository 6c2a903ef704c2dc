"""Scores and selects the candidates of a beam search, as transformers does."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from crosswind.backend import TopLogprobs
from crosswind.engine.beams.stop_strings import BeamStopStrings, BeamText
from crosswind.engine.messages import FinishReason, Hypothesis, NewRequest, Token
from crosswind.engine.request import SharedPrompt

MAX_EXPONENT = 600  # keeps an extreme length_penalty from overflowing
NUM_EXTRA_CANDIDATES = 256  # for each beam, if penalties or stop strings may rule out its most likely tokens


class BeamNode(NamedTuple):
    """A beam's output as a linked list, last token first, so that beams share their common prefix."""

    cum_logprob: float
    """With the penalties applied."""
    token: Token | None = None
    parent: "BeamNode | None" = None
    text: BeamText = BeamText()

    def tokens(self) -> list[Token]:
        tokens, node = [], self
        while node.token and node.parent:
            tokens.append(node.token)
            node = node.parent
        return tokens[::-1]


class BeamScorer:
    """Takes every beam's most likely tokens, and keeps the best running beams and the best finished hypotheses."""

    def __init__(self, new: NewRequest, prompt: SharedPrompt, max_tokens: int) -> None:
        assert new.beams
        self._request_id = new.request_id
        self._params = params = new.params
        self._width, self._length_penalty, self._early_stopping, *_ = new.beams
        self._stop_token_ids = prompt.stop_token_set
        self._suppressed = params.logit_bias or {}  # the model's `suppress_tokens`, since a search takes no other bias
        self._max_tokens = max_tokens
        self._stops = BeamStopStrings(params.stop or (), new.beams)
        self._penalised = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0)
        self._prompt = prompt
        # A single beam may supply every candidate that stops and every candidate that continues.
        self._num_candidates = self._width + len(self._stop_token_ids) + len(self._suppressed)
        if params.stop or self._penalised:
            self._num_candidates += NUM_EXTRA_CANDIDATES
        self.num_logprobs = max(self._num_candidates, params.logprobs or 0)  # that each beam must report
        self._length = 0
        self._token_counts: list[dict[int, int]] = [{}]  # of each running beam's output, if there are penalties
        self._finished: list[tuple[float, BeamNode]] = []  # with their scores, best first

    def step(self, beams: Sequence[BeamNode], tops: Sequence[TopLogprobs]) -> list[tuple[int, BeamNode]]:
        """The beams that continue, best first, each with the index of its parent. Empty when the search is over."""
        self._length += 1
        by_beam = (self._candidates(parent, beam, tops[parent]) for parent, beam in enumerate(beams))
        # There are about width * width candidates, but the merge is lazy, and few more than `width` are looked at.
        candidates = heapq.merge(*by_beam, key=itemgetter(0), reverse=True)
        running: list[tuple[int, BeamNode]] = []
        for order, (cum_logprob, parent, index) in enumerate(candidates):
            if len(running) == self._width or (order == self._width and self._length == self._max_tokens):
                break
            text, stopped = self._stops.append(beams[parent].text, tops[parent].token_ids[index])
            token = self._make_token(tops[parent], index, stopped and self._length > self._params.min_tokens)
            node = BeamNode(cum_logprob, token, beams[parent], text)
            if not token.finish_reason:
                running.append((parent, node))
            elif order < self._width:
                self._finished.append((self._score(cum_logprob, self._length), node))
        if self._penalised:
            self._token_counts = [self._count_token(parent, node) for parent, node in running]
        self._finished.sort(key=itemgetter(0), reverse=True)
        del self._finished[self._width :]
        return running if running and self._can_improve(running[0][1]) else []

    @property
    def has_hypotheses(self) -> bool:
        return bool(self._finished)

    def pop_hypothesis(self) -> Hypothesis:
        """The best one that is left. Call it only after the search."""
        score, node = self._finished.pop(0)
        return Hypothesis(node.tokens(), score)

    @cached_property
    def _prompt_token_ids(self) -> frozenset[int]:
        """Not made while the search is still queued, because a set takes ten times the memory of the prompt."""
        return frozenset(self._prompt.token_ids)

    def _count_token(self, parent: int, node: BeamNode) -> dict[int, int]:
        assert node.token
        counts, token_id = self._token_counts[parent], node.token.token_id
        return counts | {token_id: counts.get(token_id, 0) + 1}

    def _candidates(self, parent: int, beam: BeamNode, top: TopLogprobs) -> Iterable[tuple[float, int, int]]:
        """(cumulative logprob, parent, index into `top`) for each token that may follow the beam, best first."""
        banned = self._stop_token_ids if self._length <= self._params.min_tokens else ()
        logprobs = self._apply_penalties(parent, top) if self._penalised else top.logprobs
        candidates = (
            (beam.cum_logprob + logprob, parent, index)
            for index, logprob in enumerate(itertools.islice(logprobs, self._num_candidates))
            if top.token_ids[index] not in banned and top.token_ids[index] not in self._suppressed
        )
        return sorted(candidates, key=itemgetter(0), reverse=True) if self._penalised else candidates

    def _apply_penalties(self, parent: int, top: TopLogprobs) -> list[float]:
        """As in transformers, they apply to the logprobs and not to the logits."""
        logprobs, params, counts = list(top.logprobs), self._params, self._token_counts[parent]
        for index, token_id in enumerate(top.token_ids[: self._num_candidates]):
            if token_id in counts or token_id in self._prompt_token_ids:
                logprobs[index] *= params.repetition_penalty
            if token_id in counts:
                logprobs[index] -= params.presence_penalty + params.frequency_penalty * counts[token_id]
        return logprobs

    def _make_token(self, top: TopLogprobs, index: int, completes_stop: bool) -> Token:
        token_id, count = top.token_ids[index], self._params.logprobs
        reason: FinishReason | None = None
        if completes_stop or token_id in self._stop_token_ids:
            reason = "stop"
        elif self._length == self._max_tokens:
            reason = "length"
        reported = None if count is None else TopLogprobs(index + 1, top.token_ids[:count], top.logprobs[:count])
        return Token(self._request_id, token_id, top.logprobs[index], reported, reason)

    def _can_improve(self, best: BeamNode) -> bool:
        if len(self._finished) < self._width:
            return True
        if self._early_stopping is True:
            return False
        length = self._max_tokens if self._early_stopping == "never" and self._length_penalty > 0 else self._length
        return self._score(best.cum_logprob, length) > self._finished[-1][0]

    def _score(self, cum_logprob: float, length: int) -> float:
        return cum_logprob * math.exp(min(-self._length_penalty * math.log(length), MAX_EXPONENT))
