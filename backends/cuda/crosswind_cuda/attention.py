"""Paged attention on the Triton kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from crosswind.backend import Batch, Layout, Setup
from crosswind.runtime import TorchAttention, TorchDevice
from crosswind_cuda import card
from crosswind_cuda.kernels.attention import attend, merge
from crosswind_cuda.kernels.rowwise import new_rows
from crosswind_cuda.tiles import attention_tiles, shallow
from crosswind_cuda.work_list import Planner


class Launches(NamedTuple):
    """A work list on the device, and the grids that run it. Programs for which it has no work end at once."""

    work: Tensor
    narrow_programs: int
    wide_programs: int
    has_parts: bool


class CudaAttention(TorchAttention):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        super().__init__(setup, device)
        spec, itemsize = setup.spec, getattr(torch, setup.dtype).itemsize
        cache_itemsize = 1 if setup.config.fp8_kv_cache else itemsize
        self._narrow, self._wide = tiles = attention_tiles(spec, setup.block_size, itemsize, cache_itemsize)
        self.planner = Planner(spec, setup.block_size, cache_itemsize, tiles, card.current().processors)
        slots = self.planner.most_parts(setup.max_num_seqs)
        self._parts = torch.empty((slots, spec.num_heads, spec.head_size), dtype=torch.float32, device=device.torch)
        self._part_masses = self._parts.new_empty(slots, spec.num_heads)

    def plan(self, layout: Layout) -> Launches:
        work = self.planner.plan(layout)
        return Launches(self.device.upload(work.words), work.narrow_programs, work.wide_programs, work.has_parts)

    def write(self, key: Tensor, value: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> None:
        """For use alone: in the decoder, the RoPE kernel writes."""
        super().write(key, value, [cache.transpose(1, 2) for cache in layer_cache], batch)

    def attend(self, query: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        plan: Launches = batch.plan
        if query.stride()[1:] != (query.shape[2], 1):
            query = query.contiguous()
        results = (new_rows(query, *query.shape), self._parts, self._part_masses)
        narrow = shallow(self._narrow) if query.shape[0] == 1 else self._narrow
        for programs, tile in ((plan.wide_programs, self._wide), (plan.narrow_programs, narrow)):
            if programs:
                attend(plan.work, programs, query, layer_cache, results, self.setup.spec.window, tile)
        if plan.has_parts:
            merge(plan.work, results)
        return results[0]
