"""A mixture of experts: a router chooses a few MLPs for each token, and weighs their outputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from crosswind.backend import DecoderSpec, MoeSpec
from crosswind.models.blocks.mlp import MlpBlock
from crosswind.weights.table import ModuleSpec, Rows

if TYPE_CHECKING:
    from torch import Tensor

    from crosswind.models.layers import Layer
    from crosswind.models.ops import Ops


class MoeBlock(NamedTuple):
    spec: MoeSpec

    def modules(self, model: DecoderSpec) -> Iterator[ModuleSpec]:
        count = self.spec.routing.count
        yield ModuleSpec("router", "router", (Rows(count),), model.hidden_size)
        yield from (replace(module, experts=count) for module in MlpBlock(self.spec.expert).modules(model))

    def forward(self, ops: Ops, hidden: Tensor, layer: Layer, adapter_slots: Tensor | None) -> Tensor:
        return ops.add_experts(hidden, hidden, layer)


def add_experts(ops: Ops, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
    """The reference for `Ops.add_experts`."""
    routing = ops.spec.experts
    assert routing is not None and layer.router is not None
    x = ops.norm(hidden, layer.mlp_norm)
    weights, chosen = ops.linear(x, layer.router).float().softmax(-1).topk(routing.per_token)
    if routing.normalise:
        weights = weights / weights.sum(-1, keepdim=True)
    total = residual.float()
    for expert in sorted(set(chosen.flatten().tolist())):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        inner = ops.activate(ops.expert_linear(x[tokens], layer.gate_up, expert))
        total[tokens] += ops.expert_linear(inner, layer.down, expert) * weights[tokens, choices].unsqueeze(1)
    return total.to(residual.dtype)
