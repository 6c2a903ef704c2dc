"""The gated delta net's convolution and recurrence, one token after another.

The numbers of sequences and of their tokens are values, so shapes depend on the token bucket alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crosswind.backend import GatedDeltaSpec, Layout
from crosswind_jax.padded import Padded, bucket, pad, upload

L2_EPS = 1e-6


def plan_sequences(layout: Layout, device: Any) -> Padded:
    """From the state group's layout. For each sequence: its slot, cached tokens, first token, first draft and end."""
    ends = layout.q_lens.cumsum()
    first_drafts = ends if layout.draft_counts is None else ends - layout.draft_counts
    columns = layout.block_tables[:, 0], layout.input_lengths - layout.q_lens, ends - layout.q_lens, first_drafts, ends
    return upload(pad(np.stack(columns, 1), bucket(int(ends[-1]))), device)._replace(length=len(ends))


def gated_delta(
    spec: GatedDeltaSpec, pools: list[Array], sequences: Padded, conv: Array, qkv: Array, beta: Array, decay: Array
) -> tuple[list[Array], Array]:
    """The layer's new pools of state, and its output, [tokens, value heads, value size]. All are float32."""

    def take_token(token: Array, carried: list[Array]) -> list[Array]:
        history, state, output = carried
        window = jnp.concatenate([history, qkv[token][None]])
        query, key, value = _heads(spec, jax.nn.silu((window * conv.T).sum(0)))
        state = state * decay[token][:, None, None]
        update = beta[token][:, None] * (value - (state * key[..., None]).sum(1))
        state += key[..., None] * update[:, None]
        return [window[1:], state, output.at[token].set((state * query[..., None]).sum(1))]

    def take_sequence(index: Array, carried: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        pools, output = carried
        slot, cached, first, first_draft, end = sequences.data[index]
        before = [jnp.where(cached > 0, pool[slot], 0) for pool in pools]  # a new sequence's slot may hold anything
        *after, output = lax.fori_loop(first, first_draft, take_token, [*before, output])
        # Drafts may be rejected, so they get outputs, but the state after them is not stored.
        *_, output = lax.fori_loop(first_draft, end, take_token, [*after, output])
        return [pool.at[slot].set(new) for pool, new in zip(pools, after, strict=True)], output

    output = jnp.zeros((len(qkv), spec.value_heads, spec.value_size), jnp.float32)
    return lax.fori_loop(0, sequences.length, take_sequence, (pools, output))


def _heads(spec: GatedDeltaSpec, channels: Array) -> tuple[Array, Array, Array]:
    """One token's query, key and value, each [value heads, size]."""
    queries_and_keys, value = jnp.split(channels, [2 * spec.key_heads * spec.key_size])
    heads = queries_and_keys.reshape(2, spec.key_heads, spec.key_size)
    heads *= lax.rsqrt(jnp.square(heads).sum(-1, keepdims=True) + L2_EPS)
    query, key = heads.repeat(spec.value_heads // spec.key_heads, axis=1)
    return query * spec.key_size**-0.5, key, value.reshape(spec.value_heads, spec.value_size)
