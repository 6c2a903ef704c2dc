"""The KV cache's layout on a GPU."""

from crosswind.runtime import TorchCacheEngine


class CudaCacheEngine(TorchCacheEngine):
    def block_shape(self) -> tuple[int, ...]:
        """Head before token, so that the tile that one program reads is one run of memory."""
        return self.setup.spec.num_kv_heads, self.setup.block_size, self.setup.spec.head_size
