"""The block table of full attention, which keeps the blocks of all tokens. The other kinds of table extend it."""

from typing import NamedTuple

from crosswind.backend.step import BlockPairs, Step
from crosswind.engine.block_pool import BlockPool
from crosswind.engine.request import Request


class Moves(NamedTuple):
    """Where a `Step` lists the moves within one pool."""

    swap_out: BlockPairs
    swap_in: BlockPairs
    copies: BlockPairs


class BlockTable:
    """One request's blocks in one cache group. `BlockManager` checks that the pool has room before it allocates."""

    def __init__(self, request: Request, group: int, pool: BlockPool, block_size: int) -> None:
        self.request = request
        self.group = group
        self.pool = pool
        self.block_size = block_size
        self.blocks: list[int] = []
        self.start = 0  # the request holds `blocks[start:]`, and earlier entries mean nothing
        self.hits: list[int] = []  # cached blocks from `start` on, found by the last match
        self.host_blocks: list[int] = []  # from `start` on, while the request is swapped out

    def match(self, hashes: list[bytes], num_tokens: int) -> int:
        """Find the longest cached prefix of at most `num_tokens`. Sets `hits`, and returns the prefix's length."""
        hits = self.hits = self.pool.get_cached_prefix(self.group, hashes[self.start : self.num_blocks(num_tokens)])
        # A block that the request will write into has to be copied, and copies run before the forward pass.
        end = self.start + len(hits)
        if end * self.block_size > num_tokens and hashes[end - 1] in self.pool.unwritten:
            hits.pop()
        return min((self.start + len(hits)) * self.block_size, num_tokens)

    def match_swapped(self, hashes: list[bytes], num_tokens: int) -> None:
        """Blocks that are still cached need not be swapped in."""
        self.hits = self.pool.get_cached_prefix(self.group, hashes[self.start : num_tokens // self.block_size])

    def must_wait(self, hashes: list[bytes]) -> bool:
        """Whether the request should be admitted in a later step. `hashes` are those of the longer prefixes."""
        return False

    def num_blocks_to_admit(self, num_matched: int) -> int:
        num_shared = min(self.start + len(self.hits), num_matched // self.block_size)
        return self._initial_length() - num_shared + sum(not self.pool.ref_counts[block] for block in self.hits)

    def admit(self, first_group_hit: int, step: Step) -> None:
        """Take the hits, which are already referenced, and new blocks for the rest."""
        blocks = self.blocks = [0] * self.start + self.hits
        if self.request.num_computed_tokens < len(blocks) * self.block_size:
            self._copy_on_write(len(blocks) - 1, step)
        new_blocks = [self.pool.allocate() for _ in range(self._initial_length() - len(blocks))]
        blocks += new_blocks
        if self.host_blocks:
            self._moves(step).swap_in.extend(zip(self.host_blocks[len(self.hits) :], new_blocks, strict=False))
            self.free_host_blocks()
        self.hits = []
        self.send(0, step)

    def num_blocks_to_grow(self, start: int, end: int) -> int:
        """How many free blocks it takes to compute the tokens from `start` to `end`."""
        size = self.block_size
        needs_copy = start % size > 0 and self.pool.is_shared(self.blocks[start // size])
        return max(-(-end // size) - len(self.blocks), 0) + needs_copy

    def grow(self, start: int, end: int, step: Step) -> None:
        blocks, size = self.blocks, self.block_size
        changed_from = len(blocks) * size
        if start % size and self.pool.is_shared(blocks[start // size]):
            self._copy_on_write(start // size, step)
            changed_from = start
        while len(blocks) * size < end:
            blocks.append(self.pool.allocate())
        if changed_from < end:
            self.send(changed_from, step)

    def num_writable_tokens(self, end: int) -> int:
        """How far the request may compute before `grow` must be called again. The last call asked for `end`."""
        return len(self.blocks) * self.block_size

    def free_skipped_blocks(self) -> None:
        """Free the blocks that the tokens from `num_computed_tokens` on no longer attend to."""

    def cache_blocks(self, start: int, hashes: list[bytes], in_this_step: bool) -> None:
        """`hashes` are for the blocks from `start` on."""
        first, end = max(start, self.start), start + len(hashes)
        self.pool.cache_blocks(self.group, self.blocks[first:end], hashes[first - start :], in_this_step)

    def send(self, position: int, step: Step) -> None:
        """Tell the executor which blocks hold the tokens from `position` on."""
        row, index = self.request.row, max(position // self.block_size, self.start)
        assert row is not None
        if self.group:
            step.group_blocks.append((self.group, row, index, self.blocks[index:]))
        else:
            step.new_blocks.append((row, index, self.blocks[index:]))

    def computed_blocks(self) -> list[int]:
        return self.blocks[self.start : self.num_blocks(self.request.num_computed_tokens)]

    def swap_out(self, step: Step) -> None:
        self.host_blocks = self.pool.allocate_host(len(blocks := self.computed_blocks()))
        self._moves(step).swap_out.extend(zip(blocks, self.host_blocks, strict=True))

    def free_blocks(self) -> None:
        self.pool.free(self.blocks[self.start :])
        self.blocks = []

    def free_host_blocks(self) -> None:
        self.pool.free_host_after_step(self.host_blocks)
        self.host_blocks = []

    def num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _initial_length(self) -> int:
        """Admission allocates blocks for all the present tokens, so that a prefill that starts can also finish."""
        return self.num_blocks(self.request.num_tokens)

    def _copy_on_write(self, index: int, step: Step) -> None:
        """A block that is shared or cached must never be written, so the request gets a copy of it."""
        source, self.blocks[index] = self.blocks[index], self.pool.allocate()
        self.pool.free_after_step(source)
        self._moves(step).copies.append((source, self.blocks[index]))

    def _moves(self, step: Step) -> Moves:
        return Moves(step.swap_out, step.swap_in, step.copies)
