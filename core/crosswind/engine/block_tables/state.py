"""The table of recurrent layers: one slot of state, and snapshots of it for the prefix cache.

A state cannot be cut back to a shorter prefix, as blocks can. So a prefill stops at a few positions, and in the next
step its state is copied to a free slot, under the hash of the block or the media item that ends there.
"""

import sys
from collections import OrderedDict
from dataclasses import dataclass, field

from crosswind.backend.step import Step
from crosswind.engine.block_pool import BlockPool
from crosswind.engine.block_tables.full import BlockTable, Moves
from crosswind.engine.request import Request

GENERATION_PROMPT_TOKENS = 4  # a chat template may end a prompt with tokens that the next turn drops, such as <think>


@dataclass
class SnapshotPlans:
    """What the state tables of all requests know about each other."""

    max_shared: int
    owners: dict[bytes, Request] = field(default_factory=dict)
    """The running request that is about to take each snapshot."""
    shared: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    """The hashes of the latest prefixes that several requests had in common. Other snapshots do not evict theirs."""
    unused_prompt_ends: set[int] = field(default_factory=set)
    """The slots whose snapshot was taken at the end of a prompt, and has had no hit yet."""

    def mark_shared(self, block_hash: bytes) -> None:
        self.shared[block_hash] = None
        self.shared.move_to_end(block_hash)
        if len(self.shared) > self.max_shared:
            self.shared.popitem(last=False)


class StateTable(BlockTable):
    """The slot is treated as a single block that holds all the tokens, so it is copied and swapped like a block."""

    def __init__(
        self, request: Request, group: int, pool: BlockPool, hash_block_size: int, plans: SnapshotPlans
    ) -> None:
        super().__init__(request, group, pool, block_size=sys.maxsize)
        self._hash_block_size = hash_block_size
        self._plans = plans
        self._snapshot_positions: dict[int, bytes] = {}  # the snapshots that it will take, each with its hash
        self._shared_hash = b""  # of the longest prefix that it has in common with other requests
        self._previous_turn_hash = b""  # of the snapshot that its own will make obsolete

    def match(self, hashes: list[bytes], num_tokens: int) -> int:
        media_hash = self.request.prompt.media_hashes.get(num_tokens)
        if media_hash and (slot := self.pool.get_cached(self.group, media_hash)) is not None:
            self.hits = [slot]
            return num_tokens
        for count in range(num_tokens // self._hash_block_size, 0, -1):
            if (slot := self.pool.get_cached(self.group, hashes[count - 1])) is not None:
                self.hits = [slot]
                return count * self._hash_block_size
        self.hits = []
        return 0

    def must_wait(self, hashes: list[bytes]) -> bool:
        """For a snapshot that an earlier request is about to take, or for the slots that this step's copies hold."""
        if self.pool.held_for_step and self.pool.num_free < self.num_blocks_to_admit(0):
            return True
        owners = self._plans.owners
        return any(owners[each].sort_key < self.request.sort_key for each in owners.keys() & hashes)

    def admit(self, first_group_hit: int, step: Step) -> None:
        """Plan snapshots at the prompt's end, for the next turn, and where it diverges from an earlier prompt.

        One more lies after its last image, for the next question about that.
        """
        request, size, plans = self.request, self._hash_block_size, self._plans
        # The first hit on a prompt's end is usually that chat's next turn, which shares its history with no one.
        if self.hits and self.hits[0] in plans.unused_prompt_ends:
            plans.unused_prompt_ends.remove(self.hits[0])
            self._previous_turn_hash, first_group_hit = request.block_hashes[request.num_computed_tokens // size - 1], 0
        super().admit(first_group_hit, step)
        if request.hash_seed is None:
            return
        if shared_end := self._round_down(first_group_hit):
            self._shared_hash = self._hash_at(shared_end)
            plans.mark_shared(self._shared_hash)
        prompt_ends = request.num_prompt_tokens - 1, request.num_prompt_tokens - GENERATION_PROMPT_TOKENS
        media_end = [min(item.end, prompt_ends[0]) for item in request.prompt.media[-1:]]
        for position in map(self._round_down, (shared_end, *prompt_ends, *media_end)):
            if position > request.num_computed_tokens:
                block_hash = self._hash_at(position)
                if self.pool.get_cached(self.group, block_hash) is None:
                    self._snapshot_positions[position] = block_hash
                    plans.owners[block_hash] = request

    def grow(self, start: int, end: int, step: Step) -> None:
        super().grow(start, end, step)
        if block_hash := self._snapshot_positions.pop(start, None):
            self._remove_plan(block_hash)
            self._take_snapshot(block_hash, step)

    def num_writable_tokens(self, end: int) -> int:
        return min(self._snapshot_positions, default=sys.maxsize)

    def cache_blocks(self, start: int, hashes: list[bytes], in_this_step: bool) -> None:
        """The slot itself is never cached, because the next token changes it."""

    def free_blocks(self) -> None:
        super().free_blocks()
        while self._snapshot_positions:
            self._remove_plan(self._snapshot_positions.popitem()[1])

    def _round_down(self, position: int) -> int:
        """To the end of a block or of a media item, because only those positions have a hash."""
        media_ends = [end for end in self.request.prompt.media_hashes if end <= position]
        return max([position - position % self._hash_block_size, *media_ends])

    def _hash_at(self, position: int) -> bytes:
        count, remainder = divmod(position, self._hash_block_size)
        return self.request.prompt.media_hashes[position] if remainder else self.request.block_hashes[count - 1]

    def _take_snapshot(self, block_hash: bytes, step: Step) -> None:
        pool, plans = self.pool, self._plans
        # Many requests may share one prefix, and the snapshots of their own prompts must not evict the shared one.
        for shared_hash in (self._shared_hash, *plans.shared):
            if (shared := pool.get_cached(self.group, shared_hash)) is not None and shared not in pool.held_for_step:
                pool.touch([shared])
                pool.free_after_step(shared)
        num_reserved = len(plans.shared.keys() & plans.owners.keys())  # for the shared snapshots that are still to come
        if pool.num_free <= num_reserved or pool.get_cached(self.group, block_hash) is not None:
            return
        if (obsolete := pool.get_cached(self.group, self._previous_turn_hash)) is not None:
            pool.evict_first(obsolete)
        slot = pool.allocate()
        step.state_snapshots.append((self.blocks[0], slot))
        pool.cache_blocks(self.group, [slot], [block_hash], in_this_step=False)  # snapshots precede copies
        pool.free_after_step(slot)
        after_media = self.request.num_computed_tokens in self.request.prompt.media_hashes  # many questions may follow
        if block_hash == self._shared_hash or after_media:
            plans.unused_prompt_ends.discard(slot)
        else:
            plans.unused_prompt_ends.add(slot)

    def _remove_plan(self, block_hash: bytes) -> None:
        if self._plans.owners.get(block_hash) is self.request:
            del self._plans.owners[block_hash]

    def _moves(self, step: Step) -> Moves:
        return Moves(step.state_swap_out, step.state_swap_in, step.state_copies)
