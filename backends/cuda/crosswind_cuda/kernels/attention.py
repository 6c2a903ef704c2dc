"""Paged attention over a work list, and the merge of what it computed in parts. `work_list.py` has the format."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind.backend import AttentionSpec
from crosswind_cuda import work_list
from crosswind_cuda.kernels.fp8 import from_fp8
from crosswind_cuda.kernels.launch import launch, launch_dependents, prefetch, wait_for_previous
from crosswind_cuda.kernels.rowwise import tanh
from crosswind_cuda.tiles import AttentionTile, merge_tile

HEADER, ENTRY, ITEM = (tl.constexpr(size) for size in (work_list.HEADER, work_list.ENTRY, work_list.ITEM))
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # a finite floor for a running maximum, so that a row that sees no key stays a number


@triton.jit
def _online_softmax(scores: tl.tensor, value: tl.tensor, state: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Add one tile of keys to a running softmax, in base 2."""
    output, row_max, row_sum = state
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights, decay = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
    output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")
    return output, new_max, row_sum * decay + tl.sum(weights, 1)


@triton.jit
def pages(
    table: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """The page that holds a head's tile of keys, in a cache viewed as [pages, block size, head size]."""
    if KEYS > BLOCK_SIZE:
        first += tl.arange(0, KEYS)
    return tl.load(table + first // BLOCK_SIZE, first < end, 0) * KV_HEADS + kv_head


@triton.jit
def _gate(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sigmoid(tl.load(pointers, mask, 0.0).to(tl.float32))


@triton.jit
def _attend(
    work: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    PREFILL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    launch_dependents()
    FP8: tl.constexpr = keys.dtype.element_ty == tl.uint8
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # Prefill programs start head by head, to share keys in L2. Decode programs start with the largest shares.
    program, kv_head, section = tl.program_id(1 - PREFILL), tl.program_id(PREFILL), work + 2 + 3 * PREFILL
    programs, starts, items = tl.load(section), work + tl.load(section + 1), work + tl.load(section + 2)
    first_item = tl.load(starts + program, program < programs, 0)
    last_item = tl.load(starts + program + 1, program < programs, 0)
    # A tile's rows are the query heads of one KV head, token after token, so each key is read once for them all.
    rows, key_range, dims = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, DIMS)[None, :]
    heads, in_head = kv_head * GROUP + rows % GROUP, dims < HEAD_SIZE

    for index in range(first_item, last_item):
        item = items + index * ITEM
        entry, valid = work + HEADER + (tl.load(item) + rows // GROUP) * ENTRY, rows // GROUP < tl.load(item + 1)
        table = work + tl.load(work + 1) + tl.load(item + 2)
        start, end, part = tl.multiple_of(tl.load(item + 3), KEYS), tl.load(item + 4), tl.load(item + 5)
        tokens, positions = tl.load(entry, valid, 0).to(tl.int64), tl.load(entry + 1, valid, end)
        page = pages(table, kv_head, start, end, KV_HEADS, BLOCK_SIZE, KEYS)
        if key_tiles is not None and not PREFILL:
            tile = (page.to(tl.int64) * BLOCK_SIZE + start % BLOCK_SIZE) * HEAD_SIZE
            prefetch(keys + tile, tl.minimum(end - start, KEYS) * HEAD_SIZE)
            prefetch(values + tile, tl.minimum(end - start, KEYS) * HEAD_SIZE)
        last_visible = tl.minimum(positions, end - 1)
        mask_after = tl.min(last_visible) if PREFILL else end - 1
        if WINDOW:
            window_start = tl.min(tl.where(valid, positions, 1 << 30)) - WINDOW + 1
            first_visible = tl.where(valid, positions - WINDOW + 1, 0)
            mask_before = tl.max(first_visible)
        wait_for_previous()
        query_offsets = (tokens * QUERY_STRIDE + heads * HEAD_SIZE)[:, None] + dims
        query = tl.load(queries + query_offsets, valid[:, None] & in_head, 0.0)
        if FP8:  # FP8 converts to float16 in one instruction, but to bfloat16 in three
            query = query.to(tl.float16 if query.dtype.is_bf16() else query.dtype)
        state = tl.zeros((ROWS, DIMS), tl.float32), tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
        if sinks is not None:  # a key with no value, which only a token's first part has
            sink = tl.load(sinks + heads) * LOG2_E
            state = state[0], tl.where(part <= 0, sink, state[1]), tl.where(part <= 0, 1.0, state[2])

        for first in range(start, end, KEYS):
            # The cache past the end may hold NaN, which a weight of zero would not cancel, so it is never loaded.
            if key_tiles is not None:  # TMA has no masks: the last tile moves back, and reads zeros before its page
                origin = tl.minimum(first, end - KEYS)
                corner = [page, origin - first // BLOCK_SIZE * BLOCK_SIZE, 0]
                key, value = key_tiles.load(corner).reshape(KEYS, DIMS), value_tiles.load(corner).reshape(KEYS, DIMS)
            else:
                origin = first
                cache_rows = page.to(tl.int64) * BLOCK_SIZE + (first + key_range) % BLOCK_SIZE
                offsets = cache_rows[:, None] * HEAD_SIZE + dims
                written = (first + key_range < end)[:, None] & in_head
                if WINDOW:  # a block behind the window may have been freed, and hold NaN too
                    written = written & (first + key_range >= window_start)[:, None]
                key, value = tl.load(keys + offsets, written, 0), tl.load(values + offsets, written, 0)
            if FP8:
                key, value = from_fp8(key).to(query.dtype), from_fp8(value).to(query.dtype)
            # Looked up one iteration early, or Triton would pipeline this load instead of the tiles' loads.
            page = pages(table, kv_head, first + KEYS, end, KV_HEADS, BLOCK_SIZE, KEYS)
            scores = tl.dot(query, key.T, input_precision="ieee")
            if SOFT_CAP > 0:
                scores = tanh(scores * (SCALE / SOFT_CAP))
            if first + KEYS - 1 > mask_after:
                seen = (origin + key_range)[None, :]
                scores = tl.where((seen >= first) & (seen <= last_visible[:, None]), scores, -float("inf"))
            if WINDOW and origin < mask_before:
                scores = tl.where((origin + key_range)[None, :] >= first_visible[:, None], scores, -float("inf"))
            state = _online_softmax(scores, value, state, (SOFT_CAP if SOFT_CAP > 0 else SCALE) * LOG2_E)

        output, row_max, row_sum = state
        output *= (1 / tl.maximum(row_sum, 1e-30))[:, None]
        if part < 0:
            if gates is not None:
                output *= _gate(gates + query_offsets, valid[:, None] & in_head)
            tl.store(out + ((tokens * HEADS + heads) * HEAD_SIZE)[:, None] + dims, output, valid[:, None] & in_head)
        else:
            slots = (tl.load(entry + 2, valid, 0) + part) * HEADS + heads
            tl.store(parts + (slots * HEAD_SIZE)[:, None] + dims, output, valid[:, None] & in_head)
            tl.store(part_lse + slots, row_max + tl.log2(row_sum), valid)
    if program == 0:
        wait_for_previous()


def attend(
    work: Tensor,
    programs: int,
    query: Tensor,
    layer_cache: Any,
    results: tuple[Tensor, ...],
    spec: AttentionSpec,
    tile: AttentionTile,
    sinks: Tensor | None,
    gates: Tensor | None,
) -> None:
    """`results` are the output, and the buffers for the parts and their log-sum-exps.

    `gates` have the shape and the strides of `query`. The output is multiplied by their sigmoid.
    """
    _, kv_heads, block_size, head_size = layer_cache[0].shape
    dims = max(16, 1 << (head_size - 1).bit_length())
    tiles: list[Any] = [None, None]
    if tile.tma:
        tiles = [TensorDescriptor.from_tensor(cache.flatten(0, 1), [1, tile.keys, dims]) for cache in layer_cache]
    launch(
        _attend,
        (programs, kv_heads) if tile.prefill else (kv_heads, programs),
        *(work, query, *layer_cache, *tiles, sinks, gates, *results),
        *(query.stride(0), query.shape[1], kv_heads, head_size, block_size, spec.scale or head_size**-0.5),
        *(spec.soft_cap or 0, spec.window or 0, int(tile.prefill), tile.rows, tile.keys, dims),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _merge(
    work: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    gates: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    launch_dependents()
    entry, valid = work + HEADER + tl.program_id(0) * ENTRY, tl.program_id(0) < tl.load(work)
    token, first_slot, count = tl.load(entry, valid, 0), tl.load(entry + 2, valid, 0), tl.load(entry + 3, valid, 0)
    rows, dims = tl.arange(0, LANES * BLOCK_HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    if count > 0 or tl.program_id(0) == 0:
        wait_for_previous()
        # Each head has several lanes, and each lane a running softmax of its own, so the loop needs no reduction.
        heads, lanes = tl.program_id(1) * BLOCK_HEADS + rows % BLOCK_HEADS, rows // BLOCK_HEADS
        output = tl.zeros((LANES * BLOCK_HEADS, DIMS), tl.float32)
        row_max, row_sum = tl.full(rows.shape, LOWEST, tl.float32), tl.zeros(rows.shape, tl.float32)
        for first in range(0, count, LANES):
            slots, present = (first_slot + first + lanes) * HEADS + heads, (first + lanes < count) & (heads < HEADS)
            pieces = tl.load(parts + slots * HEAD_SIZE + dims, present & (dims < HEAD_SIZE), 0.0)
            lse = tl.load(part_lse + slots, present, -float("inf"))
            new_max = tl.maximum(row_max, lse)
            weights, decay = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
            output, row_max, row_sum = output * decay + pieces * weights, new_max, row_sum * decay + weights
        row_max, row_sum = row_max.reshape(LANES, BLOCK_HEADS, 1), row_sum.reshape(LANES, BLOCK_HEADS, 1)
        decay = tl.exp2(row_max - tl.max(row_max, 0, keep_dims=True))
        result = tl.sum(output.reshape(LANES, BLOCK_HEADS, DIMS) * decay, 0) / tl.sum(row_sum * decay, 0)
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        offsets, mask = heads * HEAD_SIZE + dims, (count > 0) & (heads < HEADS) & (dims < HEAD_SIZE)
        if gates is not None:
            result *= _gate(gates + token.to(tl.int64) * GATE_STRIDE + offsets, mask)
        tl.store(out + token.to(tl.int64) * HEADS * HEAD_SIZE + offsets, result, mask)


def merge(work: Tensor, results: tuple[Tensor, ...], gates: Tensor | None = None) -> None:
    tokens, heads, head_size = results[0].shape
    lanes, block_heads, warps = merge_tile(tokens)
    shape = (
        0 if gates is None else gates.stride(0),
        heads,
        head_size,
        lanes,
        block_heads,
        1 << (head_size - 1).bit_length(),
    )
    launch(_merge, (tokens, -(-heads // block_heads)), work, *results, gates, *shape, num_warps=warps)
