"""Allocates each request's KV cache blocks: new ones, those of a cached prefix, or its own, swapped back in."""

from collections import Counter
from hashlib import sha256
from typing import NamedTuple

from crosswind.backend.step import Step
from crosswind.engine.block_pool import BlockPool
from crosswind.engine.request import Request


class PrefixMatch(NamedTuple):
    """The tokens that a waiting request need not compute, because they are cached or swapped out."""

    num_tokens: int
    blocks: list[int]
    """Cached blocks. If the request has to write into the last one, it gets a copy of it."""
    num_required_blocks: int
    """How many free blocks it takes to admit the request."""


class BlockManager:
    """Keeps the block tables. Copies, swaps and changes to a table are recorded in the `Step` being scheduled."""

    def __init__(self, block_size: int, num_blocks: int, num_host_blocks: int) -> None:
        self.block_size = block_size
        self.pool = BlockPool(num_blocks)
        self.swapped: dict[Request, list[int]] = {}  # the host blocks of each request that is swapped out
        self._num_host_blocks = num_host_blocks
        self._free_host_blocks = list(reversed(range(num_host_blocks)))
        # These three belong to the step being scheduled, and `end_step` empties them.
        self._unwritten_blocks: set[int] = set()  # in the prefix cache, but only this step will write them
        self._copy_sources: list[int] = []  # still referenced, or a swap-in could overwrite one before it is copied
        self._host_blocks_to_free: list[int] = []  # not yet free, or a swap-out could overwrite one before it is read

    @property
    def num_used_host_blocks(self) -> int:
        return self._num_host_blocks - len(self._free_host_blocks) - len(self._host_blocks_to_free)

    def match_prefix(self, request: Request) -> PrefixMatch:
        """Look the request up, without allocating. A token whose logits are needed is computed even if it is cached."""
        is_swapped = request in self.swapped
        limit = request.num_computed_tokens if is_swapped else request.next_logit
        hits = self._find_cached_blocks(request, (limit + 1) // self.block_size)
        shared = hits[: limit // self.block_size]
        num_new = self._num_blocks(request.num_tokens) - len(shared)
        num_required = num_new + sum(not self.pool.ref_counts[block] for block in shared)
        if is_swapped:
            return PrefixMatch(limit, shared, num_required)
        # If the last hit holds the token whose logits are needed, it can be copied. Copies run before the forward pass,
        # so the source must be written already. It stays referenced during the step, which takes one more free block.
        if len(hits) > len(shared) and hits[-1] not in self._unwritten_blocks and num_required < self.pool.num_free:
            return PrefixMatch(limit, hits, num_required)
        return PrefixMatch(len(shared) * self.block_size, shared, num_required)

    def allocate(self, request: Request, match: PrefixMatch, step: Step) -> None:
        """Allocate blocks for all the request's present tokens, so that a prefill that starts can also finish."""
        table = request.block_table = match.blocks.copy()
        self.pool.touch(table)
        request.num_computed_tokens, request.num_cached_blocks = match.num_tokens, len(table)
        if match.num_tokens < len(table) * self.block_size:
            self._copy_on_write(table, step)
            request.num_cached_blocks -= 1
        new_blocks = [self.pool.allocate() for _ in range(self._num_blocks(request.num_tokens) - len(table))]
        if host_blocks := self.swapped.pop(request, None):
            step.swap_in += zip(host_blocks[len(table) :], new_blocks, strict=False)
            self._host_blocks_to_free += host_blocks
        table += new_blocks
        request.num_writable_tokens = len(table) * self.block_size
        self.send_block_table(request, 0, step)

    def append_slots(self, request: Request, step: Step) -> bool:
        """Raise `request.num_writable_tokens`. Returns False if that needs a free block and there is none."""
        table = request.block_table
        is_full = request.num_writable_tokens == len(table) * self.block_size
        if is_full or self.pool.ref_counts[table[-1]] > 1:
            if not self.pool.num_free:
                return False
            if is_full:
                table.append(self.pool.allocate())
            else:
                self._copy_on_write(table, step)
            self.send_block_table(request, (len(table) - 1) * self.block_size, step)
        request.num_writable_tokens = len(table) * self.block_size
        return True

    def send_block_table(self, request: Request, position: int, step: Step) -> None:
        """Tell the executor which blocks hold the request's tokens from `position` on."""
        assert request.row is not None
        index = position // self.block_size
        step.new_blocks.append((request.row, index, request.block_table[index:]))

    def cache_blocks(self, request: Request, in_this_step: bool) -> None:
        """Add to the prefix cache each full block that is computed or scheduled, and whose tokens the host knows."""
        num_full = min(request.num_computed_tokens, request.num_known_tokens) // self.block_size
        if request.hash_seed is None or num_full <= request.num_cached_blocks:
            return
        self._hash_blocks(request, num_full)
        for index in range(request.num_cached_blocks, num_full):
            self.pool.cache_block(request.block_table[index], request.block_hashes[index])
        if in_this_step:
            self._unwritten_blocks.update(request.block_table[request.num_cached_blocks : num_full])
        request.num_cached_blocks = num_full

    def can_free(self, victims: list[Request], num_blocks: int, match: PrefixMatch) -> bool:
        """Whether preempting all victims frees `num_blocks`. Blocks that others or `match` use do not count."""
        if num_blocks <= 0:
            return True
        if num_blocks > sum(len(victim.block_table) for victim in victims):  # the usual case, and much quicker
            return False
        ref_counts = Counter(block for victim in victims for block in victim.block_table)
        freed = {block for block, count in ref_counts.items() if count == self.pool.ref_counts[block]}
        return num_blocks <= len(freed.difference(match.blocks[: match.num_tokens // self.block_size]))

    def swap_out_or_free(self, request: Request, step: Step) -> None:
        """Free a preempted request's blocks. Their contents move to the host if it has room, and are lost otherwise."""
        num_computed_tokens, table = request.num_computed_tokens, request.block_table
        self.free(request)
        if 0 < (num_blocks := self._num_blocks(num_computed_tokens)) <= len(self._free_host_blocks):
            self.swapped[request] = [self._free_host_blocks.pop() for _ in range(num_blocks)]
            step.swap_out += zip(table, self.swapped[request], strict=False)
            request.num_computed_tokens = num_computed_tokens

    def free(self, request: Request) -> None:
        if request.block_table:
            self.cache_blocks(request, in_this_step=False)
            self.pool.free(request.block_table)
            request.block_table = []
        self._host_blocks_to_free += self.swapped.pop(request, ())
        request.num_computed_tokens = 0

    def end_step(self) -> None:
        """The step is fully scheduled. Its copies and swaps will be done before the next step starts."""
        self._unwritten_blocks.clear()
        self.pool.free(self._copy_sources)
        self._copy_sources.clear()
        self._free_host_blocks += self._host_blocks_to_free
        self._host_blocks_to_free.clear()

    def _copy_on_write(self, table: list[int], step: Step) -> None:
        """Replace the table's last block with a copy, because a shared block must never be written."""
        source, table[-1] = table[-1], self.pool.allocate()
        self._copy_sources.append(source)
        step.copies.append((source, table[-1]))

    def _find_cached_blocks(self, request: Request, max_blocks: int) -> list[int]:
        if request.hash_seed is None:
            return []
        self._hash_blocks(request, max_blocks)
        return self.pool.get_cached_prefix(request.block_hashes[:max_blocks])

    def _hash_blocks(self, request: Request, num_blocks: int) -> None:
        """Extend `request.block_hashes`. Each hash covers its block's tokens and the hash of the block before."""
        assert request.hash_seed is not None
        hashes, size = request.block_hashes, self.block_size
        if len(hashes) >= num_blocks:
            return
        if hashes is request.prompt.block_hashes and num_blocks * size > request.num_prompt_tokens:
            hashes = request.block_hashes = hashes.copy()  # from here on, the choices of a prompt differ
        block_hash = hashes[-1] if hashes else request.hash_seed
        token_ids = request.get_token_ids(len(hashes) * size, num_blocks * size)
        for start in range(0, len(token_ids), size):
            block_hash = sha256(block_hash + token_ids[start : start + size].tobytes()).digest()
            hashes.append(block_hash)

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
