"""Multi-head latent attention on the Triton kernels.

Attention reads the latents themselves, with `kv_up` absorbed into the queries and the outputs. That needs the fewest
bytes, but twice the arithmetic. So outside graphs, long prompts expand their keys and values into a temporary cache.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import AttentionSpec, Ints, LatentAttentionSpec, Layout, Setup
from crosswind.runtime import TorchAttention, TorchDevice
from crosswind_cuda import gpu
from crosswind_cuda.attention import CudaAttention
from crosswind_cuda.kernels.attention import merge
from crosswind_cuda.kernels.latent_attention import attend_latent
from crosswind_cuda.kernels.latent_projections import expand_latents, multiply_heads
from crosswind_cuda.tiles import latent_tiles
from crosswind_cuda.work_list import AttentionPlanner, WorkList

EXPANDED_BLOCK_SIZE = 128
EXPANDED_STEPS = 2  # the temporary cache has room for the tokens of this many full steps


class SplitPlan(NamedTuple):
    """For a step whose last sequences are expanded."""

    absorbed_tokens: int
    absorbed: WorkList | None
    expanded: WorkList
    slots: Tensor
    """For each token of the temporary cache, the slot of its latent, or -1."""


class LatentAttention(TorchAttention):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        super().__init__(setup, device)
        self._spec = spec = cast(LatentAttentionSpec, setup.spec.layer.mixer)
        dtype = getattr(torch, setup.dtype)
        cache_itemsize = 1 if setup.config.fp8_kv_cache else dtype.itemsize
        self._tiles = latent_tiles(spec, setup.block_size, dtype.itemsize, cache_itemsize)
        # The planner takes each group of heads for a KV head. Together their keys and values are one latent.
        self._groups = groups = -(-spec.num_heads // self._tiles[0].rows)
        grouped = AttentionSpec(groups * -(-spec.num_heads // groups), groups, spec.head_size // 2 // groups, spec.rope)
        shape = _with_mixer(setup, grouped).spec, setup.block_size, cache_itemsize, self._tiles
        # A part is as wide as a latent for every head, so smaller shares would cost more than they even out.
        self.planner = AttentionPlanner(*shape, gpu.current().num_sms, taper=False)
        parts = self.planner.max_parts(setup.max_num_seqs), spec.num_heads
        self._parts = torch.empty((*parts, spec.latent_size), dtype=torch.float32, device=device.torch)
        self._part_lse = self._parts.new_empty(parts)

        head_size = spec.nope_size + spec.rope_size
        blocks = EXPANDED_STEPS * setup.max_num_batched_tokens // EXPANDED_BLOCK_SIZE
        blocks *= dtype.itemsize == 2 and spec.value_size <= head_size <= 256 and not spec.indexer
        block = spec.num_heads, EXPANDED_BLOCK_SIZE, head_size
        self._expanded_cache = torch.empty((2, blocks, *block), dtype=dtype, device=device.torch)
        if blocks:
            mixer = AttentionSpec(spec.num_heads, spec.num_heads, head_size, spec.rope, scale=spec.scale)
            config = replace(setup.config, kv_cache_dtype="auto")
            own = replace(_with_mixer(setup, mixer), config=config, block_size=EXPANDED_BLOCK_SIZE, max_num_seqs=blocks)
            self._expanded_attention = CudaAttention(own, device)

    def plan(self, layout: Layout) -> WorkList | SplitPlan:
        first = self._first_expanded(layout)
        if first == len(layout.q_lens):
            return self._plan_absorbed(layout)
        head = self._plan_absorbed(_select(layout, slice(first), self.setup.block_size)) if first else None
        tail = _select(layout, slice(first, None), self.setup.block_size)
        # In the temporary cache, each sequence has whole blocks, right after those of the sequence before it.
        counts = -(-tail.input_lengths // EXPANDED_BLOCK_SIZE)
        tables = np.minimum((counts.cumsum() - counts)[:, None] + np.arange(counts.max()), counts.sum() - 1)
        expanded = _select(replace(tail, block_tables=tables.astype(np.int32)), slice(None), EXPANDED_BLOCK_SIZE)
        slots = np.full(counts.sum() * EXPANDED_BLOCK_SIZE, -1)
        slots[_context_slots(expanded, EXPANDED_BLOCK_SIZE)] = _context_slots(tail, self.setup.block_size)
        plan = self._expanded_attention.plan(expanded)
        return SplitPlan(len(layout.slots) - len(tail.slots), head, plan, self.device.upload(slots))

    def mix(
        self, query: Tensor, kv_up: Tensor, cache: Tensor, plan: WorkList | SplitPlan, chosen: Any = None
    ) -> Tensor:
        """From the rotated queries to [tokens, heads, value size]. The cache must hold this step's latents already."""
        if not isinstance(plan, SplitPlan):
            return self._attend_absorbed(query, kv_up, cache, plan, chosen)
        first, rest = query.tensor_split([plan.absorbed_tokens])
        out = self._attend_expanded(rest, kv_up, cache, plan.expanded, plan.slots)
        if plan.absorbed is None:
            return out.contiguous()
        return torch.cat([self._attend_absorbed(first, kv_up, cache, plan.absorbed), out])

    def sum_latents(self, queries: tuple[Tensor, Tensor], cache: Tensor, plan: WorkList, chosen: Any) -> Tensor:
        """`queries` are the absorbed parts and the RoPE parts. `chosen` is for a subclass with an indexer."""
        results = torch.empty_like(queries[0]), self._parts, self._part_lse
        for programs, tile in zip((plan.decode_programs, plan.prefill_programs), self._tiles, strict=True):
            if programs:
                attend_latent(plan.words, (self._groups, programs), queries, cache, results, self._spec, tile)
        if plan.has_parts:
            merge(plan.words, results)
        return results[0]

    def compile_expanded(self, kv_up: Tensor, cache: Tensor) -> None:
        """Within `compile_only`, launches the kernels that no graph has."""
        if self._expanded_cache.numel():
            slots = cache.new_zeros(EXPANDED_BLOCK_SIZE, dtype=torch.int64)
            plan = self._expanded_attention.planner.graph_plan(slots.int(), len(slots), has_prefill=True)
            self._attend_expanded(self._expanded_cache[0, 0].transpose(0, 1), kv_up, cache, plan, slots)

    def _attend_expanded(self, query: Tensor, kv_up: Tensor, cache: Tensor, plan: WorkList, slots: Tensor) -> Tensor:
        expand_latents(slots, cache, kv_up, self._expanded_cache, self._spec)
        out = self._expanded_attention.attend_planned(query, None, None, tuple(self._expanded_cache), plan)
        return out[..., : self._spec.value_size]

    def _attend_absorbed(
        self, query: Tensor, kv_up: Tensor, cache: Tensor, plan: WorkList, chosen: Any = None
    ) -> Tensor:
        spec = self._spec
        key_up, value_up = kv_up.unflatten(0, (spec.num_heads, -1)).tensor_split([spec.nope_size], dim=1)
        queries = multiply_heads(query[..., : spec.nope_size], key_up), query[..., spec.nope_size :]
        return multiply_heads(self.sum_latents(queries, cache, plan, chosen), value_up.mT)

    def _plan_absorbed(self, layout: Layout) -> WorkList:
        return self.planner.plan(layout).uploaded(self.device)

    def _first_expanded(self, layout: Layout) -> int:
        """The sequence from which on expanding saves the most arithmetic, and fits. Prompts tend to come last."""
        spec, q_lens, lengths = self._spec, layout.q_lens[::-1].astype(float), layout.input_lengths[::-1]
        blocks = -(-lengths // EXPANDED_BLOCK_SIZE)
        pairs, up_size = q_lens * (lengths - q_lens / 2), spec.nope_size + spec.value_size
        # Absorbing `kv_up` costs each query as much as expanding costs each key.
        saved = pairs * (2 * spec.latent_size - up_size)
        saved += (q_lens - blocks * EXPANDED_BLOCK_SIZE) * spec.latent_size * up_size
        fitting = saved.cumsum()[blocks.cumsum() <= self._expanded_cache.shape[1]]
        return len(q_lens) - int(np.append(0, fitting).argmax())


def _select(layout: Layout, sequences: slice, block_size: int) -> Layout:
    q_lens = layout.q_lens[sequences]
    starts = layout.input_lengths[sequences] - q_lens
    return Layout.build(starts, q_lens, q_lens, layout.block_tables[sequences], block_size)


def _context_slots(layout: Layout, block_size: int) -> Ints:
    """The slots of all the sequences' tokens, old and new."""
    zeros = np.zeros_like(layout.q_lens)
    return Layout.build(zeros, layout.input_lengths, zeros, layout.block_tables, block_size).slots


def _with_mixer(setup: Setup, mixer: AttentionSpec) -> Setup:
    """As if this rank's part of the model were a whole one, with that attention."""
    return replace(setup, whole=setup.spec.with_layers([replace(setup.spec.layer, mixer=mixer)]), rank=0, ranks=1)
