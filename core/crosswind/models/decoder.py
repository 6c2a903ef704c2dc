"""The one decoder. It is only the mathematics: the ops decide where one kernel ends and the next begins."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from crosswind.backend import Batch
from crosswind.models.layers import Layer, Linear, Norm
from crosswind.models.ops import Ops
from crosswind.weights.loader import Module


class Decoder:
    def __init__(self, ops: Ops, modules: Iterable[Module]) -> None:
        self.ops = ops
        self.weight_bytes = 0
        packed: dict[int | None, dict[str, Any]] = defaultdict(dict)
        for module in modules:
            packed[module.layer][module.name] = ops.pack(module)
            self.weight_bytes += module.weight.nbytes + (0 if module.bias is None else module.bias.nbytes)
        outer = packed.pop(None)
        self.embedding: Linear = outer["embedding"]
        self.position_embedding: Linear | None = outer.get("position_embedding")
        self.layers = [Layer(**weights) for weights in packed.values()]
        self.final_norm: Norm = outer["final_norm"]
        self.head: Linear = outer.get("head", self.embedding)

    def hidden_states(self, batch: Batch[Tensor]) -> Tensor:
        """The residual stream after the last layer, at `batch.lm_head_indices`."""
        ops, adapter_slots = self.ops, batch.adapter_slots
        hidden = ops.embed(batch.input_ids, self.embedding)
        if self.position_embedding is not None:
            hidden = ops.add_positions(hidden, batch.position_ids, self.position_embedding)
        for layer, layer_cache in zip(self.layers, batch.kv_cache, strict=True):
            attended = ops.attend(hidden, layer, layer_cache, batch)
            if layer is self.layers[-1] and batch.lm_head_indices is not None:
                # Every key and value is in the cache by now, so only the tokens that need logits go on.
                ops.flush()
                hidden, attended = hidden[batch.lm_head_indices], attended[batch.lm_head_indices]
                adapter_slots = None if adapter_slots is None else adapter_slots[batch.lm_head_indices]
            hidden = ops.add_linear(hidden, attended, layer.attention_out, adapter_slots)
            if layer.router is None:
                inner = ops.mlp_input(hidden, layer.mlp_norm, layer.gate_up, adapter_slots)
                hidden = ops.add_linear(hidden, inner, layer.down, adapter_slots)
            else:
                hidden = ops.add_experts(hidden, hidden, layer)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.head(hidden, self.final_norm, self.head)
