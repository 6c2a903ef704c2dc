"""Paged attention over a work list, and the merge of what it computed in parts. `work_list.py` has the format."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind_cuda import card, work_list
from crosswind_cuda.kernels.fp8 import from_fp8
from crosswind_cuda.kernels.launch import launch, let_next_start, prefetch, wait_for_previous
from crosswind_cuda.tiles import AttentionTile, merge_tile

HEADER, ENTRY, ITEM = (tl.constexpr(size) for size in (work_list.HEADER, work_list.ENTRY, work_list.ITEM))
LOWEST = tl.constexpr(-1e30)  # a finite floor for a running maximum, so that a row that sees no key stays a number


@triton.jit
def _fold(scores: tl.tensor, value: tl.tensor, state: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Add one tile of keys to a running softmax, in base 2."""
    output, peak, mass = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
    output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")
    return output, new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def _pages(
    table: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Where a head has a tile of keys, in a cache seen as [pages, block size, head size]."""
    if KEYS > BLOCK_SIZE:
        first += tl.arange(0, KEYS)
    return tl.load(table + first // BLOCK_SIZE, first < end, 0) * KV_HEADS + kv_head


@triton.jit
def _attend(
    work: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_masses: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    FP8: tl.constexpr = keys.dtype.element_ty == tl.uint8
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # Wide programs start head by head, to share keys in L2. Narrow ones start share by share, the largest first.
    program, kv_head, section = tl.program_id(1 - WIDE), tl.program_id(WIDE), work + 2 + 3 * WIDE
    programs, starts, items = tl.load(section), work + tl.load(section + 1), work + tl.load(section + 2)
    first_item = tl.load(starts + program, program < programs, 0)
    last_item = tl.load(starts + program + 1, program < programs, 0)
    # A tile's rows are the query heads of one KV head, token after token, so each key is read once for them all.
    rows, steps, dims = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, SPAN)[None, :]
    heads, in_head = kv_head * GROUP + rows % GROUP, dims < HEAD_SIZE

    for index in range(first_item, last_item):
        item = items + index * ITEM
        entry, real = work + HEADER + (tl.load(item) + rows // GROUP) * ENTRY, rows // GROUP < tl.load(item + 1)
        table = work + tl.load(work + 1) + tl.load(item + 2)
        start, end, part = tl.multiple_of(tl.load(item + 3), KEYS), tl.load(item + 4), tl.load(item + 5)
        tokens, positions = tl.load(entry, real, 0).to(tl.int64), tl.load(entry + 1, real, end)
        page = _pages(table, kv_head, start, end, KV_HEADS, BLOCK_SIZE, KEYS)
        if key_tiles is not None and not WIDE:
            tile = (page.to(tl.int64) * BLOCK_SIZE + start % BLOCK_SIZE) * HEAD_SIZE
            prefetch(keys + tile, tl.minimum(end - start, KEYS) * HEAD_SIZE, CHAINED)
            prefetch(values + tile, tl.minimum(end - start, KEYS) * HEAD_SIZE, CHAINED)
        last_visible = tl.minimum(positions, end - 1)
        all_see = tl.min(last_visible) if WIDE else end - 1
        if WINDOW:
            first_visible = tl.where(real, positions - WINDOW + 1, 0)
            all_see_from = tl.max(first_visible)
        wait_for_previous(CHAINED)
        query = tl.load(
            queries + (tokens * QUERY_STRIDE + heads * HEAD_SIZE)[:, None] + dims, real[:, None] & in_head, 0.0
        )
        if FP8:  # which widens to float16 in one step, and to bfloat16 in three
            query = query.to(tl.float16 if query.dtype.is_bf16() else query.dtype)
        state = tl.zeros((ROWS, SPAN), tl.float32), tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)

        for first in range(start, end, KEYS):
            # What lies past the end may be NaN, which no weight of zero would cancel, so it is never loaded.
            if key_tiles is not None:  # TMA has no masks: the last tile slides back, and gets zeros before its page
                origin = tl.minimum(first, end - KEYS)
                corner = [page, origin - first // BLOCK_SIZE * BLOCK_SIZE, 0]
                key, value = key_tiles.load(corner).reshape(KEYS, SPAN), value_tiles.load(corner).reshape(KEYS, SPAN)
            else:
                origin = first
                places = (page.to(tl.int64) * BLOCK_SIZE + (first + steps) % BLOCK_SIZE)[:, None] * HEAD_SIZE + dims
                written = (first + steps < end)[:, None] & in_head
                key, value = tl.load(keys + places, written, 0), tl.load(values + places, written, 0)
            if FP8:
                key, value = from_fp8(key, NATIVE_FP8).to(query.dtype), from_fp8(value, NATIVE_FP8).to(query.dtype)
            # Looked up a turn ahead, or Triton would spend the pipeline's stages on this load instead of the tiles.
            page = _pages(table, kv_head, first + KEYS, end, KV_HEADS, BLOCK_SIZE, KEYS)
            scores = tl.dot(query, key.T, input_precision="ieee")
            if first + KEYS - 1 > all_see:
                seen = (origin + steps)[None, :]
                scores = tl.where((seen >= first) & (seen <= last_visible[:, None]), scores, -float("inf"))
            if WINDOW and origin < all_see_from:
                scores = tl.where((origin + steps)[None, :] >= first_visible[:, None], scores, -float("inf"))
            state = _fold(scores, value, state, SCALE)

        output, peak, mass = state
        output *= (1 / tl.maximum(mass, 1e-30))[:, None]
        if part < 0:
            tl.store(out + ((tokens * HEADS + heads) * HEAD_SIZE)[:, None] + dims, output, real[:, None] & in_head)
        else:
            slots = (tl.load(entry + 2, real, 0) + part) * HEADS + heads
            tl.store(parts + (slots * HEAD_SIZE)[:, None] + dims, output, real[:, None] & in_head)
            tl.store(part_masses + slots, peak + tl.log2(mass), real)
    if program == 0:
        wait_for_previous(CHAINED)


def attend(
    work: Tensor,
    programs: int,
    query: Tensor,
    layer_cache: Any,
    results: tuple[Tensor, ...],
    window: int | None,
    tile: AttentionTile,
) -> None:
    """`results` are the output, and the buffers for the parts and their masses."""
    keys, values = layer_cache
    _, kv_heads, block_size, head_size = keys.shape
    span = max(16, 1 << (head_size - 1).bit_length())
    tiles: list[Any] = [None, None]
    if tile.tma:
        tiles = [TensorDescriptor.from_tensor(cache.flatten(0, 1), [1, tile.keys, span]) for cache in layer_cache]
    launch(
        _attend,
        (programs, kv_heads) if tile.wide else (kv_heads, programs),
        *(work, query, keys, values, *tiles, *results),
        *(query.stride(0), query.shape[1], kv_heads, head_size, block_size, math.log2(math.e) / math.sqrt(head_size)),
        *(window or 0, int(tile.wide), tile.rows, tile.keys, span, card.current().fp8),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _merge(
    work: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_masses: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    entry, real = work + HEADER + tl.program_id(0) * ENTRY, tl.program_id(0) < tl.load(work)
    token, first_slot, count = tl.load(entry, real, 0), tl.load(entry + 2, real, 0), tl.load(entry + 3, real, 0)
    rows, dims = tl.arange(0, LANES * AT_ONCE)[:, None], tl.arange(0, SPAN)[None, :]
    if count > 0 or tl.program_id(0) == 0:
        wait_for_previous(CHAINED)
        # Each head has several lanes, and each lane a running softmax of its own, so the loop needs no reduction.
        heads, lanes = tl.program_id(1) * AT_ONCE + rows % AT_ONCE, rows // AT_ONCE
        output = tl.zeros((LANES * AT_ONCE, SPAN), tl.float32)
        peak, mass = tl.full(rows.shape, LOWEST, tl.float32), tl.zeros(rows.shape, tl.float32)
        for first in range(0, count, LANES):
            slots, present = (first_slot + first + lanes) * HEADS + heads, (first + lanes < count) & (heads < HEADS)
            pieces = tl.load(parts + slots * HEAD_SIZE + dims, present & (dims < HEAD_SIZE), 0.0)
            masses = tl.load(part_masses + slots, present, -float("inf"))
            new_peak = tl.maximum(peak, masses)
            weights, decay = tl.exp2(masses - new_peak), tl.exp2(peak - new_peak)
            output, peak, mass = output * decay + pieces * weights, new_peak, mass * decay + weights
        peak, mass = peak.reshape(LANES, AT_ONCE, 1), mass.reshape(LANES, AT_ONCE, 1)
        decay = tl.exp2(peak - tl.max(peak, 0, keep_dims=True))
        result = tl.sum(output.reshape(LANES, AT_ONCE, SPAN) * decay, 0) / tl.sum(mass * decay, 0)
        heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
        places = (token.to(tl.int64) * HEADS + heads) * HEAD_SIZE + dims
        tl.store(out + places, result, (count > 0) & (heads < HEADS) & (dims < HEAD_SIZE))


def merge(work: Tensor, results: tuple[Tensor, ...]) -> None:
    tokens, heads, head_size = results[0].shape
    lanes, at_once, warps = merge_tile(tokens)
    shape = (heads, head_size, lanes, at_once, 1 << (head_size - 1).bit_length())
    launch(_merge, (tokens, -(-heads // at_once)), work, *results, *shape, num_warps=warps)
