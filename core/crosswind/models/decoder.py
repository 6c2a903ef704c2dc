"""The one decoder. It is only the mathematics: the ops decide where one kernel ends and the next begins."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from crosswind.backend import Attention, Batch, Setup
from crosswind.models.blocks import blocks_of, decoder_modules
from crosswind.models.blocks.mlp import add_output
from crosswind.models.layers import Layer, Linear, Norm
from crosswind.models.ops import Ops
from crosswind.models.sharded import shard
from crosswind.weights.loader import Module, load_table, weight_bytes


def load_modules(setup: Setup, device: torch.device | str = "cpu") -> Iterator[Module]:
    """Yield this rank's share of the decoder's modules, one at a time. A tied head is left out."""
    return load_table(decoder_modules(setup.whole), setup, torch.device(device))


class Decoder:
    def __init__(self, ops: Ops, modules: Iterable[Module], layer_ops: Sequence[Ops] = ()) -> None:
        """`ops` runs the embedding, the first layer and the head. If layers differ, `layer_ops` has each layer's."""
        layer_ops = layer_ops or [ops] * ops.spec.num_layers
        distinct = _distinct([ops, *layer_ops])
        self.ops, self._other_ops = ops, distinct[1:]
        self._blocks = [blocks_of(each.spec.layer) for each in distinct]
        self.attentions = _distinct([each.attention for each in distinct])
        """One for each group of layers. See `Batch.other_groups`."""
        self.weight_bytes = 0
        packed: dict[int | None, dict[str, Any]] = defaultdict(dict)
        for module in modules:
            packed[module.layer][module.name] = (ops if module.layer is None else layer_ops[module.layer]).pack(module)
            self.weight_bytes += weight_bytes(module)
            if module.name == "embedding" and isinstance(module.weight, Tensor):  # rounded, as it was in training
                self._embedding_scale = torch.tensor(ops.spec.embedding_scale, dtype=module.weight.dtype).item()
        outer = packed.pop(None)
        self.embedding: Linear = outer["embedding"]
        self.position_embedding: Linear | None = outer.get("position_embedding")
        self.layers = [
            Layer(**weights, ops_index=distinct.index(own), group=self.attentions.index(own.attention))
            for weights, own in zip(packed.values(), layer_ops, strict=False)
        ]
        self.final_norm: Norm = outer["final_norm"]
        self.head: Linear = outer.get("head", self.embedding)

    def ops_of(self, layer: Layer) -> Ops:
        return self._other_ops[layer.ops_index - 1] if layer.ops_index else self.ops

    def hidden_states(self, batch: Batch[Tensor]) -> Tensor:
        """The residual stream after the last layer, at `batch.lm_head_indices`."""
        others = batch.other_groups or [replace(batch, plan=each.plan(batch.layout)) for each in self.attentions[1:]]
        groups, adapter_slots = (batch, *others), batch.adapter_slots
        hidden = self._embed(batch)
        for layer, layer_cache in zip(self.layers, batch.kv_cache, strict=True):
            ops, (mixer, mlp) = self.ops_of(layer), self._blocks[layer.ops_index]
            mixed = mixer.forward(ops, hidden, layer, layer_cache, groups[layer.group])
            if layer is self.layers[-1] and batch.lm_head_indices is not None:
                # Every key and value is in the cache by now, so only the tokens that need logits go on.
                ops.flush()
                hidden, mixed = hidden[batch.lm_head_indices], mixed[batch.lm_head_indices]
                adapter_slots = None if adapter_slots is None else adapter_slots[batch.lm_head_indices]
            hidden = add_output(ops, hidden, mixed, layer.attention_out, layer.attention_out_norm, adapter_slots)
            hidden = mlp.forward(ops, hidden, layer, adapter_slots)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.ops.head(hidden, self.final_norm, self.head), self.ops.spec.logit_soft_cap
        return self.ops.soft_cap(logits, cap) if cap else logits

    def _embed(self, batch: Batch[Tensor]) -> Tensor:
        hidden = self.ops.embed(batch.input_ids, self.embedding)
        if self.ops.spec.embedding_scale != 1:
            hidden = self.ops.scale(hidden, self._embedding_scale)
        if self.position_embedding is not None:
            hidden = self.ops.add_positions(hidden, batch.position_ids, self.position_embedding)
        return hidden


def _distinct(parts: list[Any]) -> list[Any]:
    """By identity, since a backend's classes need not be hashable."""
    return list({id(part): part for part in parts}.values())


def build_decoder(
    setup: Setup,
    first_ops: Ops,
    make_attention: Callable[[Setup], Attention[Tensor]],
    make_ops: Callable[[Setup, Attention[Tensor]], Ops],
) -> Decoder:
    """Load the decoder, with one `Ops` for each distinct layer and one `Attention` for each distinct mixer."""
    first, layers = setup.whole.layer, setup.whole.layers
    attentions, ops = {first.mixer: first_ops.attention}, {first: shard(first_ops, setup)}
    for layer in layers:
        if layer.mixer not in attentions:
            attentions[layer.mixer] = make_attention(setup.for_layer(layer))
        if layer not in ops:
            ops[layer] = shard(make_ops(setup.for_layer(layer), attentions[layer.mixer]), setup)
    return Decoder(ops[first], load_modules(setup, first_ops.device), [ops[layer] for layer in layers])
