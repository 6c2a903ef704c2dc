"""The reference sampler. In order: bias, penalties, masks, processors, temperature, min-p, top-k, top-p, and a draw."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import Masks, Sampled, Sampling, group_bias
from crosswind.models.types import Upload
from crosswind.sampler.noise import noise_keys, token_noise
from crosswind.sampler.parts import ROWS_PER_PART, slice_sampling
from crosswind.sampler.penalties import apply_bias, apply_penalties

ROWS_PER_REPORT = 128  # logprobs take 9 bytes for each logit, and the KV cache gets what the largest step leaves
ROWS_PER_CHUNK = 32  # a sort and its noise take some 60 bytes for each logit
MAX_LOGIT = 1e30  # a processor may force a token with inf, and inf - inf is NaN


class Sampler:
    """It never waits for the device: every branch depends only on the host's copy of the parameters.

    A backend makes it fast by overriding `draw`, which is all that a plain batch needs.
    """

    def __init__(self, to_device: Upload) -> None:
        self.to_device = to_device

    def sample(self, logits: Tensor, sampling: Sampling[Tensor]) -> Sampled[Tensor]:
        if len(logits) <= ROWS_PER_PART:
            return self._sample_part(logits, sampling)
        bounds = [(start, start + ROWS_PER_PART) for start in range(0, len(logits), ROWS_PER_PART)]
        parts = [self._sample_part(logits[start:end], slice_sampling(sampling, start, end)) for start, end in bounds]
        return Sampled(*map(torch.cat, zip(*(part.arrays() for part in parts), strict=True)))

    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        """Masks, temperature, the filters and the draw. Returns the token ids, and their logprobs under `logits`."""
        allowed = self._apply_masks(logits, sampling.masks)
        token_ids = torch.cat([self._draw_rows(allowed[rows].float(), sampling, rows) for rows in _chunks(logits)])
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

    def noise(self, keys: Tensor, token_ids: Tensor) -> Tensor:
        """Gumbel noise for `token_ids` [1, n] under `noise_keys` [rows, 2], both int64. An override keeps every bit."""
        return token_noise(keys, token_ids)

    def adjust(self, logits: Tensor, sampling: Sampling[Tensor]) -> Tensor:
        """A copy in float32, biased and penalised."""
        adjusted = logits.to(torch.float32, copy=True)
        if sampling.bias:
            apply_bias(adjusted, group_bias(sampling.bias), self.to_device)
        apply_penalties(adjusted, sampling, self.to_device)
        return adjusted

    def _sample_part(self, logits: Tensor, sampling: Sampling[Tensor]) -> Sampled[Tensor]:
        if sampling.plain:
            return Sampled(*self.draw(logits, sampling))
        adjusted = self._apply_processors(self.adjust(logits, sampling), sampling)
        if sampling.processed_logprobs:
            token_ids, logits = self._draw_processed(logits, adjusted, sampling)
        else:
            token_ids, _ = self.draw(adjusted, sampling)
        if (in_prompt := sampling.positions < sampling.prompt_lengths).any():
            prompt_ids = sampling.history[self.to_device(sampling.rows), self.to_device(sampling.positions)]
            token_ids = torch.where(self.to_device(in_prompt), prompt_ids, token_ids)

        chunks = zip(logits.split(ROWS_PER_REPORT), token_ids.split(ROWS_PER_REPORT), strict=True)
        reports = [_report(*chunk, int(sampling.num_top.max())) for chunk in chunks]
        return Sampled(token_ids, *(reports[0] if len(reports) == 1 else map(torch.cat, zip(*reports, strict=True))))

    def _apply_masks(self, logits: Tensor, masks: Masks | None) -> Tensor:
        """A copy in which forbidden tokens have -inf. Without masks, the logits themselves."""
        if masks is None:
            return logits
        # The host unpacks the bits, because not every device has bitwise ops.
        bits = np.unpackbits(~masks.bits.view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
        indices, forbidden = self.to_device(masks.indices), self.to_device(bits.view(np.bool_))
        return logits.index_copy(0, indices, logits[indices].masked_fill(forbidden, -math.inf))

    def _apply_processors(self, adjusted: Tensor, sampling: Sampling[Tensor]) -> Tensor:
        if sampling.processors:
            adjusted = self._apply_masks(adjusted, sampling.masks)  # a processor must see which tokens are allowed
            for index, process in sampling.processors:
                process(adjusted[index])
            adjusted.clamp_(max=MAX_LOGIT)
        return adjusted

    def _draw_processed(self, raw: Tensor, adjusted: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        """The token ids, and the logits to report: those that were drawn from, but the raw ones within a prompt.

        `draw` is left only the noise. Its own filters might round otherwise, and take a token reported as impossible.
        """
        processed = self._apply_masks(adjusted, sampling.masks)
        for rows in _chunks(processed):
            processed[rows] = self._filter(processed[rows], processed[rows].amax(-1, keepdim=True), sampling, rows)
        ones, temperature = np.ones_like(sampling.top_p), np.sign(sampling.temperature)
        bare = replace(sampling, temperature=temperature, top_k=0 * sampling.top_k, top_p=ones, min_p=0 * ones)
        bare.masks = None
        token_ids, _ = self.draw(processed, bare)
        if (in_prompt := sampling.positions < sampling.prompt_lengths).any():
            processed = torch.where(self.to_device(in_prompt).unsqueeze(1), raw, processed)
        return token_ids, processed

    def _filter(self, logits: Tensor, best: Tensor, sampling: Sampling[Tensor], rows: slice) -> Tensor:
        """Temperature, min-p, top-k and top-p. A greedy row is only shifted."""
        temperature, top_k, top_p = sampling.temperature[rows], sampling.top_k[rows], sampling.top_p[rows]
        scaled = (logits - best) / self.to_device(np.where(temperature > 0, temperature, 1)).unsqueeze(1)
        if sampling.min_p[rows].any():
            scaled = scaled.masked_fill(scaled < self.to_device(sampling.min_p[rows]).log().unsqueeze(1), -math.inf)
        return self.keep(scaled, top_k, top_p) if top_k.any() or (top_p < 1).any() else scaled

    def _draw_rows(self, logits: Tensor, sampling: Sampling[Tensor], rows: slice) -> Tensor:
        temperature, (best, greedy) = sampling.temperature[rows], logits.max(-1, keepdim=True)
        if not temperature.any():
            return greedy.squeeze(1)
        scaled = self._filter(logits, best, sampling, rows)
        keys = self.to_device(noise_keys(sampling.seeds[rows], sampling.positions[rows]).astype(np.int64))
        noise = self.noise(keys, torch.arange(logits.shape[1], device=logits.device).unsqueeze(0))
        return torch.where(self.to_device(temperature > 0), (scaled + noise).argmax(-1), greedy.squeeze(1))


def _report(logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
    """The fields of `Sampled` that follow the token ids."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    taken = logprobs.gather(1, token_ids.long().unsqueeze(1))
    if num_top < 0:
        return (taken.squeeze(1),)
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    return taken.squeeze(1), (logprobs > taken).sum(-1, dtype=torch.int32) + 1, top.indices, top.values


def _chunks(logits: Tensor) -> list[slice]:
    return [slice(start, start + ROWS_PER_CHUNK) for start in range(0, len(logits), ROWS_PER_CHUNK)]
