"""The KV cache in the layout that the chip's attention reads, for both runners."""

import math

import torch
import torch_npu
from torch import Tensor

from crosswind.backend import BlockPairs, CacheEngine, LatentAttentionSpec, Setup
from crosswind.runtime import TorchDevice
from crosswind_ascend.chip import Chip

FRACTAL_NZ = 29
NZ_TILE = 16


class AscendCacheEngine(CacheEngine):
    """`kv_cache` is a (key, value) pair for each layer: separate tensors that stay the same objects, as MindIE needs.

    A block is [block size, KV heads, head size], or on a 310P [KV heads * head size / 16, block size, 16]. Either way
    it is one run of memory, so it moves by plain copies, in stream order and with no buffer in between.
    These chips have no FP8 dtype, so an FP8 cache holds the bits as uint8. Under latent attention, key and value are
    one tensor.
    """

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        spec = setup.spec
        self._device = device
        self._dtype: torch.dtype = torch.uint8 if setup.config.fp8_kv_cache else getattr(torch, setup.dtype)
        self._num_layers = spec.num_layers
        self._tensors_per_layer = 1 if isinstance(spec.attention, LatentAttentionSpec) else 2
        self._nz = Chip.detect().is_310p
        if self._nz:
            self._block_shape = (math.ceil(spec.num_kv_heads * spec.head_size / NZ_TILE), setup.block_size, NZ_TILE)
        else:
            self._block_shape = (setup.block_size, spec.num_kv_heads, spec.head_size)
        self.bytes_per_block = (
            self._tensors_per_layer * spec.num_layers * math.prod(self._block_shape) * self._dtype.itemsize
        )
        self._release()

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self._release()
        per_layer = self._tensors_per_layer
        count = per_layer * self._num_layers
        self._on_device = [self._new_blocks(num_blocks) for _ in range(count)]
        self.kv_cache = list(
            zip(self._on_device[::per_layer], self._on_device[per_layer - 1 :: per_layer], strict=True)
        )
        if num_host_blocks:
            shape = (count, num_host_blocks, *self._block_shape)
            self._on_host = list(torch.empty(shape, dtype=self._dtype, pin_memory=True))

    def copy(self, pairs: BlockPairs) -> None:
        _move(self._on_device, self._on_device, pairs)

    def swap_out(self, pairs: BlockPairs) -> None:
        _move(self._on_device, self._on_host, pairs)

    def swap_in(self, pairs: BlockPairs) -> None:
        _move(self._on_host, self._on_device, pairs)

    def _release(self) -> None:
        self.kv_cache, self._on_device, self._on_host = [], [], []
        self._device.module.empty_cache()

    def _new_blocks(self, count: int) -> Tensor:
        """Zeros, because nothing promises that the kernels ignore a NaN in the unused end of a block."""
        shape, dtype, device = (count, *self._block_shape), self._dtype, self._device.torch
        if self._nz:
            return torch_npu.empty_with_format(size=shape, dtype=dtype, device=device, acl_format=FRACTAL_NZ).zero_()
        return torch.zeros(shape, dtype=dtype, device=device)


def _move(sources: list[Tensor], destinations: list[Tensor], pairs: BlockPairs) -> None:
    for source_blocks, destination_blocks in zip(sources, destinations, strict=True):
        for source, destination in pairs:
            destination_blocks[destination].copy_(source_blocks[source], non_blocking=True)
