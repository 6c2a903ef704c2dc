"""The kernels around latent attention: RoPE and the cache write, and the products with each head's part of `kv_up`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind.backend import Batch, LatentAttentionSpec
from crosswind_cuda import gpu
from crosswind_cuda.kernels.fp8 import load_cached, to_fp8
from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.kernels.rowwise import RowNorm, empty_padded
from crosswind_cuda.tiles import padded

MAX_KERNEL_TOKENS = 64  # with more, cuBLAS is faster
WEIGHTS_PER_PROGRAM = 16384


@triton.jit
def _rotate(heads: tl.tensor, mask: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    x, y = tl.load(heads, mask).to(tl.float32), tl.load(heads + HALF, mask).to(tl.float32)
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def _store_cached(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target, to_fp8(values) if target.dtype.element_ty == tl.uint8 else values, mask)


@triton.jit
def _rotate_and_write_latent(
    rope_queries: tl.tensor,
    latents: tl.tensor,
    norm: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    EPS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    launch_dependents()
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None]
    dims, pairs = tl.arange(0, DIMS), tl.arange(0, PAIRS)
    in_latent, in_half = dims < LATENT_SIZE, pairs < HALF
    slot, angles = tl.load(slots + token), table + tl.load(positions + token) * 2 * HALF + pairs
    cos, sin, weight = tl.load(angles, in_half), tl.load(angles + HALF, in_half), tl.load(norm + dims, in_latent)
    wait_for_previous()

    source, target = latents + token * LATENT_STRIDE, cache + slot * (LATENT_SIZE + 2 * HALF)
    queries, in_query = rope_queries + token * TOKEN_STRIDE + heads * HEAD_STRIDE + pairs, (heads < HEADS) & in_half
    latent = tl.load(source + dims, in_latent, 0.0).to(tl.float32)
    key = _rotate(source + LATENT_SIZE + pairs, in_half, cos, sin, HALF)
    query = _rotate(queries, in_query, cos, sin, HALF)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT_SIZE + EPS) * weight
    tl.debug_barrier()  # one thread may store a query that another loads
    _store_cached(target + dims, latent, in_latent & (slot >= 0))  # a graph's padding has no slot
    for half in tl.static_range(2):
        _store_cached(target + LATENT_SIZE + half * HALF + pairs, key[half], in_half & (slot >= 0))
        tl.store(queries + half * HALF, query[half], in_query)


def rotate_and_write_latent(
    rope_queries: Tensor, latents: Tensor, norm: RowNorm, cache: Tensor, batch: Batch[Tensor], table: Tensor
) -> None:
    """The queries are rotated in place. A row of `latents` ends with the key's RoPE part, and goes to the cache."""
    tokens, heads, rope_size = rope_queries.shape
    sizes = heads, latents.shape[1] - rope_size, rope_size // 2
    launch(
        _rotate_and_write_latent,
        (tokens,),
        *(rope_queries, latents, norm.weight, table, batch.position_ids, batch.slots, cache, norm.eps),
        *(*rope_queries.stride()[:2], latents.stride(0), *sizes, *map(padded, sizes)),
    )


