"""Allocates each request's KV cache blocks: new ones, those of a cached prefix, or its own, swapped back in."""

from collections import Counter
from hashlib import sha256
from typing import NamedTuple

from crosswind.backend.step import Step
from crosswind.engine.block_pool import BlockPool
from crosswind.engine.block_tables.full import BlockTable
from crosswind.engine.block_tables.state import SnapshotPlans, StateTable
from crosswind.engine.block_tables.window import WindowTable
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.request import Request


class PrefixMatch(NamedTuple):
    """The tokens that a waiting request need not compute, because they are cached or swapped out."""

    num_tokens: int
    tables: list[BlockTable]
    """The request's tables, with their `hits`."""
    num_required_blocks: int
    """How many free blocks it takes to admit the request."""
    first_group_hit: int = 0
    """How many tokens are cached in the first group, even if not in the others."""


class BlockManager:
    """Keeps each request's block tables, one for each cache group, and makes them all cover the same tokens.

    Copies, swaps and changes to a table are recorded in the `Step` being scheduled.
    """

    def __init__(self, config: CacheConfig) -> None:
        self.config = config
        self.block_size = config.block_size
        self.pool = BlockPool(config.num_blocks, config.num_host_blocks)
        self.state_pool = BlockPool(config.num_states, config.num_host_states)
        self.tables: dict[Request, list[BlockTable]] = {}  # of the running requests
        self.swapped: dict[Request, list[BlockTable]] = {}
        self._pools = [self.pool] if config.state_group is None else [self.pool, self.state_pool]
        self.snapshot_plans = SnapshotPlans(max_shared=config.num_snapshot_slots)

    def match_prefix(self, request: Request) -> PrefixMatch | None:
        """Look the request up, without allocating. None if it has to wait for a later step."""
        size, limit = self.block_size, request.next_logit  # a token whose logits are needed is always computed
        self._hash_blocks(request, max(limit + 1, request.num_prompt_tokens) // size)
        hashes, limit = ([], 0) if request.hash_seed is None else (request.block_hashes, limit)
        missed: list[bytes] = []
        if tables := self.swapped.get(request):
            for table in tables:
                table.match_swapped(hashes, request.num_computed_tokens)
            match, hashes = self._count_blocks(tables, request.num_computed_tokens), []
        else:
            # If the token at `limit` ends a cached block, the request gets a copy of that block, if a block is free.
            match = self._longest_hit(request, hashes, limit if (limit + 1) % size == 0 else limit // size * size)
            if match.num_tokens % size and match.num_required_blocks > self.pool.num_free:
                match = self._longest_hit(request, hashes, limit // size * size)
            for end, media_hash in reversed(request.prompt.media_hashes.items()):
                if match.num_tokens < end <= limit:
                    if media_hash in self.pool.unwritten:
                        return None  # copies run before the forward pass, so only the next step can copy that block
                    if longer := self._media_hit(request, end, match):
                        match = longer
                    else:
                        missed.append(media_hash)
        missed += hashes[match.num_tokens // size : limit // size]
        return None if any(table.must_wait(missed) for table in match.tables) else match

    def allocate(self, request: Request, match: PrefixMatch, step: Step) -> None:
        self.swapped.pop(request, None)
        tables = self.tables[request] = match.tables
        request.num_computed_tokens = match.num_tokens
        request.num_cached_blocks = min(tables[0].start + len(tables[0].hits), match.num_tokens // self.block_size)
        request.cached_media_end = request.num_cached_blocks * self.block_size
        for table in tables:  # first of all, or one table's allocation could evict another's hits
            table.pool.touch(table.hits)
        for table in tables:
            table.admit(match.first_group_hit, step)
        request.num_writable_tokens = min([table.num_writable_tokens(match.num_tokens) for table in tables])

    def allocate_slots(self, request: Request, end: int, step: Step) -> bool:
        """Make room for the tokens up to `end`. Returns False, and changes nothing, if too few blocks are free.

        Afterwards `request.num_writable_tokens` may still be below `end`. The chunk must then stop there.
        """
        tables, start = self.tables[request], request.num_computed_tokens
        needed = dict.fromkeys(self._pools, 0)
        for table in tables:
            needed[table.pool] += table.num_blocks_to_grow(start, end)
            if needed[table.pool] > table.pool.num_free:
                return False
        for table in tables:
            table.grow(start, end, step)
        request.num_writable_tokens = min([table.num_writable_tokens(end) for table in tables])
        return True

    def free_skipped_blocks(self, request: Request) -> None:
        """Free the blocks behind the windows. The request must not be in the step being scheduled."""
        for table in self.tables[request]:
            table.free_skipped_blocks()

    def cache_blocks(self, request: Request, in_this_step: bool) -> None:
        """Add to the prefix cache each full block that is computed or scheduled, and whose tokens the host knows.

        A block in which a media item ends is also added under that item's hash, even if the block is not full.
        """
        for end, media_hash in request.prompt.media_hashes.items():
            if request.hash_seed is not None and request.cached_media_end < end <= request.num_computed_tokens:
                for table in self.tables[request]:
                    table.cache_blocks((end - 1) // self.block_size, [media_hash], in_this_step)
                request.cached_media_end = end
        num_full = min(request.num_computed_tokens, request.num_known_tokens) // self.block_size
        if request.hash_seed is not None and num_full > request.num_cached_blocks:
            self._hash_blocks(request, num_full)
            hashes = request.block_hashes[request.num_cached_blocks : num_full]
            for table in self.tables[request]:
                table.cache_blocks(request.num_cached_blocks, hashes, in_this_step)
            request.num_cached_blocks = num_full

    def can_free(self, victims: list[Request], num_blocks: int, match: PrefixMatch) -> bool:
        """Whether preempting all victims frees `num_blocks`. Blocks that others or `match` use do not count."""
        if num_blocks <= 0:
            return True
        tables = [table for victim in victims for table in self.tables[victim] if table.pool is self.pool]
        if num_blocks > sum(len(table.blocks) - table.start for table in tables):  # the usual case, and much quicker
            return False
        ref_counts = Counter(block for table in tables for block in table.blocks[table.start :])
        freed = {block for block, count in ref_counts.items() if count == self.pool.ref_counts[block]}
        return num_blocks <= len(freed.difference(*(table.hits for table in match.tables if table.pool is self.pool)))

    def swap_out_or_free(self, request: Request, step: Step) -> None:
        """Free a preempted request's blocks. Their contents move to the host if it has room, and are lost otherwise."""
        self.cache_blocks(request, in_this_step=False)
        self.free_skipped_blocks(request)
        tables, num_computed_tokens = self.tables[request], request.num_computed_tokens
        swaps = num_computed_tokens > 0 and all(
            sum(len(table.computed_blocks()) for table in tables if table.pool is pool) <= pool.num_free_host
            for pool in self._pools
        )
        for table in tables if swaps else ():
            table.swap_out(step)
        self.free(request)
        if swaps:
            self.swapped[request], request.num_computed_tokens = tables, num_computed_tokens

    def free(self, request: Request) -> None:
        if request in self.tables:
            self.cache_blocks(request, in_this_step=False)
            for table in self.tables.pop(request):
                table.free_blocks()
        for table in self.swapped.pop(request, ()):
            table.free_host_blocks()
        request.num_computed_tokens = 0

    def end_step(self) -> None:
        for pool in self._pools:
            pool.end_step()

    def reset_prefix_cache(self) -> None:
        for pool in self._pools:
            pool.reset_prefix_cache()

    def _longest_hit(self, request: Request, hashes: list[bytes], num_tokens: int) -> PrefixMatch:
        """The longest prefix that every table has. Each may shorten it, and the others must then look again."""
        tables = self._new_tables(request)
        num_seen = num_tokens = tables[0].match(hashes, num_tokens)
        num_agreeing, index = 1, 0
        while num_agreeing < len(tables):
            index = (index + 1) % len(tables)
            num_matched = tables[index].match(hashes, num_tokens)
            num_agreeing, num_tokens = num_agreeing + 1 if num_matched == num_tokens else 1, num_matched
        return self._count_blocks(tables, num_tokens, num_seen)

    def _media_hit(self, request: Request, end: int, shorter: PrefixMatch) -> PrefixMatch | None:
        """The prefix up to a media item's `end`, if every table has it, and there is room to copy its last block."""
        media_hash = request.prompt.media_hashes[end]
        if any(table.pool.get_cached(table.group, media_hash) is None for table in shorter.tables):
            return None
        match = self._longest_hit(request, [*request.block_hashes[: (end - 1) // self.block_size], media_hash], end)
        is_hit = match.num_tokens == end and match.num_required_blocks <= self.pool.num_free
        return match._replace(first_group_hit=max(shorter.first_group_hit, end)) if is_hit else None

    def _count_blocks(self, tables: list[BlockTable], num_tokens: int, num_seen: int = 0) -> PrefixMatch:
        num_required = sum([table.num_blocks_to_admit(num_tokens) for table in tables if table.pool is self.pool])
        return PrefixMatch(num_tokens, tables, num_required, num_seen)

    def _new_tables(self, request: Request) -> list[BlockTable]:
        config, size = self.config, self.block_size
        tables = [
            WindowTable(request, group, self.pool, size, window, config.max_chunk)
            if window
            else BlockTable(request, group, self.pool, size)
            for group, window in enumerate(config.windows)
        ]
        if config.state_group is not None:
            tables.append(StateTable(request, config.state_group, self.state_pool, size, self.snapshot_plans))
        return tables

    def _hash_blocks(self, request: Request, num_blocks: int) -> None:
        """Extend `request.block_hashes`. Each hash covers its block's tokens and the hash of the block before.

        It also covers the media items that start in the block, because their token ids say nothing of their contents.
        """
        hashes, size = request.block_hashes, self.block_size
        if request.hash_seed is None or len(hashes) >= num_blocks:
            return
        if hashes is request.prompt.block_hashes and num_blocks * size > request.num_prompt_tokens:
            hashes = request.block_hashes = hashes.copy()  # from here on, the choices of a prompt differ
        block_hash = hashes[-1] if hashes else request.hash_seed
        token_ids = request.get_token_ids(len(hashes) * size, num_blocks * size)
        media: dict[int, bytes] = {}  # by block
        for item in request.prompt.media:
            media[item.start // size] = media.get(item.start // size, b"") + item.digest + b"%16d" % item.start
        for start in range(0, len(token_ids), size):
            if media:
                block_hash += media.get(len(hashes), b"")
            block_hash = sha256(block_hash + token_ids[start : start + size].tobytes()).digest()
            hashes.append(block_hash)
