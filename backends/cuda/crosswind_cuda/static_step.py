"""A step that reads and writes only fixed buffers, padded to one of a few sizes, so that a graph can replay it.

It has two halves, because a step's tokens and its rows of logits vary apart. The *trunk* reads the tokens and runs the
layers. The *tail*, in `static_tail.py`, does the rest.
"""

import bisect
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import NO_ADAPTER, Batch, Ints, Layout, Sampling, Setup
from crosswind.runtime import Decoder
from crosswind_cuda.attention import Launches
from crosswind_cuda.kernels.rowwise import gather_rows
from crosswind_cuda.kernels.sampling import RECORD_WORDS
from crosswind_cuda.sampler import sampling_records
from crosswind_cuda.work_list import Planner

SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1024, 64), *range(1024, 2049, 128))
"""Past the last, a step takes the GPU longer than launching its kernels one by one takes the host."""

STAGES = 3  # host buffers: two steps may be in flight while a third is written

PADDING = np.array([[0], [0], [-1], [0], [NO_ADAPTER]])
"""Of the int64 columns: a token's place in the history, its position, its slot in the cache, the tokens that need
logits, and, as int32, its adapter's slot. So padding reads the first row's first token, and writes nothing."""


class Trunk(NamedTuple):
    tokens: int
    wide: bool
    """Whether it launches the attention kernel for prompts and shared prefixes."""
    adapted: bool
    """Whether any token has a LoRA adapter."""


class StaticStep:
    """The inputs are sampling records, which end at a fixed offset; each token's columns; and the work list."""

    def __init__(self, setup: Setup, planner: Planner, history: Tensor) -> None:
        self._setup = setup
        self._planner = planner
        self._history = history
        self.token_sizes = _sizes_up_to(setup.max_num_batched_tokens)
        self.row_sizes = _sizes_up_to(setup.max_logit_rows)
        self._most_decoding = _sizes_up_to(setup.max_num_seqs)[-1]
        tokens, rows = self.token_sizes[-1], self.row_sizes[-1]

        self._middle = rows * RECORD_WORDS
        blocks = -(-setup.max_model_len // setup.block_size)
        words = self._work_offset(tokens) + planner.most_words(tokens, setup.max_num_seqs, blocks)
        self._inputs = history.new_zeros(words)
        self.hidden = history.new_zeros((rows, setup.spec.hidden_size), dtype=getattr(torch, setup.dtype))
        stages = [torch.zeros(words, dtype=torch.int32, pin_memory=history.is_cuda) for _ in range(STAGES)]
        self._stages = itertools.cycle([(stage, stage.numpy()) for stage in stages])

    def trunks(self) -> list[Trunk]:
        shapes = [(tokens, False) for tokens in self.token_sizes if tokens <= self._most_decoding]
        shapes += [(tokens, True) for tokens in self.token_sizes[1:]]
        return [Trunk(*shape, adapted) for shape in shapes for adapted in {False, self._setup.config.enable_lora}]

    def clear(self) -> None:
        """What one size of step left in the inputs would be wild indices to another."""
        self._inputs.zero_()

    def fits(self, layout: Layout) -> bool:
        return len(layout.slots) <= self.token_sizes[-1]

    def upload(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> tuple[Trunk, int]:
        """Send a step's inputs in one copy. Returns the trunk to run, and the tail's rows."""
        count, wanted, row_length = len(token_rows), len(sampling.rows), self._setup.max_model_len
        tokens, rows = _fit(self.token_sizes, count), _fit(self.row_sizes, wanted)
        work = self._planner.plan(layout, self._planner.wide_programs(tokens))
        stage, words = next(self._stages)

        begin, work_offset = self._middle - rows * RECORD_WORDS, self._work_offset(tokens)
        end = work_offset + len(work.words)
        places = sampling.rows * row_length + sampling.positions
        words[begin : self._middle] = sampling_records(sampling, rows, places).ravel()
        columns = words[self._middle : work_offset].view(np.int64).reshape(len(PADDING), -1)
        columns[:] = PADDING
        columns[:3, :count] = token_rows * row_length + layout.position_ids, layout.position_ids, layout.slots
        columns[3, :wanted] = layout.lm_head_indices
        if adapted := layout.adapter_slots is not None:
            columns[4].view(np.int32)[:count] = layout.adapter_slots
        words[work_offset:end] = work.words
        self._inputs[begin:end].copy_(stage[begin:end], non_blocking=True)
        return Trunk(tokens, work.wide_programs > 0, adapted), rows

    def run_trunk(self, trunk: Trunk, decoder: Decoder, kv_cache: Any) -> None:
        work_offset, planner = self._work_offset(trunk.tokens), self._planner
        columns = self._inputs[self._middle : work_offset].view(torch.int64).view(len(PADDING), -1)
        places, position_ids, slots, wanted = columns[:4, : trunk.tokens]
        wide_programs = planner.wide_programs(trunk.tokens) if trunk.wide else 0
        unused: Any = None  # the kernels find tables and lengths in the work list
        batch = Batch(
            input_ids=self._history.view(-1).index_select(0, places),
            position_ids=position_ids,
            is_prefill=trunk.wide,
            kv_cache=kv_cache,
            block_tables=unused,
            slots=slots,
            input_lengths=unused,
            max_seq_len=unused,
            lm_head_indices=None,
            q_lens=unused,
            layout=unused,
            adapter_slots=columns[4].view(torch.int32)[: trunk.tokens] if trunk.adapted else None,
            plan=Launches(
                self._inputs[work_offset:], planner.narrow_programs(trunk.tokens), wide_programs, has_parts=True
            ),
        )
        gather_rows(decoder.hidden_states(batch), wanted[: len(self.hidden)], out=self.hidden)

    def records(self, rows: int) -> Tensor:
        return self._inputs[self._middle - rows * RECORD_WORDS :]

    def _work_offset(self, tokens: int) -> int:
        # Columns of even length keep every array on a 16-byte boundary; Triton would compile anew for one that is not.
        return self._middle + 2 * len(PADDING) * (tokens + tokens % 2)


def _sizes_up_to(most: int) -> tuple[int, ...]:
    return SIZES[: bisect.bisect_left(SIZES, most) + 1]


def _fit(sizes: tuple[int, ...], count: int) -> int:
    return sizes[bisect.bisect_left(sizes, count)]
