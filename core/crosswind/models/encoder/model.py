"""The one encoder: BERT's post-norm layers, on a flat batch of whole sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Batch, Setup
from crosswind.models.encoder.attention import PaddedGroups, distance_bias
from crosswind.models.encoder.kinds import describe_encoder
from crosswind.models.encoder.weights import load_encoder
from crosswind.models.layers import Linear, Norm

TANH_GELU = partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": TANH_GELU,
    "gelu_pytorch_tanh": TANH_GELU,
    "relu": functional.relu,
}


class Encoder:
    def __init__(self, setup: Setup, device: torch.device, upload: Callable[[NDArray[Any]], Tensor]) -> None:
        self.spec = describe_encoder(setup.model_config)
        self.weights, self.weight_bytes = load_encoder(setup, self.spec, device)
        self._upload = upload
        table = self.weights.relative_bias
        self._bias = None if table is None else distance_bias(table, setup.max_model_len)

    def states(self, batch: Batch[Tensor]) -> Tensor:
        """The last layer's output, at `batch.lm_head_indices`."""
        weights, activate, heads = self.weights, ACTIVATIONS[self.spec.activation], self.spec.sizes.num_heads
        groups = PaddedGroups(batch.layout.q_lens, self._upload, weights.words.dtype, self._bias)
        hidden = weights.words[batch.input_ids] + weights.positions[self._places(batch)]
        hidden = self._norm(hidden, weights.embedding_norm)
        for layer in weights.layers:
            attended = groups.attend(_linear(hidden, layer.qkv).unflatten(1, (3, heads, -1)))
            hidden = self._norm(_linear(attended, layer.attention_out).add_(hidden), layer.attention_norm)
            hidden = self._norm(_linear(activate(_linear(hidden, layer.up)), layer.down).add_(hidden), layer.mlp_norm)
        return hidden if batch.lm_head_indices is None else hidden[batch.lm_head_indices]

    def _places(self, batch: Batch[Tensor]) -> Tensor:
        """Each token's row of the table of positions."""
        if self.spec.padding_id is None:
            return batch.position_ids
        counts = (batch.input_ids != self.spec.padding_id).long()
        so_far = counts.cumsum(0)
        firsts = torch.arange(len(counts), device=counts.device) - batch.position_ids
        return (so_far - (so_far - counts)[firsts]) * counts + self.spec.padding_id

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, self.spec.sizes.norm_eps)


def _linear(x: Tensor, linear: Linear) -> Tensor:
    return functional.linear(x, linear.weight, linear.bias)
