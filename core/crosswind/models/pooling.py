"""Pools a model's last hidden states into one embedding for each prompt, in float32."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from crosswind.backend import Batch, Ints, Layout, Pooling
from crosswind.backend.pooling import Dense, PoolingMode
from crosswind.models.types import Forward, Upload
from crosswind.weights.reading import Checkpoint


class Embedder:
    def __init__(self, states: Forward, pooling: Pooling, device: torch.device, upload: Upload) -> None:
        """`states` gives the model's output, after its last norm, at a batch's `lm_head_indices`."""
        self._states, self._pooling, self._upload = states, pooling, upload
        self._dense = [_load_dense(dense, device) for dense in pooling.dense]

    def __call__(self, batch: Batch[Tensor]) -> Tensor:
        """[S, width]: a row for each sequence whose last token is among `batch.lm_head_indices`."""
        if self._pooling.whole_prompts:
            states, layout = self._states(replace(batch, lm_head_indices=None)).float(), batch.layout
            pooled = torch.cat([self._pool(states, layout, mode) for mode in self._pooling.modes], dim=1)
            vectors = pooled[self._upload(layout.sequence_indices[layout.lm_head_indices])]
        else:
            vectors = self._states(batch).float()
        for layer in self._dense:
            vectors = layer(vectors)
        return functional.normalize(vectors, dim=1) if self._pooling.normalise else vectors

    def _pool(self, states: Tensor, layout: Layout, mode: PoolingMode) -> Tensor:
        """From [T, hidden size] to [B, hidden size]."""
        lengths = layout.q_lens.astype(np.int64)
        if mode in ("cls", "lasttoken"):
            return states[self._upload(lengths.cumsum() - (lengths if mode == "cls" else 1))]
        pooled, sequences = states.new_zeros(len(lengths), states.shape[1]), self._upload(layout.sequence_indices)
        if mode == "max":
            return pooled.scatter_reduce_(0, sequences[:, None].expand_as(states), states, "amax", include_self=False)
        weights = _token_weights(mode, layout.position_ids, lengths[layout.sequence_indices])
        return pooled.index_add_(0, sequences, states * self._upload(weights.astype(np.float32))[:, None])


def _token_weights(mode: PoolingMode, positions: Ints, lengths: Ints) -> NDArray[Any]:
    """Each token's weight in its sequence's sum."""
    if mode == "weightedmean":
        return (positions + 1) / (lengths * (lengths + 1) / 2)
    return 1 / (lengths if mode == "mean" else np.sqrt(lengths))


def _load_dense(dense: Dense, device: torch.device) -> Callable[[Tensor], Tensor]:
    checkpoint = Checkpoint(dense.folder, "auto")

    def take(name: str, *shape: int) -> Tensor:
        return checkpoint.take(name, "float", shape).to(device, torch.float32, copy=True)

    weight = take("linear.weight", dense.outputs, dense.inputs)
    bias = take("linear.bias", dense.outputs) if dense.has_bias else None
    checkpoint.check_all_taken()
    activate = getattr(nn, dense.activation)()
    return lambda vectors: activate(functional.linear(vectors, weight, bias))
