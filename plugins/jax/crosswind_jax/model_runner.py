"""The decoder that a `DecoderSpec` describes. Each kind of layer compiles once, however deep the model."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from crosswind.backend import AttentionSpec, Batch, Feature, GatedDeltaSpec, ModelRunner, Rope, Sampled, Sampling, Setup
from crosswind.runtime import load_modules
from crosswind_jax.attention import JaxAttention
from crosswind_jax.gated_delta import gated_delta, plan_sequences
from crosswind_jax.padded import Padded
from crosswind_jax.sampler import sample


class Weights(NamedTuple):
    weight: Array
    bias: Array | None


Layer = dict[str, Weights]


class JaxModelRunner(ModelRunner[Padded]):
    def __init__(self, setup: Setup, device: Any) -> None:
        self.spec, self.device = setup.spec, device
        self.attention = JaxAttention(setup, device)
        modules: dict[int | None, Layer] = defaultdict(dict)
        for name, layer, weight, bias in load_modules(setup):
            modules[layer][name] = Weights(*jax.device_put(jax.tree.map(_to_numpy, (weight, bias)), device))
        self.weight_bytes = sum(array.nbytes for array in jax.tree.leaves(list(modules.values())))
        outer = modules[None]
        self.embedding, self.final_norm = outer["embedding"], outer["final_norm"]
        self.head = outer.get("head", self.embedding)
        self.layers = [modules[layer] for layer in range(setup.spec.num_layers)]

    def forward_tensor(self, batch: Batch[Padded]) -> Padded:
        eps, length = self.spec.norm_eps, batch.input_ids.length
        batch.plan = self.attention.plan(batch.layout)
        if Feature.GATED_DELTA in self.spec.features:  # the state group is the last one
            sequences = plan_sequences(batch.layout.other_groups[-1], self.device)
        hidden = _take(self.embedding.weight, batch.input_ids.data)
        for spec, layer, layer_cache in zip(self.spec.layers, self.layers, batch.kv_cache, strict=True):
            if isinstance(spec.mixer, GatedDeltaSpec):
                layer_cache[:], mixed = _delta_net(spec.mixer, eps, layer, hidden, layer_cache, sequences)
                gate = None
            else:
                heads, gate = _before_attention(spec.mixer, eps, layer, hidden, batch.position_ids.data)
                query, key, value = (Padded(array, length) for array in heads)
                self.attention.write(key, value, layer_cache, batch)
                mixed = self.attention.attend(query, layer_cache, batch).data
            hidden = _after_mixer(eps, layer, hidden, mixed, gate)
        if batch.lm_head_indices is not None:
            hidden, length = _take(hidden, batch.lm_head_indices.data), batch.lm_head_indices.length
        return Padded(_logits(eps, self.final_norm, self.head, hidden), length)

    def sample(self, logits: Padded, sampling: Sampling[Padded]) -> Sampled[Padded]:
        return sample(logits, sampling)


def _to_numpy(tensor: Any) -> Any:
    """It keeps the loader's dtype, which is float32 for small parameters and for norms with an offset."""
    return tensor.float().numpy().astype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


@jax.jit
def _take(rows: Array, indices: Array) -> Array:
    return rows[indices]


@partial(jax.jit, static_argnums=(0, 1))
def _before_attention(
    spec: AttentionSpec, eps: float, layer: Layer, hidden: Array, positions: Array
) -> tuple[list[Array], Array | None]:
    """The queries, keys and values, and the factor on the attention's output if it has a gate."""
    qkv = _linear(_norm(eps, hidden, layer["attention_norm"]), layer["qkv"]).reshape(len(hidden), -1, spec.head_size)
    query, key, value, gate = jnp.split(qkv, [spec.num_heads + n * spec.num_kv_heads for n in range(3)], axis=1)
    if spec.qk_norm:
        query, key = _norm(eps, query, layer["query_norm"]), _norm(eps, key, layer["key_norm"])
    query, key = _rotate(spec.rope, query, positions), _rotate(spec.rope, key, positions)
    heads = [array.astype(hidden.dtype) for array in (query, key, value)]
    return heads, jax.nn.sigmoid(gate) if spec.output_gate else None


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _delta_net(
    spec: GatedDeltaSpec, eps: float, layer: Layer, hidden: Array, pools: list[Array], sequences: Padded
) -> tuple[list[Array], Array]:
    x = _norm(eps, hidden, layer["attention_norm"])
    qkv, gate = jnp.split(_linear(x, layer["qkv"]), [spec.conv_channels], axis=1)
    beta_input, decay_input = jnp.split(_linear(x, layer["delta_gates"]), 2, axis=1)
    decay = jnp.exp(-jnp.exp(layer["decay_log"].weight) * jax.nn.softplus(decay_input + layer["decay_bias"].weight))
    pools, output = gated_delta(spec, pools, sequences, layer["conv"].weight, qkv, jax.nn.sigmoid(beta_input), decay)
    return pools, _norm(eps, output, layer["delta_norm"]) * jax.nn.silu(gate).reshape(output.shape)


@partial(jax.jit, static_argnums=0)
def _after_mixer(eps: float, layer: Layer, hidden: Array, mixed: Array, factor: Array | None) -> Array:
    mixed = mixed if factor is None else mixed * factor
    wide = hidden + _linear(mixed.reshape(len(hidden), -1), layer["attention_out"])
    gate, up = jnp.split(_linear(_norm(eps, wide, layer["mlp_norm"]), layer["gate_up"]), 2, axis=1)
    return (wide + _linear(jax.nn.silu(gate) * up, layer["down"])).astype(hidden.dtype)


@partial(jax.jit, static_argnums=0)
def _logits(eps: float, norm: Weights, head: Weights, hidden: Array) -> Array:
    return _linear(_norm(eps, hidden, norm), head)


def _linear(x: Array, linear: Weights) -> Array:
    """Multiplies in the weight's dtype. Like every function below, it returns float32."""
    x = x.astype(linear.weight.dtype)
    y = jnp.einsum("ti,oi->to", x, linear.weight, precision="highest", preferred_element_type=jnp.float32)
    return y if linear.bias is None else y + linear.bias


def _norm(eps: float, x: Array, norm: Weights) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * norm.weight


def _rotate(rope: Rope, heads: Array, positions: Array) -> Array:
    frequencies = jnp.array(rope.frequencies, jnp.float32)
    angles, magnitudes = positions[:, None, None] * frequencies, jnp.where(frequencies == 0, 1, rope.magnitude)
    cos, sin = jnp.cos(angles) * magnitudes, jnp.sin(angles) * magnitudes
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
