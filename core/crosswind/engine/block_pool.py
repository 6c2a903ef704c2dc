"""The device's blocks: their reference counts, the prefix cache and the free list. Each call is O(1) per block."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class BlockPool:
    """A free block stays in the prefix cache until it is allocated again, so the free list is the eviction order."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts = [0] * size
        self._free = OrderedDict.fromkeys(range(size))
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        block, _ = self._free.popitem(last=False)
        if (block_hash := self._block_to_hash.pop(block, None)) is not None:
            del self._hash_to_block[block_hash]
        self.ref_counts[block] = 1
        return block

    def touch(self, blocks: Iterable[int]) -> None:
        """Add a reference to each block."""
        ref_counts = self.ref_counts
        for block in blocks:
            if not ref_counts[block]:
                del self._free[block]
            ref_counts[block] += 1

    def free(self, blocks: list[int]) -> None:
        # The end of a sequence is useless without its start, so it is evicted first.
        ref_counts = self.ref_counts
        for block in reversed(blocks):
            ref_counts[block] = count = ref_counts[block] - 1
            if not count:
                self._free[block] = None
                if block not in self._block_to_hash:
                    self._free.move_to_end(block, last=False)

    def get_cached_prefix(self, block_hashes: list[bytes]) -> list[int]:
        """The blocks with these hashes, up to the first miss."""
        return [self._hash_to_block[each] for each in takewhile(self._hash_to_block.__contains__, block_hashes)]

    def cache_block(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._hash_to_block:
            self._hash_to_block[block_hash] = block
            self._block_to_hash[block] = block_hash

    def reset_prefix_cache(self) -> None:
        self._hash_to_block.clear()
        self._block_to_hash.clear()
