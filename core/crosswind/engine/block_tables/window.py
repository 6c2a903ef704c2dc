"""The block table of sliding-window attention, which frees the blocks behind the window."""

from crosswind.engine.block_pool import BlockPool
from crosswind.engine.block_tables.full import BlockTable
from crosswind.engine.request import Request


def max_window_blocks(window: int, max_chunk: int, block_size: int) -> int:
    """The most blocks that a request holds: those of its longest chunk, and of the window before the chunk."""
    return -(-(window - 1 + max_chunk) // block_size) + 1


class WindowTable(BlockTable):
    """A freed block stays in the prefix cache until it is evicted, like any other."""

    def __init__(
        self, request: Request, group: int, pool: BlockPool, block_size: int, window: int, max_chunk: int
    ) -> None:
        super().__init__(request, group, pool, block_size)
        self._window = window
        self._max_blocks = max_window_blocks(window, max_chunk, block_size)

    def match(self, hashes: list[bytes], num_tokens: int) -> int:
        """A prefix is a hit if the window at its end is cached. After a miss, try the prefix that ends there."""
        while True:
            self.start = self._first_needed_block(num_tokens)
            if (num_matched := super().match(hashes, num_tokens)) == num_tokens:
                return num_tokens
            num_tokens = num_matched

    def num_writable_tokens(self, end: int) -> int:
        first_block_is_skipped = (self.start + 1) * self.block_size + self._window
        return min(super().num_writable_tokens(end), max(end, first_block_is_skipped))

    def free_skipped_blocks(self) -> None:
        if (start := self._first_needed_block(self.request.num_computed_tokens)) > self.start:
            self.pool.free(self.blocks[self.start : start])
            self.start = start

    def _initial_length(self) -> int:
        """A longer prompt gets its blocks chunk by chunk, in exchange for those that it frees."""
        return min(super()._initial_length(), self.start + self._max_blocks)

    def _first_needed_block(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // self.block_size
