"""Grouped-query attention with RoPE, over the paged KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from crosswind.backend import AttentionSpec, Batch, DecoderSpec
from crosswind.weights.table import ModuleSpec, Rows, norm_module

if TYPE_CHECKING:
    from torch import Tensor

    from crosswind.models.layers import Layer
    from crosswind.models.ops import Ops


class AttentionBlock(NamedTuple):
    spec: AttentionSpec

    def modules(self, model: DecoderSpec) -> Iterator[ModuleSpec]:
        spec, hidden, order = self.spec, model.hidden_size, self.spec.rope.stored_order
        queries = Rows(spec.num_heads * spec.head_size, order=order)
        values = Rows(spec.num_kv_heads * spec.head_size, max_shards=spec.num_kv_heads)
        parts = queries, values._replace(order=order), values
        yield ModuleSpec("qkv", "projection", parts, hidden, "outputs", spec.qkv_bias)
        if spec.qk_norm:
            yield norm_module("query_norm", spec.head_size, model.layer_norm, order)
            yield norm_module("key_norm", spec.head_size, model.layer_norm, order)
        yield ModuleSpec("attention_out", "projection", (Rows(hidden),), queries.size, "inputs", spec.out_bias)

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """Of one token's key, and of its value."""
        return self.spec.num_kv_heads, self.spec.head_size

    def forward(self, ops: Ops, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        """The input of `layer.attention_out`."""
        return ops.attend(hidden, layer, layer_cache, batch)


def attend(ops: Ops, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
    """The reference for `Ops.attend`."""
    spec = ops.spec.layer.mixer
    qkv = ops.linear(ops.norm(hidden, layer.attention_norm), layer.qkv, batch.adapter_slots)
    heads = qkv.unflatten(1, (-1, spec.head_size))
    query, key, value = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
    if layer.query_norm is not None and layer.key_norm is not None:
        query, key = ops.norm(query, layer.query_norm), ops.norm(key, layer.key_norm)
    query, key = ops.rotate(query, key, batch.position_ids)
    ops.attention.write(key, value, layer_cache, batch)
    return ops.attention.attend(query, layer_cache, batch).flatten(1)
