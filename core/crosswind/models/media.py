"""What a step's images and given embeddings change in the decoder. A step with only text does not use it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Batch, Vision

if TYPE_CHECKING:
    from crosswind.models.ops import Ops


@dataclass
class MediaInputs:
    """`Batch.media`, for the PyTorch decoder."""

    vision: Vision
    tokens: Tensor
    """[M] the indices of the tokens whose embeddings are replaced."""
    embeddings: Tensor
    """[M, 1 + deepstack layers, hidden size]"""

    def replace_embeddings(self, ops: Ops, hidden: Tensor) -> None:
        ops.flush()
        hidden.index_copy_(0, self.tokens, self.embeddings[:, 0].to(hidden.dtype))

    def add_deepstack(self, ops: Ops, hidden: Tensor, layer_number: int) -> None:
        if layer_number < self.vision.deepstack_layers:
            ops.flush()
            hidden.index_add_(0, self.tokens, self.embeddings[:, 1 + layer_number].to(hidden.dtype))

    def padded_ids(self, input_ids: Tensor) -> Tensor:
        """The ids that per-layer embeddings are looked up with."""
        return input_ids.index_fill(0, self.tokens, self.vision.pad_token_id)

    def batch_for(self, layer_number: int, batch: Batch[Tensor]) -> Batch[Tensor]:
        return replace(batch, bidirectional=True) if layer_number in self.vision.bidirectional_layers else batch


def attend_within_images(ops: Ops, output: Tensor, query: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> None:
    """The reference for `Ops.attend_within_images`. A sliding window still limits how far back each token sees."""
    spec, block_size = ops.spec.attention, ops.block_size
    ops.flush()
    for item, _, sequence, tokens in batch.layout.media:
        if not item.bidirectional:
            continue
        count, rows = len(tokens), slice(int(tokens[0]), int(tokens[-1]) + 1)
        first = max(item.end - count + 1 - spec.window, 0) if spec.window else 0
        blocks = batch.block_tables[sequence, first // block_size : -(-item.end // block_size)]
        visible = slice(first % block_size, first % block_size + item.end - first)
        key, value = (each[visible].transpose(0, 1) for each in ops.attention.read(layer_cache, blocks))
        # The query heads of one KV head go side by side, as more rows, so that no key is repeated.
        queries = query[rows].unflatten(1, (spec.num_kv_heads, -1)).transpose(0, 1).flatten(1, 2)
        mask = None
        if spec.window and item.end > spec.window:
            positions = torch.arange(first, item.end, device=query.device)
            mask = positions > positions[-count:].repeat_interleave(queries.shape[1] // count)[:, None] - spec.window
        queries, key, value = (each[None].to(query.dtype) for each in (queries, key, value))
        mixed = functional.scaled_dot_product_attention(queries, key, value, mask, scale=spec.scale)[0]
        output[rows] = mixed.unflatten(1, (count, -1)).transpose(0, 1).flatten(1, 2)
