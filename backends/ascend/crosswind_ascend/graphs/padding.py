"""Pads a decode step to one of a few sizes, so that one graph serves many steps."""

import bisect
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import CacheGroup, Layout, Setup
from crosswind_ascend.attention import without_freed_blocks

SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, 257, 32))
"""Few, because each graph takes streams and events, of which a device has a limited number."""


class PaddedGroup(NamedTuple):
    """What one cache group's layers read in a padded step."""

    slots: NDArray[np.int64]
    block_tables: NDArray[np.int32]
    """As wide as any step needs."""
    kv_lengths: list[int]


def padded_size(count: int) -> int:
    return SIZES[bisect.bisect_left(SIZES, count)]


def pad(array: NDArray[Any], size: int, value: int = 0) -> NDArray[Any]:
    padded = np.full(size, value, array.dtype)
    padded[: len(array)] = array
    return padded


def pad_group(layout: Layout, group: CacheGroup, size: int, spare: int, setup: Setup) -> PaddedGroup:
    """Each padding row is a sequence of one token in `spare`: a block, or a slot of state, that no request owns.

    The cache write has no documented way to skip a row, and takes no slot twice.
    """
    count, block_size = len(layout.slots), setup.block_size
    slots, longest = pad(layout.slots.astype(np.int64), size, spare), setup.max_model_len
    if group.window:
        layout = without_freed_blocks(layout, group.window, block_size)
        longest = min(longest, group.window + block_size - 1)
    if group.kind == "paged":
        slots[count:] = spare * block_size + np.arange(size - count)
    tables = np.full((size, -(-longest // block_size) if group.kind == "paged" else 1), spare, np.int32)
    tables[:count, : layout.block_tables.shape[1]] = layout.block_tables
    return PaddedGroup(slots, tables, pad(layout.input_lengths, size, 1).tolist())
