"""The KV cache, in the layout of the attention kernels."""

from crosswind.runtime import TorchCacheEngine
from crosswind_cpu.kernels.target import LANES


def padded(head_size: int) -> int:
    """A head's width in the cache: whole vectors."""
    return -(-head_size // LANES) * LANES


class CpuCacheEngine(TorchCacheEngine):
    def block_shape(self) -> tuple[int, ...]:
        """A page for each KV head. Keys and values are arranged differently within it."""
        return self.setup.spec.num_kv_heads, self.setup.block_size * padded(self.setup.spec.head_size)
