"""Logit biases, and the penalties, which are counted at every step from the tokens that the device holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import BiasGroup, Ints, Sampling
from crosswind.models.types import Upload

LARGEST_REPETITION = 1e30
"""A repetition penalty is clamped to this and its inverse, or logits would turn infinite and their differences NaN."""
MAX_GROUP_BYTES = 192 << 20  # without groups, one very long history would pad a thousand short ones to gigabytes
MAX_SPARSE_ENTRIES = 1024  # a group with more is added as one dense vector


def apply_bias(logits: Tensor, groups: Sequence[BiasGroup], to_device: Upload) -> None:
    """In place, on float32. The host's work does not grow with the number of rows that share a large bias."""
    rows: list[int] = []
    token_ids: list[int] = []
    values: list[float] = []
    for group in groups:
        if len(group.indices) * len(group.token_ids) <= MAX_SPARSE_ENTRIES:
            rows += [index for index in group.indices for _ in range(len(group.token_ids))]
            token_ids += group.token_ids.tolist() * len(group.indices)
            values += group.values.tolist() * len(group.indices)
        else:
            dense = np.zeros(logits.shape[1], np.float32)
            dense[group.token_ids] = group.values
            logits.index_add_(0, to_device(np.array(group.indices)), to_device(dense).expand(len(group.indices), -1))
    if rows:
        logits[to_device(np.array(rows)), to_device(np.array(token_ids))] += to_device(np.array(values, np.float32))


def apply_penalties(logits: Tensor, sampling: Sampling[Tensor], to_device: Upload) -> None:
    """In place, on float32. Repetition looks at prompt and output; the other two at the output alone."""
    penalties = np.stack([sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty])
    (chosen,) = ((penalties.T != (1, 0, 0)).any(axis=1) & (sampling.positions >= sampling.prompt_lengths)).nonzero()
    chosen = chosen[np.argsort(-sampling.positions[chosen])]
    while len(chosen):
        # A row takes some 40 bytes for each token of the group's longest history, and 4 for each logit.
        size = max(1, MAX_GROUP_BYTES // (40 * int(sampling.positions[chosen[0]]) + 4 * logits.shape[1]))
        group, chosen = chosen[:size], chosen[size:]
        _apply_to_group(logits, sampling, group, penalties[:, group], to_device)


def _apply_to_group(
    logits: Tensor, sampling: Sampling[Tensor], chosen: Ints, penalties: NDArray[Any], to_device: Upload
) -> None:
    longest = int(sampling.positions[chosen].max())
    where = np.stack([chosen, sampling.rows[chosen], sampling.prompt_lengths[chosen], sampling.positions[chosen]])
    indices, rows, prompt_lengths, lengths = to_device(where).unsqueeze(2)
    repetition, frequency, presence = to_device(penalties).unsqueeze(2)
    repetition = repetition.clamp(1 / LARGEST_REPETITION, LARGEST_REPETITION)

    # Only the logits of tokens in the history are touched. A shorter history is padded with its own first token,
    # which does no harm: every occurrence of a token computes, and writes, the same value.
    columns = torch.arange(longest, device=logits.device)
    valid = columns < lengths
    # An NPU is slow at indices that it has to broadcast, and at `gather` from long rows.
    own_rows = torch.arange(len(chosen), device=logits.device).unsqueeze(1)
    indices, rows, own_rows = (each.expand_as(valid) for each in (indices, rows, own_rows))
    history = sampling.history[rows, columns * valid].long()
    in_output = (valid & (columns >= prompt_lengths)).float()
    counts = logits.new_zeros(len(chosen), logits.shape[1]).scatter_add_(1, history, in_output)[own_rows, history]
    seen = logits[indices, history]
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    logits[indices, history] = seen - frequency * counts - presence * (counts > 0)
