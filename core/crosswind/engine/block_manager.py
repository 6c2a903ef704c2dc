"""Gives requests their blocks: fresh ones, those of a cached prefix, or their own back from the host."""

from collections import Counter
from hashlib import sha256
from typing import NamedTuple

from crosswind.backend.step import Step
from crosswind.engine.block_pool import BlockPool
from crosswind.engine.request import Request


class Match(NamedTuple):
    """What a request that is about to run need not compute."""

    tokens: int
    shared: list[int]
    """Cached blocks that it can use as they are."""
    copied: int | None
    """A cached block that it has to write into, and so needs a copy of."""
    cost: int
    """The free blocks that admitting it would take."""


class BlockManager:
    """Whatever must happen to a block on the device is noted in the step being planned."""

    def __init__(self, block_size: int, num_blocks: int, num_host_blocks: int) -> None:
        self.block_size = block_size
        self.pool = BlockPool(num_blocks)
        self._num_host_blocks = num_host_blocks
        self._free_host_blocks = list(reversed(range(num_host_blocks)))
        # These three concern the step being planned, and `seal` empties them.
        self._unwritten: set[int] = set()  # published, but the step has yet to write them
        self._copy_sources: list[int] = []  # held, or a swap could overwrite one before it is copied
        self._vacated_host_blocks: list[int] = []  # not yet free, or a swap out could overwrite one before it is read

    @property
    def used_host_blocks(self) -> int:
        return self._num_host_blocks - len(self._free_host_blocks) - len(self._vacated_host_blocks)

    def match(self, request: Request) -> Match:
        """Look a request up, and change nothing. Tokens whose logits are wanted must be computed, cached or not."""
        limit = request.computed if request.host_blocks else request.next_logit
        hits = self._cached_prefix(request, (limit + 1) // self.block_size)
        shared = hits[: limit // self.block_size]
        own = self._blocks_for(request.length) - len(shared)
        cost = own + sum(not self.pool.holders[block] for block in shared)
        if request.host_blocks:
            return Match(limit, shared, None, cost)
        # A hit that covers the token whose logits are wanted is copied. Copies precede the forward pass, so the source
        # must be written already, and it stays held during the step, so it takes a block of its own.
        if len(hits) > len(shared) and hits[-1] not in self._unwritten and cost < self.pool.num_free:
            return Match(limit, shared, hits[-1], cost)
        return Match(len(shared) * self.block_size, shared, None, cost)

    def admit(self, request: Request, row: int, match: Match, step: Step) -> None:
        """Blocks for all its present tokens, so that a prompt once begun can be finished."""
        self.pool.hold(match.shared)
        if match.copied is not None:
            self.pool.hold([match.copied])
            self._copy_sources.append(match.copied)
        own = [self.pool.take() for _ in range(self._blocks_for(request.length) - len(match.shared))]
        if match.copied is not None:
            step.copies.append((match.copied, own[0]))
        step.swap_in += zip(request.host_blocks[len(match.shared) :], own, strict=False)
        self._vacate(request)
        request.blocks = match.shared + own
        request.computed, request.published = match.tokens, len(match.shared)
        request.writable = len(request.blocks) * self.block_size
        step.new_blocks.append((row, 0, request.blocks.copy()))

    def grow(self, request: Request, row: int, step: Step) -> bool:
        """Make room past `request.writable`. False if that takes a free block, and there is none.

        Nobody writes into a block that others hold, so a last block that `follow` has shared is copied first.
        """
        blocks = request.blocks
        is_full = request.writable == len(blocks) * self.block_size
        if is_full or self.pool.holders[blocks[-1]] > 1:
            if not self.pool.num_free:
                return False
            block = self.pool.take()
            if not is_full:
                self._copy_sources.append(shared := blocks.pop())
                step.copies.append((shared, block))
            step.new_blocks.append((row, len(blocks), [block]))
            blocks.append(block)
        request.writable = len(blocks) * self.block_size
        return True

    def follow(self, heir: Request, parent: Request) -> int:
        """Have a request share another's blocks in place of its own, as many. Returns how many stay as they were."""
        common = len(parent.blocks)
        while common and heir.blocks[common - 1] != parent.blocks[common - 1]:
            common -= 1
        self.pool.hold(parent.blocks[common:])
        self.pool.release(heir.blocks[common:])
        heir.blocks[common:] = parent.blocks[common:]
        heir.digests[common:] = parent.digests[common:] if len(heir.digests) >= common else []
        heir.published = min(heir.published, common)
        heir.writable = parent.writable = parent.computed
        return common

    def publish(self, request: Request, in_this_step: bool) -> None:
        """Offer the prefix cache each full block that is computed, or sure to be, and whose tokens the host knows."""
        full = min(request.computed, len(request.token_ids)) // self.block_size
        if request.salt is None or full <= request.published:
            return
        self._hash(request, full)
        for index in range(request.published, full):
            self.pool.publish(request.blocks[index], request.digests[index])
        if in_this_step:
            self._unwritten.update(request.blocks[request.published : full])
        request.published = full

    def would_free(self, victims: list[Request], count: int, match: Match) -> bool:
        """Whether evicting them all gains `count` blocks. One that others hold, or that `match` needs, is no gain."""
        if count <= 0:
            return True
        if count > sum(len(victim.blocks) for victim in victims):  # the usual answer, and much quicker
            return False
        held = Counter(block for victim in victims for block in victim.blocks)
        freed = {block for block, holders in held.items() if holders == self.pool.holders[block]}
        return count <= len(freed.difference(match.shared))

    def evict(self, request: Request, step: Step) -> None:
        """Take a request's blocks away. What it has computed moves to the host if there is room, or else is lost."""
        count = self._blocks_for(request.computed)
        if count > len(self._free_host_blocks):
            self.release(request)
            return
        request.host_blocks = [self._free_host_blocks.pop() for _ in range(count)]
        step.swap_out += zip(request.blocks, request.host_blocks, strict=False)
        self._release_device_blocks(request)

    def release(self, request: Request) -> None:
        self._release_device_blocks(request)
        self._vacate(request)
        request.computed = 0

    def seal(self) -> None:
        """The step is planned, and all that it moves has moved by the time the next one starts."""
        self._unwritten.clear()
        self.pool.release(self._copy_sources)
        self._copy_sources.clear()
        self._free_host_blocks += self._vacated_host_blocks
        self._vacated_host_blocks.clear()

    def _release_device_blocks(self, request: Request) -> None:
        if request.blocks:
            self.publish(request, in_this_step=False)
            self.pool.release(request.blocks)
            request.blocks = []

    def _vacate(self, request: Request) -> None:
        self._vacated_host_blocks += request.host_blocks
        request.host_blocks = []

    def _cached_prefix(self, request: Request, max_blocks: int) -> list[int]:
        if request.salt is None:
            return []
        self._hash(request, max_blocks)
        hits = []
        for digest in request.digests[:max_blocks]:
            if (block := self.pool.find(digest)) is None:
                break
            hits.append(block)
        return hits

    def _hash(self, request: Request, num_blocks: int) -> None:
        """Extend the request's chain, in which each digest stands for its block and all that came before."""
        assert request.salt is not None
        digests, size = request.digests, self.block_size
        digest = digests[-1] if digests else request.salt
        for start in range(len(digests) * size, num_blocks * size, size):
            digest = sha256(digest + request.token_ids[start : start + size].tobytes()).digest()
            digests.append(digest)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
