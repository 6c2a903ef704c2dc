"""The KV cache as one tensor on the device, and its swap space on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import BlockPairs, CacheEngine, Setup
from crosswind.models.blocks import blocks_of
from crosswind.runtime.device import TorchDevice, can_pin

MAX_BYTES_AT_ONCE = 64 << 20  # blocks are gathered before they move, in memory that the cache has left over


class TorchCacheEngine(CacheEngine):
    """`kv_cache` is a (key, value) pair for each layer, each [blocks, *block_shape].

    Under latent attention the two are one tensor. An FP8 cache is uint8, and holds the bits of
    float8_e4m3fn values with no scale.
    """

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self.setup = setup
        self.device = device
        self.dtype: torch.dtype = torch.uint8 if setup.config.fp8_kv_cache else getattr(torch, setup.dtype)
        mixer, _ = blocks_of(setup.spec.layer)
        self._leading = setup.spec.num_layers, len(mixer.cache_shapes)
        self.bytes_per_block = math.prod(self._leading) * math.prod(self.block_shape()) * self.dtype.itemsize
        self.release()

    def block_shape(self) -> tuple[int, ...]:
        return self.setup.block_size, self.setup.spec.num_kv_heads, self.setup.spec.head_size

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self.release()
        leading, block = self._leading, self.block_shape()
        # Left uninitialised, so that host memory is touched only as it is used.
        self.blocks = torch.empty((*leading, num_blocks, *block), dtype=self.dtype, device=self.device.torch)
        pinned = num_host_blocks > 0 and can_pin(self.device)
        self.host_blocks = torch.empty((num_host_blocks, *leading, *block), dtype=self.dtype, pin_memory=pinned)
        self.kv_cache = [(tensors[0], tensors[-1]) for tensors in self.blocks]

    def release(self) -> None:
        self.blocks = self.host_blocks = torch.empty(0)
        self.kv_cache = []

    def copy(self, pairs: BlockPairs) -> None:
        for sources, destinations in self._in_groups(pairs):
            self._scatter(destinations, self._gather(sources))

    def swap_out(self, pairs: BlockPairs) -> None:
        for sources, destinations in self._in_groups(pairs):
            for destination, block in zip(destinations, self._gather(sources).contiguous(), strict=True):
                self.host_blocks[destination].copy_(block, non_blocking=True)

    def swap_in(self, pairs: BlockPairs) -> None:
        for sources, destinations in self._in_groups(pairs):
            blocks = [self.host_blocks[source].to(self.device.torch, non_blocking=True) for source in sources]
            self._scatter(destinations, torch.stack(blocks))

    def _gather(self, blocks: tuple[int, ...]) -> Tensor:
        """[blocks, layers, 2, *block_shape], which is the host's layout."""
        return self.blocks.index_select(2, self.device.upload(np.array(blocks))).movedim(2, 0)

    def _scatter(self, blocks: tuple[int, ...], contents: Tensor) -> None:
        self.blocks.index_copy_(2, self.device.upload(np.array(blocks)), contents.movedim(0, 2))

    def _in_groups(self, pairs: BlockPairs) -> list[list[tuple[int, ...]]]:
        size = max(1, MAX_BYTES_AT_ONCE // self.bytes_per_block)
        return [list(zip(*pairs[start : start + size], strict=True)) for start in range(0, len(pairs), size)]
