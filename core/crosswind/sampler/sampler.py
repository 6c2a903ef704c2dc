"""The reference sampler. In order: bias, penalties, masks, processors, temperature, min-p, top-k, top-p, and a draw."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import Sampled, Sampling
from crosswind.sampler.masks import masked
from crosswind.sampler.noise import noise_keys, token_noise
from crosswind.sampler.penalties import penalise

ROWS_AT_ONCE = 32  # a sort and its noise take some 60 bytes for each logit
LARGEST_LOGIT = 1e30  # processors force a token with infinity, whose difference from itself is NaN


class Sampler:
    """It never waits for the device: every decision is taken on the host's copy of the parameters.

    A backend makes it fast by overriding `draw`, which is all that a plain batch needs.
    """

    def __init__(self, to_device: Callable[[NDArray[Any]], Tensor]) -> None:
        self.to_device = to_device

    def sample(self, logits: Tensor, sampling: Sampling[Tensor]) -> Sampled[Tensor]:
        if sampling.plain:
            return Sampled(*self.draw(logits, sampling))
        token_ids, _ = self.draw(self._process(self.adjust(logits, sampling), sampling), sampling)
        if (given := sampling.positions < sampling.prompt_lengths).any():
            prompt_ids = sampling.history[self.to_device(sampling.rows), self.to_device(sampling.positions)]
            token_ids = torch.where(self.to_device(given), prompt_ids, token_ids)

        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        taken = logprobs.gather(1, token_ids.long().unsqueeze(1))
        sampled = Sampled(token_ids, taken.squeeze(1))
        if (num_top := int(sampling.num_top.max())) >= 0:
            sampled.ranks = (logprobs > taken).sum(-1, dtype=torch.int32) + 1
            sampled.top_logprobs, sampled.top_token_ids = logprobs.topk(min(num_top, logprobs.shape[1]))
        return sampled

    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        """Masks, temperature, the filters and the draw. Returns the token ids, and their logprobs under `logits`."""
        allowed = masked(logits, sampling.masks, self.to_device)
        slices = [slice(start, start + ROWS_AT_ONCE) for start in range(0, len(logits), ROWS_AT_ONCE)]
        token_ids = torch.cat([self._draw_rows(allowed[rows].float(), sampling, rows) for rows in slices])
        return token_ids, logits.log_softmax(-1, dtype=torch.float32).gather(1, token_ids.unsqueeze(1)).squeeze(1)

    def keep(self, scaled: Tensor, top_k: NDArray[Any], top_p: NDArray[Any]) -> Tensor:
        """Top-k, then top-p over what is left; the rest becomes -inf. Equal logits are kept or dropped together."""
        ordered = scaled.sort(descending=True).values
        last = self.to_device(np.where(top_k > 0, top_k, scaled.shape[1]) - 1).unsqueeze(1)
        ordered = ordered.masked_fill(ordered < ordered.gather(1, last), -math.inf)
        probabilities = ordered.softmax(-1)
        mass_before = probabilities.cumsum(-1) - probabilities
        needed = mass_before < self.to_device(np.where(top_p < 1, top_p, np.float32(math.inf))).unsqueeze(1)
        last = torch.minimum(last, (needed.sum(-1, keepdim=True) - 1).clamp(min=0))
        return scaled.masked_fill(scaled < ordered.gather(1, last), -math.inf)

    def adjust(self, logits: Tensor, sampling: Sampling[Tensor]) -> Tensor:
        """A copy in float32, biased and penalised."""
        adjusted = logits.to(torch.float32, copy=True)
        if sampling.bias:
            rows, token_ids, values = (np.array(column) for column in zip(*sampling.bias, strict=True))
            adjusted[self.to_device(rows), self.to_device(token_ids)] += self.to_device(values.astype(np.float32))
        penalise(adjusted, sampling, self.to_device)
        return adjusted

    def _process(self, adjusted: Tensor, sampling: Sampling[Tensor]) -> Tensor:
        if sampling.processors:
            adjusted = masked(adjusted, sampling.masks, self.to_device)  # so that a processor chooses among the allowed
            for index, process in sampling.processors:
                process(adjusted[index])
            adjusted.clamp_(max=LARGEST_LOGIT)
        return adjusted

    def _draw_rows(self, logits: Tensor, sampling: Sampling[Tensor], rows: slice) -> Tensor:
        temperature, top_k, top_p = sampling.temperature[rows], sampling.top_k[rows], sampling.top_p[rows]
        best, greedy = logits.max(-1, keepdim=True)
        if not temperature.any():
            return greedy.squeeze(1)
        scaled = (logits - best) / self.to_device(np.where(temperature > 0, temperature, 1)).unsqueeze(1)
        if sampling.min_p[rows].any():
            scaled = scaled.masked_fill(scaled < self.to_device(sampling.min_p[rows]).log().unsqueeze(1), -math.inf)
        if top_k.any() or (top_p < 1).any():
            scaled = self.keep(scaled, top_k, top_p)
        keys = self.to_device(noise_keys(sampling.seeds[rows], sampling.positions[rows]).astype(np.int64))
        noise = token_noise(keys, torch.arange(logits.shape[1], device=logits.device).unsqueeze(0))
        return torch.where(self.to_device(temperature > 0), (scaled + noise).argmax(-1), greedy.squeeze(1))
