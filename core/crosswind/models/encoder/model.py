"""The one encoder: BERT's post-norm layers, on a flat batch of whole sequences."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Batch, Setup
from crosswind.models.encoder.attention import PaddedGroups, distance_bias
from crosswind.models.encoder.families import describe_encoder
from crosswind.models.types import Upload
from crosswind.weights.loader import Module, load_table, weight_bytes
from crosswind.weights.packed import dense

TANH_GELU = partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": TANH_GELU,
    "gelu_pytorch_tanh": TANH_GELU,
    "relu": functional.relu,
}


class Encoder:
    def __init__(self, setup: Setup, device: torch.device, upload: Upload) -> None:
        self.spec = describe_encoder(setup.model_config)
        self.weight_bytes, self._upload = 0, upload
        self._outer: dict[str, Module] = {}
        self._layers: list[dict[str, Module]] = [{} for _ in range(self.spec.num_layers)]
        for module in load_table(list(self.spec.modules()), setup, device):
            (self._outer if module.layer is None else self._layers[module.layer])[module.name] = module
            self.weight_bytes += weight_bytes(module)
        tables = {name: dense(module.weight, getattr(torch, setup.dtype)) for name, module in self._outer.items()}
        self._words, self._positions = tables["embedding"], tables["position_embedding"]
        if self.spec.token_types:  # a single text has only tokens of the first type
            self._positions += tables["token_type_embedding"][0]
        self._second_type: Tensor | None = None  # what a token of the second type has in addition
        if setup.pooling and setup.pooling.token_types:
            self._second_type = tables["token_type_embedding"][1] - tables["token_type_embedding"][0]
        self._bias = distance_bias(tables["relative_bias"], setup.max_model_len) if "relative_bias" in tables else None

    def states(self, batch: Batch[Tensor]) -> Tensor:
        """The last layer's output, at `batch.lm_head_indices`."""
        activate, heads = ACTIVATIONS[self.spec.activation], self.spec.sizes.num_heads
        groups = PaddedGroups(batch.layout.q_lens, self._upload, self._words.dtype, self._bias)
        hidden = self._embed(batch) if self._second_type is None else self._embed_pairs(batch, self._second_type)
        hidden = self._norm(hidden, self._outer["embedding_norm"])
        for layer in self._layers:
            attended = groups.attend(_linear(hidden, layer["qkv"]).unflatten(1, (3, heads, -1)))
            hidden = self._norm(_linear(attended, layer["attention_out"]).add_(hidden), layer["attention_norm"])
            inner = activate(_linear(hidden, layer["up"]))
            hidden = self._norm(_linear(inner, layer["down"]).add_(hidden), layer["mlp_norm"])
        return hidden if batch.lm_head_indices is None else hidden[batch.lm_head_indices]

    def _embed(self, batch: Batch[Tensor]) -> Tensor:
        return self._words[batch.input_ids] + self._positions[self._position_rows(batch)]

    def _embed_pairs(self, batch: Batch[Tensor], second_type: Tensor) -> Tensor:
        """A token of the second type comes with the vocabulary's size added to its id."""
        input_ids, vocab_size = batch.input_ids, self.spec.sizes.vocab_size
        hidden = self._embed(replace(batch, input_ids=input_ids % vocab_size))
        return hidden.add_((input_ids >= vocab_size)[:, None].to(hidden.dtype) * second_type)

    def _position_rows(self, batch: Batch[Tensor]) -> Tensor:
        """Each token's row of the table of positions."""
        if self.spec.padding_id is None:
            return batch.position_ids
        counts = (batch.input_ids != self.spec.padding_id).long()
        so_far = counts.cumsum(0)
        firsts = torch.arange(len(counts), device=counts.device) - batch.position_ids
        return (so_far - (so_far - counts)[firsts]) * counts + self.spec.padding_id

    def _norm(self, x: Tensor, norm: Any) -> Tensor:
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, self.spec.sizes.norm_eps)


def _linear(x: Tensor, linear: Any) -> Tensor:
    return functional.linear(x, linear.weight, linear.bias)
