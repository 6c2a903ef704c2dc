"""The dense MLP, and the step with which a block adds its output to the residual stream."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from crosswind.backend import DecoderSpec, MlpSpec
from crosswind.weights.table import ModuleSpec, Rows

if TYPE_CHECKING:
    from torch import Tensor

    from crosswind.models.layers import Layer, Linear, Norm
    from crosswind.models.ops import Ops


class MlpBlock(NamedTuple):
    spec: MlpSpec

    def modules(self, model: DecoderSpec) -> Iterator[ModuleSpec]:
        spec, hidden, gated = self.spec, model.hidden_size, self.spec.activation != "gelu"
        parts = (Rows(spec.size),) * (2 if gated else 1)
        yield ModuleSpec("gate_up", "projection", parts, hidden, "outputs", spec.bias, gated, interleaved=spec.size)
        yield ModuleSpec("down", "projection", (Rows(hidden),), spec.size, "inputs", spec.bias)

    def forward(self, ops: Ops, hidden: Tensor, layer: Layer, adapter_slots: Tensor | None) -> Tensor:
        inner = ops.mlp_input(hidden, layer.mlp_norm, layer.gate_up, adapter_slots)
        return add_output(ops, hidden, inner, layer.down, layer.mlp_out_norm, adapter_slots)


def add_output(
    ops: Ops, hidden: Tensor, x: Tensor, linear: Linear, norm: Norm | None, adapter_slots: Tensor | None
) -> Tensor:
    """`hidden + norm(linear(x))`. Under tensor parallelism the norm needs the ranks' sum, so it is a separate op."""
    if norm is None:
        return ops.add_linear(hidden, x, linear, adapter_slots)
    return ops.add_norm(hidden, ops.project(x, linear, adapter_slots), norm)
