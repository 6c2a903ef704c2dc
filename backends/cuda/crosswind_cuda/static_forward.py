"""The forward pass on fixed buffers, padded to one of a few sizes, so that a CUDA graph can replay it.

The LM head and sampling are a second graph (`static_sampler.py`), because the number of rows of logits varies
independently of the number of tokens.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import NO_ADAPTER, Batch, Ints, Layout, Sampling, Setup
from crosswind.runtime import Decoder
from crosswind_cuda.kernels.rowwise import gather_rows
from crosswind_cuda.kernels.sampling import RECORD_WORDS
from crosswind_cuda.sampler import sampling_records
from crosswind_cuda.work_list import AttentionPlanner, WorkList

SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1024, 64), *range(1024, 2049, 128))
"""A larger step needs no graph: the GPU takes longer to run it than the host takes to launch its kernels."""

STAGING_BUFFERS = 3  # two steps may be in flight while a third is written

PADDING = np.array([[0], [0], [-1], [0], [NO_ADAPTER]])
"""The padding of each int64 column: index in the history, position, cache slot, tokens that need logits, and (as
int32) adapter slot. So a padding token reads the first token of row 0, and writes nothing."""


class ForwardKey(NamedTuple):
    tokens: int
    has_prefill: bool
    """Whether it launches the attention kernel for prompts and shared prefixes."""
    has_lora: bool


class StaticForward:
    """One buffer holds all inputs: sampling records, which end at a fixed offset, then columns, then work lists.

    Each group of layers has its own planner and work list. The first list follows the columns directly.
    """

    def __init__(self, setup: Setup, planners: Sequence[AttentionPlanner], history: Tensor) -> None:
        self._setup = setup
        self._planners = planners
        self._history = history
        self.token_sizes = _sizes_up_to(setup.max_num_batched_tokens)
        self.row_sizes = _sizes_up_to(setup.max_logit_rows)
        self._max_decode_tokens = _sizes_up_to(setup.max_num_seqs)[-1]
        tokens, rows = self.token_sizes[-1], self.row_sizes[-1]

        self._columns_offset = rows * RECORD_WORDS
        blocks = -(-setup.max_model_len // setup.block_size)
        sizes = [-(-planner.max_words(tokens, setup.max_num_seqs, blocks) // 4) * 4 for planner in planners]
        *self._other_offsets, words = (self._work_offset(tokens) + end for end in itertools.accumulate(sizes))
        self._inputs = history.new_zeros(words)
        self.hidden = history.new_zeros((rows, setup.spec.hidden_size), dtype=getattr(torch, setup.dtype))
        buffers = [torch.zeros(words, dtype=torch.int32, pin_memory=history.is_cuda) for _ in range(STAGING_BUFFERS)]
        self._staging = itertools.cycle([(staging, staging.numpy()) for staging in buffers])

    def graph_keys(self) -> list[ForwardKey]:
        shapes = [(tokens, False) for tokens in self.token_sizes if tokens <= self._max_decode_tokens]
        shapes += [(tokens, True) for tokens in self.token_sizes[1:]]
        lora = {False, self._setup.config.enable_lora}
        return sorted((ForwardKey(*shape, has_lora) for shape in shapes for has_lora in lora), reverse=True)

    def clear(self) -> None:
        """The inputs that one size of step leaves behind would be invalid indices for another."""
        self._inputs.zero_()

    def fits(self, layout: Layout) -> bool:
        return len(layout.slots) <= self.token_sizes[-1]

    def upload(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> tuple[ForwardKey, int]:
        """Send the inputs, in one copy for each work list. Returns the graph to run, and the padded rows of logits."""
        count, logit_rows, row_length = len(token_rows), len(sampling.rows), self._setup.max_model_len
        tokens, rows = _padded_size(self.token_sizes, count), _padded_size(self.row_sizes, logit_rows)
        plans = [planner.plan(layout, planner.prefill_programs(tokens)) for planner in self._planners]
        staging, words = next(self._staging)

        begin, work_offset = self._columns_offset - rows * RECORD_WORDS, self._work_offset(tokens)
        history_indices = sampling.rows * row_length + sampling.positions
        words[begin : self._columns_offset] = sampling_records(sampling, rows, history_indices).ravel()
        columns = words[self._columns_offset : work_offset].view(np.int64).reshape(len(PADDING), -1)
        columns[:] = PADDING
        columns[:3, :count] = token_rows * row_length + layout.position_ids, layout.position_ids, layout.slots
        columns[3, :logit_rows] = layout.lm_head_indices
        if has_lora := layout.adapter_slots is not None:
            columns[4].view(np.int32)[:count] = layout.adapter_slots
        for plan, offset in zip(plans, (work_offset, *self._other_offsets), strict=True):
            start, end = begin if offset == work_offset else offset, offset + len(plan.words)
            words[offset:end] = plan.words
            self._inputs[start:end].copy_(staging[start:end], non_blocking=True)
        return ForwardKey(tokens, any(plan.prefill_programs for plan in plans), has_lora), rows

    def run(self, key: ForwardKey, decoder: Decoder, kv_cache: Any) -> None:
        work_offset = self._work_offset(key.tokens)
        columns = self._inputs[self._columns_offset : work_offset].view(torch.int64).view(len(PADDING), -1)
        history_indices, position_ids, slots, logit_rows = columns[:4, : key.tokens]
        plans = []
        for planner, offset in zip(self._planners, (work_offset, *self._other_offsets), strict=True):
            prefill_programs = planner.prefill_programs(key.tokens) if key.has_prefill else 0
            plans.append(WorkList(self._inputs[offset:], planner.decode_programs(key.tokens), prefill_programs, True))
        unused: Any = None  # the kernels find tables and lengths in the work list
        batch = Batch(
            input_ids=self._history.view(-1).index_select(0, history_indices),
            position_ids=position_ids,
            is_prefill=key.has_prefill,
            kv_cache=kv_cache,
            block_tables=unused,
            slots=slots,
            input_lengths=unused,
            max_seq_len=unused,
            lm_head_indices=None,
            q_lens=unused,
            layout=unused,
            adapter_slots=columns[4].view(torch.int32)[: key.tokens] if key.has_lora else None,
            plan=plans[0],
        )
        batch.other_groups = [replace(batch, plan=plan) for plan in plans[1:]]
        gather_rows(decoder.hidden_states(batch), logit_rows[: len(self.hidden)], out=self.hidden)

    def records(self, rows: int) -> Tensor:
        return self._inputs[self._columns_offset - rows * RECORD_WORDS :]

    def _work_offset(self, tokens: int) -> int:
        # Columns of even length keep every array on a 16-byte boundary; Triton would compile anew for one that is not.
        return self._columns_offset + 2 * len(PADDING) * (tokens + tokens % 2)


def _sizes_up_to(most: int) -> tuple[int, ...]:
    return SIZES[: bisect.bisect_left(SIZES, most) + 1]


def _padded_size(sizes: tuple[int, ...], count: int) -> int:
    return sizes[bisect.bisect_left(sizes, count)]
