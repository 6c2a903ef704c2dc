"""Qwen4's n-gram embeddings. Hashes of the last few tokens pick rows of a large table, which are added to the streams.

Each stream takes them through a gate of its own, and then through a dilated causal convolution. So a request keeps its
last tokens and the convolution's last inputs, as the last two entries of the layer's recurrent state.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from crosswind.backend import Batch, DecoderSpec, Ngrams
from crosswind.models.blocks.streams import norm_each
from crosswind.weights.table import ModuleSpec, Rows, norm_module

if TYPE_CHECKING:
    from torch import Tensor

    from crosswind.models.layers import Layer
    from crosswind.models.ops import Ops


def modules(model: DecoderSpec, spec: Ngrams) -> Iterator[ModuleSpec]:
    """The ranks divide the table's columns, and hold the rest whole."""
    hidden, width, shard = model.hidden_size, _width(model), -(-spec.rows // spec.stored_shards)
    shards = tuple(Rows(min(shard, spec.rows - start)) for start in range(0, spec.rows, shard))
    yield ModuleSpec("ngram_table", "table", shards, spec.head_size, "inputs")
    yield ModuleSpec("ngram_multipliers", "integers", (Rows(spec.length),))
    yield from (ModuleSpec(name, "integers", (Rows(spec.num_heads),)) for name in ("ngram_sizes", "ngram_offsets"))
    parts, inputs = (Rows(width), Rows(hidden)), spec.num_heads * spec.head_size
    yield ModuleSpec("ngram_key_value", "projection", parts, inputs, lora=False, keep_dense=True)
    yield from (norm_module(f"ngram_{name}_norm", width) for name in ("query", "key", "conv"))
    yield ModuleSpec("ngram_conv", "parameter", (Rows(width),), spec.conv_width)


def cache_shapes(model: DecoderSpec, spec: Ngrams) -> tuple[tuple[int, ...], ...]:
    return ((spec.conv_width - 1) * spec.length, _width(model)), (spec.length - 1, 1)


def embed_ngrams(ops: Ops, input_ids: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
    """The reference for `Ops.embed_ngrams`. The state holds each token's id plus 1, so that 0 is no token."""
    spec = _spec(ops)
    earlier = ops.earlier_rows((input_ids[:, None] + 1).float(), layer_cache[-1], 1, batch)[..., 0].long() - 1
    earlier.masked_fill_(((earlier < 0) | (earlier == spec.eos_token_id)).cumsum(1) > 0, spec.eos_token_id)
    hashes, previous = earlier * layer.ngram_multipliers[1:], input_ids.long() * layer.ngram_multipliers[0]
    for column in hashes.unbind(1):
        previous = column.bitwise_xor_(previous)
    rows = hashes.repeat_interleave(spec.num_heads // (spec.length - 1), dim=1) % layer.ngram_sizes
    return layer.ngram_table[(rows + layer.ngram_offsets) % spec.rows].to(ops.hidden_dtype)  # always within the table


def add_ngrams(
    ops: Ops, streams: Tensor, input_ids: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]
) -> None:
    size, embeddings = ops.spec.hidden_size, ops.embed_ngrams(input_ids, layer, layer_cache, batch).flatten(1)
    keys, value = ops.linear(embeddings, layer.ngram_key_value).unflatten(1, (-1, size)).tensor_split([-1], 1)
    products = norm_each(ops, keys, layer.ngram_key_norm) * norm_each(ops, streams, layer.ngram_query_norm)
    score = products.float().sum(-1, keepdim=True) * size**-0.5
    gated = (score.abs().clamp(min=1e-6).sqrt() * score.sign()).sigmoid().to(value.dtype) * value
    inputs = norm_each(ops, gated, layer.ngram_conv_norm).flatten(1)
    mixed = inputs * layer.ngram_conv[:, -1]
    for index, earlier in enumerate(ops.earlier_rows(inputs, layer_cache[-2], _spec(ops).length, batch).unbind(1)):
        mixed.addcmul_(earlier, layer.ngram_conv[:, -2 - index])
    streams += gated + (mixed * mixed.sigmoid()).view(streams.shape)


def earlier_rows(x: Tensor, histories: Tensor, step: int, batch: Batch[Tensor]) -> Tensor:
    """The reference for `Ops.earlier_rows`."""
    layout, kept, end = batch.layout, histories.shape[1], 0
    out = x.new_empty((len(x), kept // step, x.shape[1]))
    for index, count in enumerate(batch.q_lens):
        history, start, end = histories[int(layout.block_tables[index, 0])], end, end + count
        rows = x.new_empty((kept + count, x.shape[1]))
        rows[:kept], rows[kept:] = history if layout.input_lengths[index] > count else 0, x[start:end]
        for tap, distance in enumerate(range(step, kept + 1, step)):
            out[start:end, tap] = rows[kept - distance : -distance]
        accepted = count - (0 if layout.draft_counts is None else int(layout.draft_counts[index]))
        history.copy_(rows[accepted : accepted + kept])
    return out


def _width(model: DecoderSpec) -> int:
    assert model.streams
    return model.streams.count * model.hidden_size


def _spec(ops: Ops) -> Ngrams:
    assert ops.spec.layer.ngrams
    return ops.spec.layer.ngrams
