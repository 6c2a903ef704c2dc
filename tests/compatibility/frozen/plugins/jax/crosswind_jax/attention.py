"""Paged attention with shapes that depend on the token bucket alone.

A batch is cut into tiles, each a few queries of one sequence, and a tile walks its context a page at a time with a
running softmax. The numbers of tiles and pages are values, so no context length causes a compilation.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crosswind.backend import Attention, Batch, Layout, Setup
from crosswind_jax.padded import NOWHERE, Padded, bucket, pad, upload

TILE_QUERIES = 32
PAGE_TOKENS = 128
"""Keys that a tile takes at once. Every block size divides it."""


class Plan(NamedTuple):
    tiles: Padded
    """For each: its sequence, first token, first position and number of queries."""
    block_tables: Array
    """[sequences, pages, blocks in a page]"""


class JaxAttention(Attention[Padded]):
    """A layer's cache is the list [keys, values]. JAX's arrays never change, so `write` replaces its members."""

    def __init__(self, setup: Setup, device: Any) -> None:
        self.setup = setup
        self.device = device

    def plan(self, layout: Layout) -> Plan:
        sequences, positions = layout.sequence_indices, layout.position_ids
        remaining = layout.input_lengths[sequences] - positions
        (firsts,) = ((layout.q_lens[sequences] - remaining) % TILE_QUERIES == 0).nonzero()
        tiles = np.stack([sequences[firsts], firsts, positions[firsts], remaining[firsts].clip(max=TILE_QUERIES)], 1)

        rows, pages = bucket(len(positions)), -(-self.setup.max_model_len // PAGE_TOKENS)
        tables = np.zeros((min(rows, self.setup.max_num_seqs), pages * PAGE_TOKENS // self.setup.block_size), np.int32)
        tables[: len(layout.q_lens), : layout.block_tables.shape[1]] = layout.block_tables
        return Plan(
            upload(pad(tiles, rows), self.device)._replace(length=len(tiles)),
            jax.device_put(tables.reshape(len(tables), pages, -1), self.device),
        )

    def write(self, key: Padded, value: Padded, layer_cache: Any, batch: Batch[Padded]) -> None:
        layer_cache[:] = _write(layer_cache, [key.data, value.data], batch.slots)

    def attend(self, query: Padded, layer_cache: Any, batch: Batch[Padded]) -> Padded:
        tile_size = min(TILE_QUERIES, len(query.data)) if batch.is_prefill else 1
        return Padded(_attend(query.data, layer_cache, batch.plan, tile_size), query.length)


@partial(jax.jit, donate_argnums=0)
def _write(caches: list[Array], news: list[Array], slots: Padded) -> list[Array]:
    blocks, offsets = jnp.divmod(slots.targets(), caches[0].shape[1])
    return [
        cache.at[blocks, offsets].set(lax.bitcast_convert_type(new, cache.dtype), mode="drop")
        for cache, new in zip(caches, news, strict=True)
    ]


@partial(jax.jit, static_argnums=3)
def _attend(query: Array, caches: list[Array], plan: Plan, tile_size: int) -> Array:
    def attend_tile(index: Array, output: Array) -> Array:
        sequence, first_token, first_position, count = plan.tiles.data[index]
        offsets = jnp.arange(tile_size)
        queries = query.at[first_token + offsets].get(mode="clip")
        attended = _attend_tile(queries, first_position, first_position + count, caches, plan.block_tables[sequence])
        return output.at[jnp.where(offsets < count, first_token + offsets, NOWHERE)].set(attended, mode="drop")

    return lax.fori_loop(0, plan.tiles.length, attend_tile, jnp.zeros_like(query))


def _attend_tile(queries: Array, start: Array, end: Array, caches: list[Array], pages: Array) -> Array:
    """Queries [q, heads, head size] from position `start` on, over a context of `end` tokens."""
    count, _, head_size = queries.shape
    num_kv_heads = caches[0].shape[2]
    grouped = queries.astype(jnp.float32).reshape(count, num_kv_heads, -1, head_size) * head_size**-0.5
    query_positions = (start + jnp.arange(count))[:, None, None, None]

    def take_page(page: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, total, weighted = state
        positions = page * PAGE_TOKENS + jnp.arange(PAGE_TOKENS)
        keys, values = (
            lax.bitcast_convert_type(cache[pages[page]], queries.dtype).reshape(PAGE_TOKENS, num_kv_heads, head_size)
            for cache in caches
        )
        values = jnp.where((positions < end)[:, None, None], values, 0)  # a weight of 0 would not hide a NaN
        scores = jnp.einsum("qhgd,khd->qhgk", grouped, keys, precision="highest")
        scores = jnp.where(positions <= query_positions, scores, -jnp.inf)
        new_best = jnp.maximum(best, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_best), jnp.exp(best - new_best)
        weighted = weighted * decay + jnp.einsum("qhgk,khd->qhgd", weights, values, precision="highest")
        return new_best, total * decay + weights.sum(-1, keepdims=True), weighted

    zeros = jnp.zeros_like(grouped[..., :1])
    state = (zeros - jnp.inf, zeros, jnp.zeros_like(grouped))
    _, total, weighted = lax.fori_loop(0, (end - 1) // PAGE_TOKENS + 1, take_page, state)
    return (weighted / total).reshape(queries.shape).astype(queries.dtype)
