"""Attention on the cached latents, with the keys' up projection absorbed into the queries.

It follows the same work list as `attention.py`, with groups of query heads in the place of KV heads. One tile of
latents serves as both keys and values, so the cache is read once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind.backend import LatentAttentionSpec
from crosswind_cuda.kernels.attention import ENTRY, HEADER, ITEM, LOG2_E, LOWEST, pages
from crosswind_cuda.kernels.fp8 import from_fp8
from crosswind_cuda.kernels.launch import launch, launch_dependents, prefetch, wait_for_previous
from crosswind_cuda.tiles import AttentionTile, padded


@triton.jit
def _attend_latent(
    work: tl.tensor,
    absorbed: tl.tensor,
    rope_queries: tl.tensor,
    cache: tl.tensor,
    latent_tiles: tl.tensor,
    rope_tiles: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    PREFILL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT_DIMS: tl.constexpr,
    ROPE_DIMS: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> None:
    """With `KEY_AXIS` 0, scores and outputs are transposed: Hopper's products need 64 rows, but take few columns."""
    launch_dependents()
    WIDTH: tl.constexpr = LATENT_SIZE + ROPE_SIZE
    FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    program, section = tl.program_id(1), work + 2 + 3 * PREFILL
    programs, starts, items = tl.load(section), work + tl.load(section + 1), work + tl.load(section + 2)
    first_item = tl.load(starts + program, program < programs, 0)
    last_item = tl.load(starts + program + 1, program < programs, 0)
    rows, key_range = tl.arange(0, ROWS), tl.arange(0, KEYS)
    dims, rope_dims = tl.arange(0, LATENT_DIMS)[None, :], tl.arange(0, ROPE_DIMS)[None, :]
    heads, in_latent, in_rope = tl.program_id(0) * GROUP + rows % GROUP, dims < LATENT_SIZE, rope_dims < ROPE_SIZE

    for index in tl.range(first_item, last_item, disable_licm=True):
        item = items + index * ITEM
        entry = work + HEADER + (tl.load(item) + rows // GROUP) * ENTRY
        valid = (rows // GROUP < tl.load(item + 1)) & (heads < HEADS)
        table = work + tl.load(work + 1) + tl.load(item + 2)
        start, end, part = tl.multiple_of(tl.load(item + 3), KEYS), tl.load(item + 4), tl.load(item + 5)
        tokens, positions = tl.load(entry, valid, 0).to(tl.int64), tl.load(entry + 1, valid, end)
        block = pages(table, 0, start, end, 1, BLOCK_SIZE, KEYS)
        if latent_tiles is not None and not PREFILL:
            row = block.to(tl.int64) * BLOCK_SIZE + start % BLOCK_SIZE
            prefetch(cache + row * WIDTH, tl.minimum(end - start, KEYS) * WIDTH)
        last_visible = tl.expand_dims(tl.minimum(positions, end - 1), KEY_AXIS)
        mask_after = tl.min(last_visible) if PREFILL else end - 1
        wait_for_previous()
        offsets = ((tokens * HEADS + heads) * LATENT_SIZE)[:, None] + dims
        query = tl.load(absorbed + offsets, valid[:, None] & in_latent, 0.0)
        rope_offsets = (tokens * TOKEN_STRIDE + heads * HEAD_STRIDE)[:, None] + rope_dims
        rope_query = tl.load(rope_queries + rope_offsets, valid[:, None] & in_rope, 0.0)
        if FP8 and query.dtype.is_bf16():  # FP8 converts to float16 in one instruction, but to bfloat16 in three
            query, rope_query = query.to(tl.float16), rope_query.to(tl.float16)
        output = tl.zeros((ROWS, LATENT_DIMS) if KEY_AXIS else (LATENT_DIMS, ROWS), tl.float32)
        row_max, row_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)

        for first in range(start, end, KEYS):
            # The cache past the end may hold NaN, which a weight of zero would not cancel, so it is never loaded.
            if latent_tiles is not None:  # TMA has no masks: the last tile moves back, and reads zeros before its block
                origin = tl.minimum(first, end - KEYS)
                corner = [block, origin - first // BLOCK_SIZE * BLOCK_SIZE, 0]
                latent = latent_tiles.load(corner).reshape(KEYS, LATENT_DIMS)
                rope_key = rope_tiles.load(corner).reshape(KEYS, ROPE_DIMS)
            else:
                origin, written = first, (first + key_range < end)[:, None]
                cached = cache + ((block.to(tl.int64) * BLOCK_SIZE + (first + key_range) % BLOCK_SIZE) * WIDTH)[:, None]
                latent = tl.load(cached + dims, written & in_latent, 0)
                rope_key = tl.load(cached + LATENT_SIZE + rope_dims, written & in_rope, 0)
            if FP8:
                latent, rope_key = from_fp8(latent).to(query.dtype), from_fp8(rope_key).to(query.dtype)
            # Looked up one iteration early, or Triton would pipeline this load instead of the tiles' loads.
            block = pages(table, 0, first + KEYS, end, 1, BLOCK_SIZE, KEYS)
            if KEY_AXIS:
                latent_scores = tl.dot(query, latent.T, input_precision="ieee")
                rope_scores = tl.dot(rope_query, rope_key.T, input_precision="ieee")
            else:
                latent_scores, rope_scores = tl.dot(latent, query.T), tl.dot(rope_key, rope_query.T)
            # If Triton saw one product feed another, two groups of warps would both compute all of the first one.
            # Scaling the two apart, and the branch, keep it from that.
            scores = latent_scores * (SCALE * LOG2_E) + rope_scores * (SCALE * LOG2_E)
            if first + KEYS - 1 > mask_after:
                seen = tl.expand_dims(origin + key_range, 1 - KEY_AXIS)
                scores = tl.where((seen >= first) & (seen <= last_visible), scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, KEY_AXIS))
            weights, decay = tl.exp2(scores - tl.expand_dims(new_max, KEY_AXIS)), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, KEY_AXIS)
            output *= tl.expand_dims(decay, KEY_AXIS)
            if KEY_AXIS:
                output = tl.dot(weights.to(latent.dtype), latent, output, input_precision="ieee")
            else:
                output = tl.dot(latent.T, weights.to(latent.dtype), output)

        output *= tl.expand_dims(1 / tl.maximum(row_sum, 1e-30), KEY_AXIS)
        result = output if KEY_AXIS else output.T
        if part < 0:
            tl.store(out + offsets, result, valid[:, None] & in_latent)
        else:
            slots = (tl.load(entry + 2, valid, 0) + part) * HEADS + heads
            tl.store(parts + (slots * LATENT_SIZE)[:, None] + dims, result, valid[:, None] & in_latent)
            tl.store(part_lse + slots, row_max + tl.log2(row_sum), valid)
    if program == 0:
        wait_for_previous()


def attend_latent(
    work: Tensor,
    grid: tuple[int, int],
    queries: tuple[Tensor, Tensor],
    cache: Tensor,
    results: tuple[Tensor, ...],
    spec: LatentAttentionSpec,
    tile: AttentionTile,
) -> None:
    """`grid` is the groups of heads, and the programs of each. `queries` are the absorbed parts and the RoPE parts."""
    sizes, block_size = (spec.latent_size, spec.rope_size), cache.shape[2]
    tiles: list[Any] = [None, None]
    if tile.tma:
        halves = cache[:, 0].split(sizes, dim=2)
        tiles = [TensorDescriptor.from_tensor(half, [1, tile.keys, padded(half.shape[2])]) for half in halves]
    key_axis = 0 if tile.rows < 64 <= tile.keys else 1
    launch(
        _attend_latent,
        grid,
        *(work, *queries, cache, *tiles, *results, *queries[1].stride()[:2], spec.num_heads),
        *(-(-spec.num_heads // grid[0]), *sizes, block_size, spec.scale, int(tile.prefill), tile.rows, tile.keys),
        *(*map(padded, sizes), key_axis),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
