"""Everything between the QKV product and attention: the norms on queries and keys, RoPE, and the cache write."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from crosswind.backend import Batch, DecoderSpec
from crosswind.runtime import Layer
from crosswind_cuda.kernels.fp8 import to_fp8
from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous

BLOCK_HEADS = tl.constexpr(16)


@triton.jit
def _rotate_and_write(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    HALF: tl.constexpr = HEAD_SIZE // 2
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    mask = (heads < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    slot, angles = tl.load(slots + token), table + tl.load(positions + token) * HEAD_SIZE + pairs
    cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    if query_norm is not None:
        norm_weights = tl.where(is_query, query_norm, key_norm) + pairs
        first_weight, second_weight = tl.load(norm_weights, mask), tl.load(norm_weights + HALF, mask)
    wait_for_previous()

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_SIZE + pairs
    first, second = tl.load(source, mask, 0.0), tl.load(source + HALF, mask, 0.0)
    x, y = first.to(tl.float32), second.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / HEAD_SIZE + EPS)
        x, y = x * scale * first_weight, y * scale * second_weight
    x, y = tl.where(is_value, first, x * cos - y * sin), tl.where(is_value, second, y * cos + x * sin)

    tl.store(source, x, mask & is_query)
    tl.store(source + HALF, y, mask & is_query)
    page = slot // BLOCK_SIZE * KV_HEADS + (heads - HEADS) % KV_HEADS
    target = tl.where(is_value, values, keys) + (page * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_SIZE + pairs
    cached = mask & (heads >= HEADS) & (slot >= 0)  # a graph's padding has no slot
    if keys.dtype.element_ty == tl.uint8:
        x, y = to_fp8(x), to_fp8(y)
    tl.store(target, x, cached)
    tl.store(target + HALF, y, cached)


def rotate_and_write(
    qkv: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor], table: Tensor, spec: DecoderSpec
) -> None:
    """Queries are rotated in place. Keys and values are written to the cache."""
    keys, values = layer_cache
    norm_weights = (norm and norm.weight for norm in (layer.query_norm, layer.key_norm))
    launch(
        _rotate_and_write,
        (qkv.shape[0], -(-(spec.num_heads + 2 * spec.num_kv_heads) // BLOCK_HEADS.value)),
        *(qkv, *norm_weights, table, batch.position_ids, batch.slots, keys, values),
        *(spec.norm_eps, spec.num_heads, spec.num_kv_heads, spec.head_size, keys.shape[2]),
        1 << (spec.head_size // 2 - 1).bit_length(),
    )
