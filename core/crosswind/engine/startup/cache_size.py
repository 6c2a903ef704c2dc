"""Divides the cache's memory between blocks and recurrent states, and finds the longest request that fits."""

import bisect
from dataclasses import replace

from crosswind.backend import Setup
from crosswind.engine.block_tables.window import max_window_blocks
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.startup.launch import Launch
from crosswind.log import logger

GIB = 1 << 30
MIN_SNAPSHOTS = 32  # room for them, if memory allows and however few requests run at once
MEMORY_REMEDY = "Give it more memory with kv_cache_memory_bytes, or on an accelerator with gpu_memory_utilization"


def size_cache(launch: Launch, block_bytes: int) -> tuple[CacheConfig, int]:
    """The cache, and the `max_model_len` that it allows. `block_bytes` includes a draft model's share."""
    setup, config, executor = launch.setup, launch.setup.config, launch.executor
    groups = setup.cache_groups
    windows = tuple(group.window for group in groups if group.kind == "paged") if setup.split_cache else (None,)
    cache = CacheConfig(setup.block_size, 0, windows=windows, max_chunk=setup.max_num_batched_tokens)
    state_bytes = executor.bytes_per_state if groups[-1].kind == "state" else 0
    needs_budget = state_bytes or (block_bytes and not config.num_gpu_blocks_override)
    budget = (config.kv_cache_memory_bytes or executor.cache_budget()) if needs_budget else 0
    host_budget = int(config.swap_space * GIB) if config.preemption_mode == "swap" else 0

    if state_bytes:
        num_snapshots = max(setup.max_num_seqs, MIN_SNAPSHOTS) if launch.prefix_caching else setup.max_num_seqs // 7 + 1
        state_budget = budget // 2
        if config.max_model_len and not config.num_gpu_blocks_override:  # the user's context may need more than half
            spare = budget - max_blocks(cache, setup.max_model_len) * block_bytes
            state_budget = max(min(state_budget, spare), budget // 8)
        num_states = max(min(state_budget // state_bytes, setup.max_num_seqs + num_snapshots), 2)
        num_host_states = min(host_budget // 2 // state_bytes, setup.max_num_seqs)
        cache = replace(cache, state_group=len(groups) - 1, num_states=num_states, num_host_states=num_host_states)
        budget -= num_states * state_bytes
        host_budget -= num_host_states * state_bytes

    if not block_bytes:  # an encoder has no KV cache, so its blocks are free, and every request gets enough
        return replace(
            cache, num_blocks=setup.max_num_seqs * max_blocks(cache, setup.max_model_len)
        ), setup.max_model_len
    # The override counts blocks that have room for every layer, and each of these holds only one group's.
    cache = replace(cache, num_blocks=(config.num_gpu_blocks_override or 0) * len(windows) or budget // block_bytes)
    max_model_len = _fit_max_model_len(setup, cache)
    # Host blocks may be pinned memory, so allocate no more than all running requests could fill.
    num_host_blocks = min(
        host_budget // executor.bytes_per_block, setup.max_num_seqs * max_blocks(cache, max_model_len)
    )
    return replace(cache, num_host_blocks=num_host_blocks), max_model_len


def max_blocks(cache: CacheConfig, num_tokens: int) -> int:
    """The most blocks that a request of this length holds at once."""
    full = -(-num_tokens // cache.block_size)
    return sum(
        min(full, max_window_blocks(window, cache.max_chunk, cache.block_size)) if window else full
        for window in cache.windows
    )


def _fit_max_model_len(setup: Setup, cache: CacheConfig) -> int:
    """A request of max_model_len tokens must fit in the empty cache, or it could wait for ever."""
    lengths = range(1, setup.max_model_len + 1)
    capacity = bisect.bisect_right(lengths, cache.num_blocks, key=lambda length: max_blocks(cache, length))
    if capacity == setup.max_model_len:
        return capacity
    if not capacity:
        raise ValueError(
            f"There is no room for a KV cache. {MEMORY_REMEDY}. "
            "Or lower max_num_batched_tokens, max_num_seqs or max_model_len."
        )
    if setup.config.max_model_len:
        raise ValueError(
            f"max_model_len is {setup.max_model_len}, but the KV cache holds {capacity} tokens. "
            f"{MEMORY_REMEDY}. Or set max_model_len to at most {capacity}."
        )
    logger.warning("max_model_len is lowered from %d to %d, which the KV cache holds.", setup.max_model_len, capacity)
    return capacity
