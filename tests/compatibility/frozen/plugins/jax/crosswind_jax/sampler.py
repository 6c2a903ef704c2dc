"""Sampling as `crosswind.sampler` defines it, with the same noise, so that a seed means the same here."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crosswind.backend import Sampled, Sampling
from crosswind.runtime import LARGEST_REPETITION, LARGEST_UNIFORM, TOKEN_MULTIPLIERS, noise_keys
from crosswind_jax.padded import Padded, bucket, pad


def sample(logits: Padded, sampling: Sampling[Padded]) -> Sampled[Padded]:
    history, adjusted = sampling.history.data, logits.data
    rows, positions, prompt_lengths = map(pad, (sampling.rows, sampling.positions, sampling.prompt_lengths))
    if sampling.bias:
        adjusted = _add_bias(adjusted, *(pad(np.array(column)) for column in zip(*sampling.bias, strict=True)))
    repetition = sampling.repetition_penalty.clip(1 / LARGEST_REPETITION, LARGEST_REPETITION)
    penalties = np.stack([repetition, sampling.frequency_penalty, sampling.presence_penalty], axis=1)
    if (penalties != (1, 0, 0)).any():
        adjusted = _penalise(adjusted, history, rows, positions, prompt_lengths, pad(penalties))

    filters = (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p)
    sort = bool(sampling.top_k.any() or (sampling.top_p < 1).any())
    drawn = _draw(adjusted, pad(noise_keys(sampling.seeds, sampling.positions)), sort, *map(pad, filters))
    arrays = _score(logits.data, drawn, history, rows, positions, prompt_lengths)
    if (num_top := int(sampling.num_top.max())) >= 0:
        arrays += _report(logits.data, arrays[0], min(bucket(num_top), logits.data.shape[1]))
    return Sampled(*(Padded(array, logits.length) for array in arrays))


@jax.jit
def _add_bias(logits: Array, rows: Array, token_ids: Array, values: Array) -> Array:
    return logits.at[rows, token_ids].add(values)


@jax.jit
@partial(jax.vmap, in_axes=(0, None, 0, 0, 0, 0))
def _penalise(logits: Array, history: Array, row: Array, length: Array, prompt_length: Array, by: Array) -> Array:
    repetition, frequency, presence = by
    columns = jnp.arange(history.shape[1])

    def count_from(start: Array | int) -> Array:
        return jnp.zeros_like(logits).at[history[row]].add((start <= columns) & (columns < length), mode="drop")

    in_output = count_from(prompt_length)
    logits = jnp.where(count_from(0) > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - frequency * in_output - presence * (in_output > 0)


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, 0, 0, 0, 0))
def _draw(
    logits: Array, key: Array, sort: Array, temperature: Array, min_p: Array, top_k: Array, top_p: Array
) -> Array:
    scaled = (logits - logits.max()) / temperature
    scaled = jnp.where(scaled < jnp.log(min_p), -jnp.inf, scaled)
    cutoff = lax.cond(sort, lambda: _cutoff(scaled, top_k, top_p), lambda: jnp.float32(-jnp.inf))
    noisy = jnp.where(scaled < cutoff, -jnp.inf, scaled + _noise(key, len(logits)))
    return jnp.where(temperature > 0, noisy, logits).argmax()


def _cutoff(scaled: Array, top_k: Array, top_p: Array) -> Array:
    """The lowest value that top-k and then top-p keep."""
    ordered = -jnp.sort(-scaled)
    kth = ordered[top_k - 1]  # off is 0, and so the last
    probabilities = jax.nn.softmax(jnp.where(ordered < kth, -jnp.inf, ordered))
    needed = (probabilities.cumsum() - probabilities < top_p).sum()
    return jnp.where(top_p < 1, jnp.maximum(kth, ordered[jnp.maximum(needed - 1, 0)]), kth)


def _noise(key: Array, vocab_size: int) -> Array:
    bits = jnp.arange(vocab_size, dtype=jnp.uint32)
    for word, multiplier in zip(key, TOKEN_MULTIPLIERS, strict=True):
        bits ^= word
        bits = (bits ^ bits >> 16) * multiplier
    bits = (bits ^ bits >> 15) * TOKEN_MULTIPLIERS[0]
    uniform = jnp.minimum(((bits >> 1).astype(jnp.float32) + 0.5) * 2**-31, LARGEST_UNIFORM)
    return -jnp.log(-jnp.log1p(-uniform))


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None, 0, 0, 0))
def _score(
    logits: Array, drawn: Array, history: Array, row: Array, position: Array, prompt_length: Array
) -> list[Array]:
    token_id = jnp.where(position < prompt_length, history[row, position], drawn)
    return [token_id, jax.nn.log_softmax(logits)[token_id]]


@partial(jax.jit, static_argnums=2)
def _report(logits: Array, token_ids: Array, count: int) -> list[Array]:
    ranks = (logits > jnp.take_along_axis(logits, token_ids[:, None], axis=1)).sum(1) + 1
    top_logprobs, top_token_ids = lax.top_k(jax.nn.log_softmax(logits), count)
    return [ranks, top_token_ids, top_logprobs]
