"""The device's blocks: who holds them, what they contain, and which to reuse next. Every operation is O(1) a block."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block that nobody holds keeps its contents until it is taken again, so the free list is the eviction order."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._free = OrderedDict.fromkeys(range(size))
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        block, _ = self._free.popitem(last=False)
        if (digest := self._digest_of.pop(block, None)) is not None:
            del self._block_of[digest]
        self.holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self.holders[block]:
                del self._free[block]
            self.holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        # The end of a sequence is useless without its start, so it is evicted first.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if not self.holders[block]:
                self._free[block] = None
                if block not in self._digest_of:
                    self._free.move_to_end(block, last=False)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def unpublish_all(self) -> None:
        self._block_of.clear()
        self._digest_of.clear()
