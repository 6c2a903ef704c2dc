"""The one encoder: BERT's post-norm layers, on a flat batch of whole sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Batch, Setup
from crosswind.models.encoder.attention import PaddedGroups, distance_bias
from crosswind.models.encoder.kinds import describe_encoder
from crosswind.models.encoder.weights import EncoderWeights
from crosswind.models.layers import Linear, Norm

TANH_GELU = partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": TANH_GELU,
    "gelu_pytorch_tanh": TANH_GELU,
    "relu": functional.relu,
}


class EncoderLayer(NamedTuple):
    qkv: Linear
    attention_out: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    mlp_norm: Norm


class Encoder:
    def __init__(self, setup: Setup, device: torch.device, upload: Callable[[NDArray[Any]], Tensor]) -> None:
        self.spec = spec = describe_encoder(setup.model_config)
        self._upload = upload
        sizes, hidden = spec.sizes, spec.sizes.hidden_size
        weights = EncoderWeights(setup, spec.kind, device)
        self.words = weights.tensor("embeddings.word_embeddings.weight", sizes.vocab_size, hidden)
        places = setup.model_config["max_position_embeddings"]
        self.positions = weights.tensor("embeddings.position_embeddings.weight", places, hidden)
        if spec.token_types:  # a text on its own is all of the first type
            self.positions += weights.tensor("embeddings.token_type_embeddings.weight", spec.token_types, hidden)[0]
        self.embedding_norm = weights.norm("embeddings.LayerNorm", hidden)
        self.layers = [self._load_layer(weights, index) for index in range(spec.num_layers)]
        self.bias = None
        if name := spec.kind.relative_bias:
            self.bias = distance_bias(weights.tensor(f"{name}.weight", 32, sizes.num_heads), setup.max_model_len)
        weights.check_all_taken()
        self.weight_bytes = weights.nbytes

    def states(self, batch: Batch[Tensor]) -> Tensor:
        """The last layer's output, at `batch.lm_head_indices`."""
        activate, heads = ACTIVATIONS[self.spec.activation], self.spec.sizes.num_heads
        groups = PaddedGroups(batch.layout.q_lens, self._upload, self.words.dtype, self.bias)
        hidden = self._norm(self.words[batch.input_ids] + self.positions[self._places(batch)], self.embedding_norm)
        for layer in self.layers:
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

    def _load_layer(self, weights: EncoderWeights, index: int) -> EncoderLayer:
        kind, hidden, inner = self.spec.kind, self.spec.sizes.hidden_size, self.spec.sizes.intermediate_size
        *qkv, out, attention_norm, up, down, mlp_norm = (f"{kind.layer.format(index)}.{name}" for name in kind.modules)
        return EncoderLayer(
            qkv=weights.linear(qkv, hidden, hidden),
            attention_out=weights.linear([out], hidden, hidden),
            attention_norm=weights.norm(attention_norm, hidden),
            up=weights.linear([up], inner, hidden),
            down=weights.linear([down], hidden, inner),
            mlp_norm=weights.norm(mlp_norm, hidden),
        )


def _linear(x: Tensor, linear: Linear) -> Tensor:
    return functional.linear(x, linear.weight, linear.bias)
