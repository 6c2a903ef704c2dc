"""The reference sampler, with the penalties and the draw done by the Triton kernels."""

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Ints, Masks, Sampling, group_bias
from crosswind.runtime import LARGEST_REPETITION, Sampler, noise_keys
from crosswind_cuda.kernels.penalties import ENTRY_WORDS, adjust
from crosswind_cuda.kernels.sampling import RECORD_WORDS, draw

_FILTERS = [("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")]
RECORD = np.dtype([*_FILTERS, ("keys", "u4", 2), ("index", "i8"), ("num_top", "i4"), ("given", "i4"), ("", "i8")])


def sampling_records(sampling: Sampling[Tensor], rows: int, history_indices: Ints | None) -> Ints:
    """[rows, RECORD_WORDS] as the kernels read it. Padding rows are greedy, and their tokens are not stored.

    Without `history_indices`, the kernels only draw: they use no history, and report no top logprobs.
    """
    records = np.zeros(rows, RECORD)
    records["index"] = records["num_top"] = -1
    real = records[: len(sampling.rows)]
    if history_indices is not None:
        real["index"] = history_indices
        if not sampling.plain:
            real["num_top"], real["given"] = sampling.num_top, sampling.positions < sampling.prompt_lengths
    if sampling.temperature.any():
        real["temperature"], real["top_k"] = sampling.temperature, sampling.top_k
        real["top_p"], real["min_p"] = sampling.top_p, sampling.min_p
        real["keys"] = noise_keys(sampling.seeds, sampling.positions)
    return records.view(np.int32).reshape(rows, RECORD_WORDS)


def mask_offsets(masks: Masks, rows: int, start: int) -> Ints:
    """The first part of the table of masks that `draw` reads, for bits that are stored from `start` on."""
    offsets = np.zeros(rows, np.int32)
    offsets[masks.indices] = start + np.arange(len(masks.indices)) * masks.bits.shape[1]
    return offsets


def adjustments(sampling: Sampling[Tensor], rows: int) -> Ints:
    """The table that `adjust` reads. The logits of padding rows are not changed.

    Rows that share a bias point to one copy of it.
    """
    count, biases, head = len(sampling.rows), group_bias(sampling.bias), rows * ENTRY_WORDS
    table = np.zeros(head + 2 * sum(len(group.token_ids) for group in biases), np.int32)
    entries, end = table[: count * ENTRY_WORDS].reshape(count, -1).T, head
    for indices, token_ids, values in biases:
        start, end = end, end + 2 * len(token_ids)
        table[start:end:2], table[start + 1 : end : 2] = token_ids, values.astype(np.float32).view(np.int32)
        entries[6, indices], entries[7, indices] = start, end
    repetition = sampling.repetition_penalty.clip(1 / LARGEST_REPETITION, LARGEST_REPETITION)
    strengths = np.array([repetition, sampling.frequency_penalty, sampling.presence_penalty], np.float32)
    penalised = (strengths.T != (1, 0, 0)).any(axis=1) & (sampling.positions >= sampling.prompt_lengths)
    entries[:3] = sampling.rows, sampling.prompt_lengths, sampling.positions * penalised
    entries[3:6] = strengths.view(np.int32)
    return table


class CudaSampler(Sampler):
    def adjust(self, logits: Tensor, sampling: Sampling[Tensor]) -> Tensor:
        return adjust(logits, self.to_device(adjustments(sampling, len(logits))), sampling.history)

    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        rows = logits.shape[0]
        records = self.to_device(sampling_records(sampling, rows, None))
        results, masks = logits.new_empty((rows, 2), dtype=torch.int32), None
        if sampling.masks:
            table = np.concatenate([mask_offsets(sampling.masks, rows, start=rows), sampling.masks.bits.ravel()])
            logits, masks = logits.clone(), self.to_device(table)
        draw(logits.contiguous(), records, results, sampling.history, masks)
        return results[:, 0], results[:, 1].view(torch.float32)
