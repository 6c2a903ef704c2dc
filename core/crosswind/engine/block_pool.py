"""A pool of blocks, or of state slots: reference counts, the prefix cache, the free list, and the swap space."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import filterfalse, takewhile


class BlockPool:
    """A free block stays in the prefix cache until it is allocated again, so the free list is the eviction order."""

    def __init__(self, size: int, host_size: int) -> None:
        self.size = size
        self.ref_counts = [0] * size
        self._free = OrderedDict.fromkeys(range(size))
        self._hash_to_block: defaultdict[int, dict[bytes, int]] = defaultdict(dict)  # for each cache group
        self._block_to_hash: dict[int, bytes] = {}
        self._more_hashes: dict[int, list[bytes]] = {}  # a block has several if a media item ends in it
        self._block_to_group = [0] * size
        self._host_size = host_size
        self._free_host = list(reversed(range(host_size)))
        # These three belong to the step being scheduled, and `end_step` empties them.
        self.unwritten: set[bytes] = set()  # hashes in the prefix cache, whose tokens only this step will write
        self.held_for_step: dict[int, int] = {}  # references to a copy's blocks, or a swap-in could overwrite them
        self._host_to_free: list[int] = []  # not yet free, or a swap-out could overwrite one before it is read

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_free_host(self) -> int:
        return len(self._free_host)

    @property
    def num_used_host(self) -> int:
        return self._host_size - len(self._free_host) - len(self._host_to_free)

    def is_shared(self, block: int) -> bool:
        return self.ref_counts[block] - self.held_for_step.get(block, 0) > 1

    def allocate(self) -> int:
        block, _ = self._free.popitem(last=False)
        if (block_hash := self._block_to_hash.pop(block, None)) is not None:
            del self._hash_to_block[self._block_to_group[block]][block_hash]
            if block in self._more_hashes:
                for block_hash in self._more_hashes.pop(block):
                    del self._hash_to_block[self._block_to_group[block]][block_hash]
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

    def evict_first(self, block: int) -> None:
        """If the next allocation has to evict a cached block, let it be this one, unless it is in use."""
        if block in self._free and next(iter(self._free)) in self._block_to_hash:
            self._free.move_to_end(block, last=False)

    def free_after_step(self, block: int) -> None:
        self.held_for_step[block] = self.held_for_step.get(block, 0) + 1

    def allocate_host(self, count: int) -> list[int]:
        return [self._free_host.pop() for _ in range(count)]

    def free_host_after_step(self, host_blocks: list[int]) -> None:
        self._host_to_free += host_blocks

    def end_step(self) -> None:
        """The step is fully scheduled. Its copies and swaps will be done before the next step starts."""
        self.unwritten.clear()
        if self.held_for_step:
            self.free([block for block, count in self.held_for_step.items() for _ in range(count)])
            self.held_for_step.clear()
        self._free_host += self._host_to_free
        self._host_to_free.clear()

    def get_cached(self, group: int, block_hash: bytes) -> int | None:
        return self._hash_to_block[group].get(block_hash)

    def get_cached_prefix(self, group: int, block_hashes: list[bytes]) -> list[int]:
        """The blocks with these hashes, up to the first miss."""
        cached = self._hash_to_block[group]
        return [cached[block_hash] for block_hash in takewhile(cached.__contains__, block_hashes)]

    def cache_blocks(self, group: int, blocks: list[int], block_hashes: list[bytes], in_this_step: bool) -> None:
        cached = self._hash_to_block[group]
        if in_this_step:
            self.unwritten.update(filterfalse(cached.__contains__, block_hashes))
        for block, block_hash in zip(blocks, block_hashes, strict=True):
            if block_hash not in cached:
                cached[block_hash], self._block_to_group[block] = block, group
                if self._block_to_hash.setdefault(block, block_hash) != block_hash:
                    self._more_hashes.setdefault(block, []).append(block_hash)

    def reset_prefix_cache(self) -> None:
        self._hash_to_block.clear()
        self._block_to_hash.clear()
        self._more_hashes.clear()
