"""The gated delta net for a whole batch at once. `crosswind.models.blocks.gated_delta` has its mathematics."""

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Batch, GatedDeltaSpec, Ints, Layout, Setup, logger
from crosswind.runtime import TorchAttention, TorchDevice
from crosswind_ascend import delta_rule

L2_EPS = 1e-6
MAX_STATE_VALUES = 1 << 25  # a few copies of the states in use must fit in the memory that the cache leaves over


class Chunks(NamedTuple):
    """A run of neighbouring tokens from each of some sequences."""

    tokens: Tensor
    slots: Tensor
    lengths: list[int]
    lengths_on_device: Tensor
    is_new: Tensor
    """[sequences, 1]: whether the slot holds nothing yet."""
    inputs: Tensor
    """[convolution width, tokens]: each token's inputs, as rows of all the histories followed by all the tokens."""
    last_inputs: Tensor | None
    """Likewise, each sequence's next history. None for drafts, which may be rejected and so change no state."""


class DeltaPlan(NamedTuple):
    decodes: Tensor
    """The tokens that continue their sequence by one. They run first."""
    chunks: list[Chunks]


class AscendDeltaRule(TorchAttention):
    """Takes the place of attention in a recurrent layer."""

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        super().__init__(setup, device)
        self._spec = spec = cast(GatedDeltaSpec, setup.spec.layer.mixer)
        self._at_once = max(1, MAX_STATE_VALUES // (spec.value_heads * spec.key_size * spec.value_size))
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        if setup.dtype != "bfloat16":
            logger.warning("The NPU's gated delta rule needs bfloat16. Using plain PyTorch, which is slower.")
        self._fuses_chunks = setup.dtype == "bfloat16" and delta_rule.passes_chunks_self_check(spec, device.torch)
        self._fuses_decodes = setup.dtype == "bfloat16" and delta_rule.passes_step_self_check(spec, device.torch)
        history_size = (spec.conv_width - 1) * spec.conv_channels
        self._row_size = math.gcd(history_size, spec.value_heads * spec.key_size * spec.value_size)
        self._history_rows = device.upload(np.arange(history_size // self._row_size))
        """With the pool cut into rows of `_row_size`, those of the first slot's history."""

    def plan(self, layout: Layout) -> DeltaPlan:
        drafts = np.zeros_like(layout.q_lens) if layout.draft_counts is None else layout.draft_counts
        starts, lengths = layout.q_lens.cumsum() - layout.q_lens, layout.q_lens - drafts
        is_decode = (lengths == 1) & (layout.position_ids[starts] > 0)

        def pieces(chosen: Ints) -> list[Ints]:
            (indices,) = chosen.nonzero()
            return [indices[first : first + self._at_once] for first in range(0, len(indices), self._at_once)]

        chunks = [self._plan_chunks(layout, starts[each], lengths[each], saves=True) for each in pieces(~is_decode)]
        chunks += [
            self._plan_chunks(layout, (starts + lengths)[each], drafts[each], saves=False) for each in pieces(drafts)
        ]
        return DeltaPlan(self.device.upload(starts[is_decode]), chunks)

    def mix(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, conv: Tensor, layer_cache: Any, batch: Batch[Tensor]
    ) -> Tensor:
        """The convolution of `qkv` and the delta rule, from float32 to [tokens, heads, size] in the model's dtype."""
        if not batch.is_prefill:
            return self._decode(qkv, log_decay, beta, conv, layer_cache, batch.slots)
        plan: DeltaPlan = batch.plan
        output = qkv.new_empty((len(qkv), self._spec.value_heads, self._spec.value_size), dtype=self._dtype)
        if len(tokens := plan.decodes):
            inputs = qkv[tokens], log_decay[tokens], beta[tokens]
            output[tokens] = self._decode(*inputs, conv, layer_cache, batch.slots[tokens])
        for chunks in plan.chunks:
            inputs = qkv[chunks.tokens], log_decay[chunks.tokens], beta[chunks.tokens]
            output[chunks.tokens] = self._run_chunks(*inputs, conv, layer_cache, chunks).to(self._dtype)
        return output

    def _decode(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, conv: Tensor, layer_cache: list[Tensor], slots: Tensor
    ) -> Tensor:
        """One token of each sequence. The host need know nothing about them, so a graph can capture this."""
        # A graph's padding rows share one slot, so a step may have more rows than the pool has slots.
        run, size = (
            (self._fused_decode, len(layer_cache[0])) if self._fuses_decodes else (self._plain_decode, self._at_once)
        )
        pieces = (slice(first, first + size) for first in range(0, len(qkv), size))
        outputs = [run(qkv[each], log_decay[each], beta[each], conv, layer_cache, slots[each]) for each in pieces]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(self._dtype)

    def _fused_decode(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, conv: Tensor, layer_cache: list[Tensor], slots: Tensor
    ) -> Tensor:
        """Only the histories are copied. The op updates the states where they are."""
        pool = _whole_slots(layer_cache)
        rows, (_, states) = pool.view(-1, self._row_size), _split(pool, layer_cache)
        own = torch.add(self._history_rows, slots[:, None], alpha=len(rows) // len(pool)).flatten()
        inputs = torch.cat([rows.index_select(0, own).view(len(qkv), -1, qkv.shape[1]), qkv[:, None]], dim=1)
        rows.index_copy_(0, own, inputs[:, 1:].reshape(len(own), -1))
        return delta_rule.fused_step(*self._heads((inputs * conv.T).sum(1)), log_decay, beta, states, slots)

    def _plain_decode(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, conv: Tensor, layer_cache: list[Tensor], slots: Tensor
    ) -> Tensor:
        pool = _whole_slots(layer_cache)
        history, state = _split(pool.index_select(0, slots), layer_cache)
        inputs = torch.cat([history, qkv[:, None]], dim=1)
        output, state = delta_rule.plain_step(*self._heads((inputs * conv.T).sum(1)), log_decay, beta, state)
        pool.index_copy_(0, slots, torch.cat([inputs[:, 1:].flatten(1), state.flatten(1)], dim=1))
        return output

    def _run_chunks(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, conv: Tensor, layer_cache: list[Tensor], chunks: Chunks
    ) -> Tensor:
        pool = _whole_slots(layer_cache)
        history, state = _split(pool.index_select(0, chunks.slots).masked_fill_(chunks.is_new, 0), layer_cache)
        inputs, mixed = torch.cat([history.flatten(0, 1), qkv]), torch.zeros_like(qkv)
        for rows, weight in zip(chunks.inputs, conv.T, strict=True):
            mixed.addcmul_(inputs[rows], weight)
        if self._fuses_chunks:
            output, state = delta_rule.fused_chunks(
                *self._heads(mixed), log_decay, beta, state, chunks.lengths_on_device
            )
        else:
            output, state = delta_rule.plain_chunks(*self._heads(mixed), log_decay, beta, state, chunks.lengths)
        if chunks.last_inputs is not None:
            saved = torch.cat([inputs[chunks.last_inputs].flatten(1), state.flatten(1)], dim=1)
            pool.index_copy_(0, chunks.slots, saved)
        return output

    def _heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the convolution's output to queries, keys and values. The first two have length 1."""
        spec = self._spec
        heads, value = functional.silu(mixed).tensor_split([2 * spec.key_heads * spec.key_size], dim=1)
        heads = heads.unflatten(1, (-1, spec.key_size))
        query, key = (heads * (heads.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()).chunk(2, dim=1)
        return query, key, value.unflatten(1, (-1, spec.value_size))

    def _plan_chunks(self, layout: Layout, starts: Ints, lengths: Ints, saves: bool) -> Chunks:
        kept, upload = self._spec.conv_width - 1, self.device.upload
        sequences, before = np.arange(len(starts)), lengths.cumsum() - lengths
        owners = sequences.repeat(lengths)
        offsets = np.arange(len(owners)) - before[owners]

        def row(owner: Ints, offset: Ints) -> Ints:
            """A negative offset from a run's start lies in its history."""
            return offset + np.where(offset < 0, (owner + 1) * kept, len(starts) * kept + before[owner])

        return Chunks(
            tokens=upload(starts[owners] + offsets),
            slots=upload(layout.slots[starts].astype(np.int64)),
            lengths=lengths.tolist(),
            lengths_on_device=upload(lengths.astype(np.int32)),
            is_new=upload(layout.position_ids[starts, None] == 0),
            inputs=upload(row(owners, offsets + np.arange(-kept, 1)[:, None])),
            last_inputs=upload(row(sequences[:, None], lengths[:, None] + np.arange(-kept, 0))) if saves else None,
        )


def _whole_slots(layer_cache: list[Tensor]) -> Tensor:
    """Each slot's history and state as one row. Apart they are not contiguous, so CANN would copy the whole pool."""
    history, state = layer_cache
    width = history.shape[1:].numel() + state.shape[1:].numel()
    assert state.storage_offset() - history.storage_offset() == history.shape[1:].numel()
    return history.as_strided((len(history), width), (width, 1))


def _split(rows: Tensor, layer_cache: list[Tensor]) -> list[Tensor]:
    """Whole slots as their histories and their states, which this backend keeps transposed."""
    shapes = layer_cache[0].shape[1:], layer_cache[1].mT.shape[1:]
    parts = rows.split([shape.numel() for shape in shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
