"""The decoder that a `DecoderSpec` describes. A layer compiles once and serves them all, however deep the model."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from crosswind.backend import Batch, DecoderSpec, ModelRunner, Sampled, Sampling, Setup
from crosswind.runtime import load_modules
from crosswind_jax.attention import JaxAttention
from crosswind_jax.padded import Padded
from crosswind_jax.sampler import sample


class Weights(NamedTuple):
    weight: Array
    bias: Array | None


Layer = dict[str, Weights]


class JaxModelRunner(ModelRunner[Padded]):
    def __init__(self, setup: Setup, device: Any) -> None:
        self.spec = setup.spec
        self.attention = JaxAttention(setup, device)
        dtype = jnp.dtype(setup.dtype)
        modules: dict[int | None, Layer] = defaultdict(dict)
        for name, layer, weight, bias in load_modules(setup):
            host = jax.tree.map(lambda tensor: tensor.float().numpy().astype(dtype), (weight, bias))
            modules[layer][name] = Weights(*jax.device_put(host, device))
        self.weight_bytes = sum(array.nbytes for array in jax.tree.leaves(list(modules.values())))
        outer = modules[None]
        self.embedding, self.final_norm = outer["embedding"], outer["final_norm"]
        self.head = outer.get("head", self.embedding)
        self.layers = [modules[layer] for layer in range(setup.spec.num_layers)]

    def forward_tensor(self, batch: Batch[Padded]) -> Padded:
        spec, length = self.spec, batch.input_ids.length
        batch.plan = self.attention.plan(batch.layout)
        hidden = _take(self.embedding.weight, batch.input_ids.data)
        for layer, layer_cache in zip(self.layers, batch.kv_cache, strict=True):
            heads = _before_attention(spec, layer, hidden, batch.position_ids.data)
            query, key, value = (Padded(array, length) for array in heads)
            self.attention.write(key, value, layer_cache, batch)
            hidden = _after_attention(spec, layer, hidden, self.attention.attend(query, layer_cache, batch).data)
        if batch.lm_head_indices is not None:
            hidden, length = _take(hidden, batch.lm_head_indices.data), batch.lm_head_indices.length
        return Padded(_logits(spec, self.final_norm, self.head, hidden), length)

    def sample(self, logits: Padded, sampling: Sampling[Padded]) -> Sampled[Padded]:
        return sample(logits, sampling)


@jax.jit
def _take(rows: Array, indices: Array) -> Array:
    return rows[indices]


@partial(jax.jit, static_argnums=0)
def _before_attention(spec: DecoderSpec, layer: Layer, hidden: Array, positions: Array) -> list[Array]:
    qkv = _linear(_norm(spec, hidden, layer["attention_norm"]), layer["qkv"]).reshape(len(hidden), -1, spec.head_size)
    query, key, value = jnp.split(qkv, [spec.num_heads, spec.num_heads + spec.num_kv_heads], axis=1)
    if spec.qk_norm:
        query, key = _norm(spec, query, layer["query_norm"]), _norm(spec, key, layer["key_norm"])
    query, key = _rotate(spec, query, positions), _rotate(spec, key, positions)
    return [heads.astype(hidden.dtype) for heads in (query, key, value)]


@partial(jax.jit, static_argnums=0)
def _after_attention(spec: DecoderSpec, layer: Layer, hidden: Array, attended: Array) -> Array:
    wide = hidden + _linear(attended.reshape(len(hidden), -1), layer["attention_out"])
    gate, up = jnp.split(_linear(_norm(spec, wide, layer["mlp_norm"]), layer["gate_up"]), 2, axis=1)
    return (wide + _linear(jax.nn.silu(gate) * up, layer["down"])).astype(hidden.dtype)


@partial(jax.jit, static_argnums=0)
def _logits(spec: DecoderSpec, norm: Weights, head: Weights, hidden: Array) -> Array:
    return _linear(_norm(spec, hidden, norm), head)


def _linear(x: Array, linear: Weights) -> Array:
    """Multiplies in the weight's dtype. Like every function below, it returns float32."""
    x = x.astype(linear.weight.dtype)
    y = jnp.einsum("ti,oi->to", x, linear.weight, precision="highest", preferred_element_type=jnp.float32)
    return y if linear.bias is None else y + linear.bias


def _norm(spec: DecoderSpec, x: Array, norm: Weights) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + spec.norm_eps) * norm.weight


def _rotate(spec: DecoderSpec, heads: Array, positions: Array) -> Array:
    frequencies = jnp.array(spec.rope.frequencies, jnp.float32)
    angles, magnitudes = positions[:, None, None] * frequencies, jnp.where(frequencies == 0, 1, spec.rope.magnitude)
    cos, sin = jnp.cos(angles) * magnitudes, jnp.sin(angles) * magnitudes
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
