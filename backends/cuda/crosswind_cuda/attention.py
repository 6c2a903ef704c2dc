"""Paged attention on the Triton kernels, and the KV cache's layout for them."""

from typing import Any, cast

import torch
from torch import Tensor

from crosswind.backend import AttentionSpec, Batch, Layout, Setup
from crosswind.runtime import TorchAttention, TorchCacheEngine, TorchDevice
from crosswind_cuda import gpu
from crosswind_cuda.kernels.attention import attend, merge
from crosswind_cuda.kernels.cache_write import write_cache
from crosswind_cuda.kernels.rowwise import empty_padded
from crosswind_cuda.tiles import attention_tiles
from crosswind_cuda.work_list import AttentionPlanner, WorkList


class CudaCacheEngine(TorchCacheEngine):
    def block_shape(self) -> tuple[int, ...]:
        """Head before token, so that the tile that one program reads is contiguous."""
        return self.setup.spec.num_kv_heads, self.setup.block_size, self.setup.spec.head_size


class CudaAttention(TorchAttention):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        super().__init__(setup, device)
        self._spec = cast(AttentionSpec, setup.spec.attention)
        spec, itemsize = setup.spec, getattr(torch, setup.dtype).itemsize
        cache_itemsize = 1 if setup.config.fp8_kv_cache else itemsize
        self._decode_tile, self._prefill_tile = tiles = attention_tiles(
            spec, setup.block_size, itemsize, cache_itemsize
        )
        self.planner = AttentionPlanner(spec, setup.block_size, cache_itemsize, tiles, gpu.current().num_sms)
        slots = self.planner.max_parts(setup.max_num_seqs)
        self._parts = torch.empty((slots, spec.num_heads, spec.head_size), dtype=torch.float32, device=device.torch)
        self._part_lse = self._parts.new_empty(slots, spec.num_heads)

    def plan(self, layout: Layout) -> WorkList:
        return self.planner.plan(layout).uploaded(self.device)

    def write(self, key: Tensor, value: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> None:
        """The decoder does not call this: its RoPE kernel writes the cache."""
        write_cache(key.contiguous(), value.contiguous(), layer_cache, batch.slots)

    def read(self, layer_cache: Any, blocks: Tensor) -> tuple[Tensor, Tensor]:
        return super().read([cache.transpose(1, 2) for cache in layer_cache], blocks)

    def attend(self, query: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        return self.attend_fused(query, None, None, layer_cache, batch)

    def attend_with_sinks(self, query: Tensor, sinks: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        return self.attend_fused(query, sinks, None, layer_cache, batch)

    def attend_fused(
        self, query: Tensor, sinks: Tensor | None, gates: Tensor | None, layer_cache: Any, batch: Batch[Tensor]
    ) -> Tensor:
        """The output is multiplied by the sigmoid of `gates`, which have the shape and the strides of `query`."""
        return self.attend_planned(query, sinks, gates, layer_cache, batch.plan)

    def attend_planned(
        self, query: Tensor, sinks: Tensor | None, gates: Tensor | None, layer_cache: Any, plan: WorkList
    ) -> Tensor:
        if query.stride()[1:] != (query.shape[2], 1):
            query = query.contiguous()
        results = (empty_padded(query, *query.shape), self._parts, self._part_lse)
        # Shared memory comes out of L1, which the matvecs that overlap with a one-token step need for their loads.
        decode_tile = self._decode_tile._replace(stages=2) if query.shape[0] == 1 else self._decode_tile
        for programs, tile in ((plan.prefill_programs, self._prefill_tile), (plan.decode_programs, decode_tile)):
            if programs:
                attend(plan.words, programs, query, layer_cache, results, self._spec, tile, sinks, gates)
        if plan.has_parts:
            merge(plan.words, results, gates)
        return results[0]
