"""Everything between the QKV product and attention: the norms on queries and keys, RoPE, and the cache write."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from crosswind.backend import Batch, DecoderSpec
from crosswind.runtime import Layer
from crosswind_cuda.kernels.fp8 import to_fp8
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous

HEADS_AT_ONCE = 16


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
    AT_ONCE: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    HALF: tl.constexpr = HEAD_SIZE // 2
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)[None, :]
    heads = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    slot, angles = tl.load(slots + token), table + tl.load(positions + token) * HEAD_SIZE + pairs
    cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    if query_norm is not None:
        gains = tl.where(is_query, query_norm, key_norm) + pairs
        first_gain, second_gain = tl.load(gains, inside), tl.load(gains + HALF, inside)
    wait_for_previous(CHAINED)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_SIZE + pairs
    first, second = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    x, y = first.to(tl.float32), second.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / HEAD_SIZE + EPS)
        x, y = x * scale * first_gain, y * scale * second_gain
    x, y = tl.where(is_value, first, x * cos - y * sin), tl.where(is_value, second, y * cos + x * sin)

    tl.store(source, x, inside & is_query)
    tl.store(source + HALF, y, inside & is_query)
    page = slot // BLOCK_SIZE * KV_HEADS + (heads - HEADS) % KV_HEADS
    target = tl.where(is_value, values, keys) + (page * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_SIZE + pairs
    cached = inside & (heads >= HEADS) & (slot >= 0)  # a graph's padding has no slot
    if keys.dtype.element_ty == tl.uint8:
        x, y = to_fp8(x), to_fp8(y)
    tl.store(target, x, cached)
    tl.store(target + HALF, y, cached)


def rotate_and_write(
    qkv: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor], table: Tensor, spec: DecoderSpec
) -> None:
    """Queries turn in place. Keys and values go to the cache."""
    keys, values = layer_cache
    gains = (norm and norm.weight for norm in (layer.query_norm, layer.key_norm))
    launch(
        _rotate_and_write,
        (qkv.shape[0], -(-(spec.num_heads + 2 * spec.num_kv_heads) // HEADS_AT_ONCE)),
        *(qkv, *gains, table, batch.position_ids, batch.slots, keys, values),
        *(spec.norm_eps, spec.num_heads, spec.num_kv_heads, spec.head_size, keys.shape[2]),
        *(HEADS_AT_ONCE, 1 << (spec.head_size // 2 - 1).bit_length()),
    )