@triton.jit(do_not_specialize=["tokens"])
def _multiply_heads(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    launch_dependents()
    head, inputs = tl.program_id(1), tl.arange(0, DEPTH)
    outputs = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[:, None]
    weights = weight + head * MATRIX_STRIDE + inputs[:, None] * INPUT_STRIDE + outputs * OUTPUT_STRIDE
    matrix = tl.load(weights, (inputs < INPUTS)[:, None] & (outputs < OUTPUTS), 0.0)
    wait_for_previous()
    values = tl.load(x + rows * TOKEN_STRIDE + head * HEAD_STRIDE + inputs, (rows < tokens) & (inputs < INPUTS), 0.0)
    tl.store(
        out + (rows * HEADS + head) * OUTPUTS + outputs, tl.dot(values, matrix), (rows < tokens) & (outputs < OUTPUTS)
    )


def multiply_heads(x: Tensor, weight: Tensor) -> Tensor:
    """From [tokens, heads, inputs] and [heads, inputs, outputs] to [tokens, heads, outputs]."""
    tokens, (heads, inputs, outputs) = len(x), weight.shape
    out = empty_padded(x, tokens, heads, outputs)
    if tokens > MAX_KERNEL_TOKENS or x.dtype == torch.float32:
        torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
        return out
    rows, depth = 16 if tokens <= 32 else 64, padded(inputs)
    width = min(padded(WEIGHTS_PER_PROGRAM // depth), padded(outputs))
    launch(
        _multiply_heads,
        (-(-outputs // width), heads, -(-tokens // rows)),
        *(x, weight, out, tokens, *x.stride()[:2], *weight.stride(), heads, inputs, outputs, rows, depth, width),
    )
    return out


@triton.jit
def _expand_latents(
    slots: tl.tensor,
    cache: tl.tensor,
    kv_up: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    NOPE_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program makes one head's keys, or its values, for one block."""
    launch_dependents()
    HEAD_SIZE: tl.constexpr = NOPE_SIZE + ROPE_SIZE
    head, is_value, block = tl.program_id(0) // 2, tl.program_id(0) % 2 == 1, tl.program_id(1).to(tl.int64)
    rows, dims, depth = tl.arange(0, BLOCK_SIZE)[:, None], tl.arange(0, DIMS), tl.arange(0, DEPTH)[None, :]
    slot = tl.load(slots + block * BLOCK_SIZE + rows)
    dtype = keys.dtype.element_ty
    cached, computed = cache + slot * (LATENT_SIZE + ROPE_SIZE), dims < tl.where(is_value, VALUE_SIZE, NOPE_SIZE)
    weights = kv_up + (head * (NOPE_SIZE + VALUE_SIZE) + tl.where(is_value, NOPE_SIZE, 0) + dims)[:, None] * LATENT_SIZE
    wait_for_previous()
    result = tl.zeros((BLOCK_SIZE, DIMS), tl.float32)
    for first in range(0, LATENT_SIZE, DEPTH):
        latent = load_cached(cached + first + depth, (slot >= 0) & (first + depth < LATENT_SIZE), dtype)
        weight = tl.load(weights + first + depth, computed[:, None] & (first + depth < LATENT_SIZE), 0.0)
        result = tl.dot(latent, weight.T, result)
    target = tl.where(is_value, values, keys) + ((block * HEADS + head) * BLOCK_SIZE + rows) * HEAD_SIZE
    tl.store(target + dims, result, dims[None, :] < tl.where(is_value, HEAD_SIZE, NOPE_SIZE))
    if not is_value:
        for first in range(0, ROPE_SIZE, DEPTH):
            in_rope = first + depth < ROPE_SIZE
            rope_key = load_cached(cached + LATENT_SIZE + first + depth, (slot >= 0) & in_rope, dtype)
            tl.store(target + NOPE_SIZE + first + depth, rope_key, in_rope)


def expand_latents(slots: Tensor, cache: Tensor, kv_up: Tensor, expanded: Tensor, spec: LatentAttentionSpec) -> None:
    """Fills the first blocks of an ordinary KV cache from the latents at `slots`, with zeros where a slot is -1.

    `expanded` is [2, blocks, heads, block size, head size]. A value that is shorter than a key ends with zeros.
    """
    heads, block_size, head_size = expanded.shape[2:]
    launch(
        _expand_latents,
        (2 * heads, len(slots) // block_size),
        *(slots, cache, kv_up, *expanded, heads, spec.latent_size, spec.rope_size, spec.nope_size, spec.value_size),
        *(block_size, padded(head_size), 64),
        num_warps=8,
        # With FP8 the left operand is in registers, which a pipelined product would still read while they are reused.
        num_stages=4 if gpu.current().hopper and cache.dtype != torch.uint8 else 1,
    )
