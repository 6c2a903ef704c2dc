"""The KV cache, in the layout of the attention kernels."""

import torch

from crosswind.runtime import TorchCacheEngine
from crosswind_cpu.kernels.target import LANES


def padded(head_size: int) -> int:
    """A head's width in the cache: rounded up to whole vectors."""
    return -(-head_size // LANES) * LANES


class CpuCacheEngine(TorchCacheEngine):
    def block_shape(self) -> tuple[int, ...]:
        """A page for each KV head. Keys and values are arranged differently within it."""
        return self.setup.spec.num_kv_heads, self.setup.block_size * padded(self.setup.spec.head_size)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        super().allocate(num_blocks, num_host_blocks)
        if self.setup.config.fp8_kv_cache:  # kernels are compiled for the tensors' dtype
            self.kv_cache = [(tensors[0], tensors[-1]) for tensors in self.blocks.view(torch.float8_e4m3fn)]
