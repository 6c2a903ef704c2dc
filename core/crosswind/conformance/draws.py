"""Checks one sampled token against the definition of sampling. It shares only the noise with any sampler."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from crosswind.backend import TopLogprobs
from crosswind.conformance.harness import expect
from crosswind.sampler.noise import noise_keys, token_noise
from crosswind.sampling_params import SamplingParams

Doubles = NDArray[np.float64]
ROUNDING = 1e-3
"""The error that float32 may cause in a sum of probabilities, a logprob or a score with noise."""


@dataclass(frozen=True)
class Draw:
    """Taking the token at `position` of `token_ids`. Within the prompt it is given, and only scored."""

    logits: NDArray[Any]
    settings: dict[str, Any]
    """The arguments of `SamplingParams`."""
    seed: int
    token_ids: Sequence[int]
    prompt_length: int
    position: int
    stop_token_ids: Sequence[int] = ()
    allowed: NDArray[np.bool_] | None = None
    """The tokens that a mask or a logits processor allows."""

    def __str__(self) -> str:
        return f"at position {self.position} under {self.settings} and seed {self.seed}"

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(**self.settings)

    def probabilities(self) -> Doubles:
        scaled = self._scaled()
        return _softmax(np.where(scaled >= self._cutoff(scaled, 0), scaled, -math.inf))

    def check_token(self, token_id: int, shared_noise: bool, tolerance: float = 0) -> None:
        """`tolerance` is how far the backend's own logits may have been from these."""
        expect(0 <= token_id < len(self.logits), f"{self}, the token {token_id} is outside the vocabulary.")
        if self.position < self.prompt_length:
            given = self.token_ids[self.position]
            expect(token_id == given, f"{self}, the prompt's token {given} is to be scored, not {token_id}.")
            return
        expect(self.allowed is None or self.allowed[token_id], f"{self}, the token {token_id} is forbidden.")
        scaled, temperature = self._scaled(), self.params.temperature
        if not temperature:
            gap = -scaled[token_id]
            expect(gap <= tolerance + ROUNDING, f"{self}, the token {token_id} is {gap:.3g} below the best.")
            return
        tolerance /= temperature
        allowed = scaled[token_id] >= self._cutoff(scaled, tolerance / 4 + ROUNDING) - tolerance
        token_rank = (scaled > scaled[token_id]).sum() + 1
        expect(allowed, f"{self}, the token {token_id}, ranked {token_rank}, should have been filtered out.")
        if shared_noise:
            scores = scaled + self._noise()
            candidates = np.where(
                scaled >= self._cutoff(scaled, -tolerance / 4 - ROUNDING) + tolerance, scores, -math.inf
            )
            wins = scores[token_id] >= candidates.max() - tolerance - ROUNDING
            expect(wins, f"{self}, the noise picks the token {candidates.argmax()}, not {token_id}.")

    def check_report(self, token_id: int, logprob: float, top: TopLogprobs | None, tolerance: float = 0) -> None:
        logits = self.logits.astype(np.float64)
        logprobs, bound = logits - logits.max() - math.log(np.exp(logits - logits.max()).sum()), tolerance + ROUNDING
        expected = logprobs[token_id]
        expect(abs(logprob - expected) <= bound, f"{self}, the logprob is {logprob:.5g}, not {expected:.5g}.")
        count = self.params.prompt_logprobs if self.position < self.prompt_length else self.params.logprobs
        expect((top is None) == (count is None), f"{self}, the report of the likeliest tokens is {top}.")
        if top is None:
            return
        best, worst = (logprobs > expected + tolerance).sum() + 1, (logprobs > expected - tolerance).sum() + 1
        expect(best <= top.rank <= worst, f"{self}, the rank is {top.rank}, not {best}.")
        likeliest = -np.sort(-logprobs)[:count]
        expect(
            len(set(top.token_ids)) == len(top.logprobs) == count
            and np.allclose([top.logprobs, logprobs[top.token_ids]], likeliest, rtol=0, atol=bound),
            f"{self}, the likeliest tokens are {top}, but should have the logprobs {likeliest}.",
        )

    def _scaled(self) -> Doubles:
        """After bias, penalties, masks and temperature, with the best at 0."""
        params, logits = self.params, self.logits.astype(np.float64)
        for token_id, bias in (params.logit_bias or {}).items():
            logits[token_id] += bias
        if self.position - self.prompt_length < params.min_tokens:
            logits[list(self.stop_token_ids)] = -math.inf
        seen, penalty = np.unique(self.token_ids[: self.position]), params.repetition_penalty
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        for token_id, count in Counter(self.token_ids[self.prompt_length : self.position]).items():
            logits[token_id] -= params.frequency_penalty * count + params.presence_penalty
        if self.allowed is not None:
            logits[~self.allowed] = -math.inf
        return (logits - logits.max()) / (params.temperature or 1)

    def _cutoff(self, scaled: Doubles, margin: float) -> float:
        """The lowest value that min-p, top-k and top-p keep. Equal values are kept or dropped together."""
        params = self.params
        floor = min(math.log(params.min_p) - margin, 0) if params.min_p else -1e300
        kept = -np.sort(-scaled[scaled >= floor])
        if 0 < params.top_k < len(kept):
            kept = kept[kept >= kept[params.top_k - 1]]
        if params.top_p < 1:
            kept = kept[: np.searchsorted(_softmax(kept).cumsum(), params.top_p + margin) + 1]
        return kept[-1]

    def _noise(self) -> NDArray[np.float32]:
        keys = noise_keys(np.array([self.seed]), np.array([self.position])).astype(np.int64)
        return token_noise(torch.from_numpy(keys), torch.arange(len(self.logits))[None])[0].numpy()


def _softmax(scaled: Doubles) -> Doubles:
    weights = np.exp(scaled)
    return weights / weights.sum()
