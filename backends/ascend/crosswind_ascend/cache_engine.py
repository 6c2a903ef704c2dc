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
    These chips have no FP8 dtype, so an FP8 cache holds the bits as uint8. Under latent attention, the pair is the
    latents and their RoPE parts.
    """

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        spec = setup.spec
        self._device = device
        self._dtype: torch.dtype = torch.uint8 if setup.config.fp8_kv_cache else getattr(torch, setup.dtype)
        self._num_layers = spec.num_layers
        self._nz = Chip.detect().is_310p
        if isinstance(mixer := spec.attention, LatentAttentionSpec):
            self._block_shapes = [(setup.block_size, 1, size) for size in (mixer.latent_size, mixer.rope_size)]
        elif self._nz:
            tiles = math.ceil(spec.num_kv_heads * spec.head_size / NZ_TILE)
            self._block_shapes = [(tiles, setup.block_size, NZ_TILE)] * 2
        else:
            self._block_shapes = [(setup.block_size, spec.num_kv_heads, spec.head_size)] * 2
        self.bytes_per_block = spec.num_layers * sum(map(math.prod, self._block_shapes)) * self._dtype.itemsize
        self._release()

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self._release()
        self._on_device = [self._new_blocks(num_blocks, *shape) for shape in self._block_shapes * self._num_layers]
        self.kv_cache = list(zip(self._on_device[::2], self._on_device[1::2], strict=True))
        if num_host_blocks:
            shapes = [(num_host_blocks, *shape) for shape in self._block_shapes * self._num_layers]
            pinned = torch.empty(sum(map(math.prod, shapes)), dtype=self._dtype, pin_memory=True)
            parts = pinned.split(list(map(math.prod, shapes)))
            self._on_host = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def copy(self, pairs: BlockPairs) -> None:
        _move(self._on_device, self._on_device, pairs)

    def swap_out(self, pairs: BlockPairs) -> None:
        _move(self._on_device, self._on_host, pairs)

    def swap_in(self, pairs: BlockPairs) -> None:
        _move(self._on_host, self._on_device, pairs)

    def _release(self) -> None:
        self.kv_cache, self._on_device, self._on_host = [], [], []
        self._device.module.empty_cache()

    def _new_blocks(self, *shape: int) -> Tensor:
        """Zeros, because nothing promises that the kernels ignore a NaN in the unused end of a block."""
        dtype, device = self._dtype, self._device.torch
        if self._nz:
            return torch_npu.empty_with_format(size=shape, dtype=dtype, device=device, acl_format=FRACTAL_NZ).zero_()
        return torch.zeros(shape, dtype=dtype, device=device)


def _move(sources: list[Tensor], destinations: list[Tensor], pairs: BlockPairs) -> None:
    for source_blocks, destination_blocks in zip(sources, destinations, strict=True):
        for source, destination in pairs:
            destination_blocks[destination].copy_(source_blocks[source], non_blocking=True)
