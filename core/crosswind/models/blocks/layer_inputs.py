"""Gemma 4's per-layer embeddings: a token has a short vector for each layer, which gates a small third block there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from crosswind.backend import DecoderSpec
from crosswind.weights.table import ModuleSpec, Rows, norm_module

if TYPE_CHECKING:
    from torch import Tensor

    from crosswind.models.layers import Layer
    from crosswind.models.ops import Ops


def outer_modules(model: DecoderSpec) -> Iterator[ModuleSpec]:
    """Every rank holds them whole."""
    width = model.num_layers * model.layer_input_size
    yield ModuleSpec("input_embedding", "embedding", (Rows(model.vocab_size),), width)
    yield ModuleSpec("input_projection", "projection", (Rows(width),), model.hidden_size)
    yield norm_module("input_norm", model.layer_input_size)


def layer_modules(model: DecoderSpec) -> Iterator[ModuleSpec]:
    yield ModuleSpec("input_gate", "projection", (Rows(model.layer_input_size),), model.hidden_size)
    yield ModuleSpec("input_out", "projection", (Rows(model.hidden_size),), model.layer_input_size)
    yield norm_module("input_out_norm", model.hidden_size)


def layer_inputs(
    ops: Ops, input_ids: Tensor, hidden: Tensor, modules: dict[str, Any], adapter_slots: Tensor | None
) -> Tensor:
    """The reference for `Ops.layer_inputs`."""
    spec = ops.spec
    embedded = ops.embed(input_ids, modules["input_embedding"]) * spec.layer_input_size**0.5
    projected = ops.linear(hidden, modules["input_projection"], adapter_slots) * spec.hidden_size**-0.5
    shape = (spec.num_layers, spec.layer_input_size)
    return (ops.norm(projected.unflatten(1, shape), modules["input_norm"]) + embedded.unflatten(1, shape)) * 0.5**0.5


def add_layer_input(ops: Ops, hidden: Tensor, inputs: Tensor, layer: Layer, adapter_slots: Tensor | None) -> Tensor:
    """The reference for `Ops.add_layer_input`. It is a gated MLP whose up projection is replaced by the input."""
    gate_up = inputs.new_empty((len(inputs), 2, inputs.shape[1]))
    gate_up[:, 0], gate_up[:, 1] = ops.linear(hidden, layer.input_gate, adapter_slots), inputs
    output = ops.linear(ops.activate(gate_up.flatten(1)), layer.input_out, adapter_slots)
    return ops.add_norm(hidden, output, layer.input_out_norm)
