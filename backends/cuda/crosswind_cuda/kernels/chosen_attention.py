"""Attention of single tokens to the keys at given slots, for grouped heads and for latents alike."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind.backend import AttentionSpec, LatentAttentionSpec
from crosswind_cuda import gpu
from crosswind_cuda.kernels.attention import LOG2_E, LOWEST
from crosswind_cuda.kernels.fp8 import load_cached
from crosswind_cuda.kernels.indexer import load_entry, wait_if
from crosswind_cuda.kernels.launch import launch, launch_dependents
from crosswind_cuda.tiles import padded

MAX_SPLITS = tl.constexpr(32)


@triton.jit
def _attend_chosen(
    entries: tl.tensor,
    chosen: tl.tensor,
    queries: tl.tensor,
    rope_queries: tl.tensor,
    gates: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    ROPE_TOKEN_STRIDE: tl.constexpr,
    ROPE_HEAD_STRIDE: tl.constexpr,
    CHOSEN_WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    ROPE_DIMS: tl.constexpr,
) -> None:
    """A program has some heads of one KV head, one entry, and every n-th tile of keys. A latent has no `values`."""
    launch_dependents()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    entry, split, splits = (tl.program_id(0) // (KV_HEADS * TILES)).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    kv_head, members = tl.program_id(0) // TILES % KV_HEADS, tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    heads, dims, rope_dims = kv_head * GROUP + members, tl.arange(0, DIMS)[None, :], tl.arange(0, ROPE_DIMS)[None, :]
    exists, token, _, _ = load_entry(entries, entry)
    wait_if(exists)
    if exists:
        offsets, mask = heads[:, None] * SIZE + dims, (members < GROUP)[:, None] & (dims < SIZE)
        query = tl.load(queries + token * TOKEN_STRIDE + offsets, mask, 0.0)
        if rope_queries is not None:
            source = rope_queries + token * ROPE_TOKEN_STRIDE + heads[:, None] * ROPE_HEAD_STRIDE + rope_dims
            rope_query = tl.load(source, (members < GROUP)[:, None] & (rope_dims < ROPE_SIZE), 0.0)
        output = tl.zeros((ROWS, DIMS), tl.float32)
        row_max, row_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
        own, indices = chosen + entry * CHOSEN_WIDTH, split * KEYS + tl.arange(0, KEYS)
        slots = tl.load(own + indices, indices < COUNT, -1)
        for _first in range(split * KEYS, COUNT, splits * KEYS):
            present, page = slots >= 0, (slots // BLOCK_SIZE * KV_HEADS + kv_head).to(tl.int64)
            rows = ((page * BLOCK_SIZE + slots % BLOCK_SIZE) * (SIZE + ROPE_SIZE))[:, None]
            key = load_cached(keys + rows + dims, present[:, None] & (dims < SIZE), query.dtype)
            scores = tl.dot(query, key.T, input_precision="ieee")
            if values is None:
                in_rope = present[:, None] & (rope_dims < ROPE_SIZE)
                rope_key, value = load_cached(keys + rows + SIZE + rope_dims, in_rope, query.dtype), key
                scores = tl.dot(rope_query, rope_key.T, scores, input_precision="ieee")
            else:
                value = load_cached(values + rows + dims, present[:, None] & (dims < SIZE), query.dtype)
            # Looked up one iteration early, or Triton would pipeline this load instead of the tiles' loads.
            indices += splits * KEYS
            slots = tl.load(own + indices, indices < COUNT, -1)
            scores = tl.where(present[None, :], scores * (SCALE * LOG2_E), -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
            output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")

        output /= tl.maximum(row_sum, 1e-30)[:, None]
        if parts is not None:
            places = (entry * HEADS + heads) * splits + split
            tl.store(parts + places[:, None] * SIZE + dims, output, mask)
            tl.store(part_lse + places, row_max + tl.log2(row_sum), members < GROUP)
        else:
            if gates is not None:
                output *= tl.sigmoid(tl.load(gates + token * TOKEN_STRIDE + offsets, mask).to(tl.float32))
            tl.store(out + token * HEADS * SIZE + offsets, output, mask)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    entries: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    splits: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    launch_dependents()
    entry, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIMS)
    exists, token, _, _ = load_entry(entries, entry)
    places, present = (entry * HEADS + head) * splits + tl.arange(0, MAX_SPLITS), tl.arange(0, MAX_SPLITS) < splits
    wait_if(exists)
    if exists:
        lse = tl.load(part_lse + places, present, -float("inf"))
        pieces = tl.load(parts + places[:, None] * SIZE + dims[None, :], present[:, None] & (dims < SIZE)[None, :], 0.0)
        weights = tl.exp2(lse - tl.max(lse))
        result = tl.sum(pieces * weights[:, None], 0) / tl.sum(weights)
        if gates is not None:
            result *= tl.sigmoid(tl.load(gates + token * TOKEN_STRIDE + head * SIZE + dims, dims < SIZE).to(tl.float32))
        tl.store(out + (token * HEADS + head) * SIZE + dims, result, dims < SIZE)


def attend_chosen(
    entries: Tensor,
    chosen: Tensor,
    queries: tuple[Tensor, Tensor | None],
    gates: Tensor | None,
    layer_cache: Any,
    out: Tensor,
    spec: AttentionSpec | LatentAttentionSpec,
) -> None:
    """Writes the entries' rows of `out`. The second of `queries` is a latent's RoPE part. `gates` are as the first."""
    assert spec.indexer
    (query, rope_query), (_, heads, size), info = queries, out.shape, gpu.current()
    group, dims, is_small = heads // spec.num_kv_heads, padded(size), out.element_size() == 4 or not info.hopper
    rows, keys = (16, 16) if is_small else (min(padded(group), 32), 32)
    programs = len(chosen) * spec.num_kv_heads * -(-group // rows)
    splits = max(1, min(4 * info.num_sms // programs, -(-spec.indexer.max_keys // keys), MAX_SPLITS.value))
    parts = part_lse = None
    if splits > 1:
        parts = out.new_empty((len(chosen), heads, splits, size), dtype=torch.float32)
        part_lse = parts.new_empty(parts.shape[:3])
    launch(
        _attend_chosen,
        (programs, splits),
        *(entries, chosen, query, rope_query, gates, *layer_cache, out, parts, part_lse, query.stride(0)),
        *((0, 0) if rope_query is None else rope_query.stride()[:2]),
        *(chosen.shape[1], spec.indexer.max_keys, heads, spec.num_kv_heads, size, spec.head_size - size),
        *(layer_cache[0].shape[2], spec.scale or size**-0.5, rows, keys, dims, padded(spec.head_size - size)),
        num_warps=8 if rows * dims > 8192 else 4,
        num_stages=1 if out.element_size() == 4 else 3,
    )
    if splits > 1:
        shape = query.stride(0), heads, size, dims
        launch(_merge_splits, (len(chosen), heads), entries, gates, out, parts, part_lse, splits, *shape)
