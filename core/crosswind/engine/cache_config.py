"""The sizes of the KV cache, and the block tables that each request has in it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheConfig:
    block_size: int
    num_blocks: int
    num_host_blocks: int = 0
    windows: tuple[int | None, ...] = (None,)
    """For each paged group that has its own block table, the window behind which its blocks are freed."""
    max_chunk: int = 1
    """The most tokens that a request computes in one step."""
    state_group: int | None = None
    """The index of the recurrent layers' cache group, if there is one."""
    num_states: int = 0
    num_host_states: int = 0

    @property
    def num_snapshot_slots(self) -> int:
        """The slots of state that running requests leave to the prefix cache."""
        return max(self.num_states // 8, 1)

    def max_running(self, max_num_seqs: int) -> int:
        """Each running request needs a slot of state."""
        if self.state_group is None:
            return max_num_seqs
        return min(max_num_seqs, self.num_states - self.num_snapshot_slots)
