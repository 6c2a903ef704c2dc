"""The one decoder. It is only the mathematics: the ops decide where one kernel ends and the next begins."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from crosswind.backend import Batch
from crosswind.models.ops import Layer, Linear, Ops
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
        self.layers = [Layer(**weights) for weights in packed.values()]
        self.final_norm: Tensor = outer["final_norm"]
        self.head: Linear = outer.get("head", self.embedding)

    def hidden_states(self, batch: Batch[Tensor]) -> Tensor:
        """The residual stream after the last layer, at `batch.lm_head_indices`."""
        ops = self.ops
        hidden = ops.embed(batch.input_ids, self.embedding)
        for layer, layer_cache in zip(self.layers, batch.kv_cache, strict=True):
            attended = ops.attend(hidden, layer, layer_cache, batch)
            if layer is self.layers[-1] and batch.lm_head_indices is not None:
                # Every key and value is in the cache by now, so only the tokens that need logits go on.
                hidden, attended = hidden[batch.lm_head_indices], attended[batch.lm_head_indices]
            hidden = ops.add_linear(hidden, attended, layer.attention_out)
            hidden = ops.add_linear(hidden, ops.gated(hidden, layer.mlp_norm, layer.gate_up), layer.down)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.head(hidden, self.final_norm, self.head)
