"""Paged attention on Atlas A2 and A3: one fused op serves prompts, chunks, decodes and any mix of them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch_npu
from torch import Tensor

from crosswind.backend import AttentionSpec, Batch, Layout, Setup, logger
from crosswind.runtime import TorchAttention, TorchDevice
from crosswind_ascend.fp8_cache import Fp8Cache

MAX_HEAD_SIZE = 256
MAX_SEQUENCES = 4096
MAX_CONTEXT = 262_144
MASK_SIZE = 2048  # the op reads this one mask in tiles, whatever the lengths
CAUSAL_FROM_LAST_KEY, BAND_FROM_LAST_KEY = 3, 4
SLOWER = "Using plain PyTorch, which is much slower"


class FusedCall(NamedTuple):
    """Neighbouring sequences that go to the op together. It takes their lengths as host lists."""

    sequences: slice
    tokens: slice
    query_ends: list[int]
    kv_lengths: list[int]


class FusedPlan(NamedTuple):
    calls: Callable[[int], list[FusedCall]]
    """From the number of blocks in the cache to the calls that each layer makes."""
    block_tables: Tensor | None
    """If they are not the batch's."""


class AscendAttention(TorchAttention):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        super().__init__(setup, device)
        self._mask = device.upload(np.triu(np.ones((MASK_SIZE, MASK_SIZE), np.int8), 1))
        self._fp8 = Fp8Cache(device.torch) if setup.config.fp8_kv_cache else None
        if self._fp8:
            logger.warning("This NPU has no FP8, so its fused attention cannot read the cache. %s.", SLOWER)
        self.longest_fused = 0 if self._fp8 else self._find_longest_fused()
        """A step with a longer context than this runs in plain PyTorch."""
        window = setup.spec.window
        self._band = window if window and window < min(self.longest_fused, setup.max_model_len) else None
        """The same in every step, however short its contexts, because a graph keeps the mode that it captured."""

    def plan(self, layout: Layout) -> FusedPlan:
        window, block_size, tables = self.setup.spec.window, self.setup.block_size, None
        if window and self.setup.split_cache and layout.input_lengths.max() > window:
            layout = without_freed_blocks(layout, window, block_size)
            tables = self.device.upload(layout.block_tables)
        return FusedPlan(functools.cache(functools.partial(split_calls, layout, block_size)), tables)

    def write(self, key: Tensor, value: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> None:
        if self._fp8:
            for cache, new in zip(layer_cache, (key, value), strict=True):
                self._fp8.write(cache, batch.slots, new)
        else:
            torch_npu.npu_scatter_pa_kv_cache(
                key.contiguous(), value.contiguous(), *layer_cache, batch.slots, cache_mode="Norm"
            )

    def attend(self, query: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        if batch.max_seq_len > self.longest_fused:
            return super().attend(query, layer_cache, batch)
        plan: FusedPlan = batch.plan
        tables = batch.block_tables if plan.block_tables is None else plan.block_tables
        outputs = [self._run(call, query, layer_cache, tables, self._band) for call in plan.calls(len(layer_cache[0]))]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _read(self, cache: Tensor, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        return self._fp8.read(cache, blocks).to(dtype) if self._fp8 else super()._read(cache, blocks, dtype)

    def _run(
        self, call: FusedCall, query: Tensor, layer_cache: Any, block_tables: Tensor, window: int | None
    ) -> Tensor:
        spec = self.setup.spec
        visible = {"sparse_mode": CAUSAL_FROM_LAST_KEY}
        if window:
            visible = {"sparse_mode": BAND_FROM_LAST_KEY, "pre_tokens": window - 1, "next_tokens": 0}
        # Left in four dimensions, a cache would be read as [blocks, KV heads, block size, head size].
        key_cache, value_cache = (cache.flatten(2) for cache in layer_cache)
        output, _ = torch_npu.npu_fused_infer_attention_score(
            query[call.tokens].contiguous(),
            key_cache,
            value_cache,
            atten_mask=self._mask,
            actual_seq_lengths=call.query_ends,
            actual_seq_lengths_kv=call.kv_lengths,
            block_table=block_tables[call.sequences],
            num_heads=spec.num_heads,
            num_key_value_heads=spec.num_kv_heads,
            scale=spec.attention.scale or spec.head_size**-0.5,
            input_layout="TND",
            block_size=self.setup.block_size,
            **visible,
        )
        return output

    def _find_longest_fused(self) -> int:
        spec = cast(AttentionSpec, self.setup.spec.attention)
        if spec.soft_cap or spec.sinks:
            lacking = "soft cap" if spec.soft_cap else "sinks"
            logger.warning("This backend's fused attention has no %s, which this model needs. %s.", lacking, SLOWER)
            return 0
        if refusal := self._probe_op(window=None):
            message = "The NPU's fused attention refuses this model's heads, of size %d (%s). %s."
            logger.warning(message, spec.head_size, refusal, SLOWER)
            return 0
        if spec.window and (refusal := self._probe_op(window=2)):
            message = "The NPU's fused attention cannot slide a window (%s). %s, past %d tokens."
            logger.warning(message, refusal, SLOWER, spec.window)
            return min(spec.window, MAX_CONTEXT)
        return MAX_CONTEXT

    def _probe_op(self, window: int | None) -> str | None:
        """Why the fused op cannot serve this model, or None. CANN's releases differ, so this makes a test call.

        Its documents leave open whether a band counts a token's own key, and say that a lone query has no band.
        """
        spec = self.setup.spec
        if spec.head_size > MAX_HEAD_SIZE:
            return f"it takes sizes up to {MAX_HEAD_SIZE}"
        zeros = functools.partial(torch.zeros, dtype=getattr(torch, self.setup.dtype), device=self.device.torch)
        # All scores are equal and each value is its position, so an output is the mean of the positions seen.
        keys, length = zeros(1, self.setup.block_size, spec.num_kv_heads, spec.head_size), 5
        values = keys + self.device.upload(np.arange(keys.shape[1], dtype=np.float32)).to(keys.dtype)[:, None, None]
        for count in (2, 1):
            call, query = (
                FusedCall(slice(1), slice(count), [count], [length]),
                zeros(count, spec.num_heads, spec.head_size),
            )
            try:
                mean = self._run(call, query, (keys, values), zeros(1, 1, dtype=torch.int32), window)[-1, 0, 0].item()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                return str(error).strip()
            seen, expected = 2 * (length - mean) - 1, window or length
            if not abs(seen - expected) < 0.5:
                return f"in a test call, a token saw {seen:.0f} keys in place of {expected}"
        return None


def without_freed_blocks(layout: Layout, window: int, block_size: int) -> Layout:
    """As if each sequence began at the first block that its window reaches.

    The op may read the keys that it masks, and a freed block may hold NaN.
    """
    skipped = np.maximum(layout.input_lengths - layout.q_lens + 1 - window, 0) // block_size
    lengths = layout.input_lengths - skipped * block_size
    columns = np.minimum(
        skipped[:, None] + np.arange(-(-lengths.max() // block_size)), layout.block_tables.shape[1] - 1
    )
    return replace(layout, input_lengths=lengths, block_tables=np.take_along_axis(layout.block_tables, columns, axis=1))


def split_calls(layout: Layout, block_size: int, num_blocks: int) -> list[FusedCall]:
    """Nearly always one call. But a call may not name more blocks than the cache has, and shared prefixes can."""
    blocks_before = np.concatenate([[0], (-(-layout.input_lengths // block_size)).cumsum()])
    tokens_before = np.concatenate([[0], layout.q_lens.cumsum()])
    calls, first = [], 0
    while first < len(layout.q_lens):
        fitting = int(blocks_before.searchsorted(blocks_before[first] + num_blocks, "right")) - 1
        end = min(max(fitting, first + 1), first + MAX_SEQUENCES)
        tokens = slice(int(tokens_before[first]), int(tokens_before[end]))
        query_ends = tokens_before[first + 1 : end + 1] - tokens.start
        calls.append(
            FusedCall(slice(first, end), tokens, query_ends.tolist(), layout.input_lengths[first:end].tolist())
        )
        first = end
    return calls
