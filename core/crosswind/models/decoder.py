"""The one decoder. It is only the mathematics: the ops decide where one kernel ends and the next begins."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from crosswind.backend import Attention, Batch
from crosswind.models.blocks import blocks_of
from crosswind.models.blocks.mlp import add_output
from crosswind.models.blocks.ngrams import add_ngrams
from crosswind.models.blocks.streams import ResidualStreams, mlp_output
from crosswind.models.layers import NO_NORM, Layer, Linear, Norm
from crosswind.models.offloading import Offloader
from crosswind.models.ops import Ops
from crosswind.weights.loader import Module, weight_bytes
from crosswind.weights.packed import dense
from crosswind.weights.table import ModuleSpec


class Decoder:
    def __init__(
        self,
        ops: Ops,
        modules: Iterable[Module],
        layer_ops: Sequence[Ops] = (),
        groups: Sequence[int] = (),
        offloader: Offloader | None = None,
    ) -> None:
        """`ops` runs the embedding, the first layer and the head.

        If layers differ, `layer_ops` has each layer's ops, and `groups` its index in `Setup.cache_groups`. Both cover
        the whole model, while a stage of a pipeline has only some of the `modules`.
        """
        layer_ops, groups = layer_ops or [ops] * ops.spec.num_layers, groups or [0] * ops.spec.num_layers
        distinct = _distinct([ops, *layer_ops])
        self.ops, self._other_ops = ops, distinct[1:]
        self._blocks = [blocks_of(each.spec.layer) for each in distinct]
        by_group = {group: own.attention for group, own in zip(groups, layer_ops, strict=True)}
        self.attentions = [by_group.get(group, ops.attention) for group in range(max(groups, default=0) + 1)]
        """For each cache group, the `Attention` that plans for it."""
        self.taps: dict[int, Tensor] = {}
        """For a draft head: where to save every token's residual stream, after so many layers."""
        self.weight_bytes = 0
        packed: dict[int | None, dict[str, Any]] = defaultdict(dict)
        for module in modules:
            packed[module.layer][module.name] = _pack(ops if module.layer is None else layer_ops[module.layer], module)
            self.weight_bytes += weight_bytes(module)
            if offloader and module.layer is not None and isinstance(packed[module.layer][module.name], Linear):
                offloader.offer(module.layer, packed[module.layer][module.name])
            if module.name == "embedding" and isinstance(module.weight, Tensor):  # rounded, as it was in training
                self._embedding_scale = torch.tensor(ops.spec.embedding_scale, dtype=module.weight.dtype).item()
        self.offloader = offloader
        if offloader:
            offloader.allocate_buffers()
        self.outer = outer = packed.pop(None, {})
        """The modules before and after the layers, by name."""
        if "embedding" in outer:
            self.embedding: Linear = outer["embedding"]
        self.position_embedding: Linear | None = outer.get("position_embedding")
        self.layers: list[Layer] = []
        for number, weights in packed.items():
            assert number is not None
            if ops.spec.streams:
                weights |= {"attention_norm": NO_NORM, "mlp_norm": NO_NORM}
            declared = {each.name: weights.pop(each.name) for each in fields(Layer) if each.name in weights}
            self.layers.append(Layer(**declared, ops_index=distinct.index(layer_ops[number]), group=groups[number]))
            vars(self.layers[-1]).update(weights, number=number)
        if ops.spec.streams:
            outer["final_norm"] = NO_NORM
        if "final_norm" in outer:
            self.final_norm: Norm = outer["final_norm"]
            self.head: Linear = outer["head" if "head" in outer else "embedding"]

    def layer(self, number: int) -> Layer:
        """By its number in the whole model."""
        return self.layers[number - self.layers[0].number]

    def ops_of(self, layer: Layer) -> Ops:
        return self._other_ops[layer.ops_index - 1] if layer.ops_index else self.ops

    def hidden_states(self, batch: Batch[Tensor]) -> Tensor:
        """The residual stream after the last layer, at `batch.lm_head_indices`. Several streams are mixed into one."""
        groups, adapter_slots, media = plan_other_groups(batch, self.attentions), batch.adapter_slots, batch.media
        hidden, inputs = self._embed(batch) if batch.hidden_states is None else batch.hidden_states, None
        streams = ResidualStreams(self.ops, hidden) if self.ops.spec.streams else None
        if self.ops.spec.layer_input_size:
            input_ids = media.padded_ids(batch.input_ids) if media else batch.input_ids
            inputs = self.ops.layer_inputs(input_ids, hidden, self.outer, adapter_slots)
        layers = self.offloader.prefetching(self.layers) if self.offloader else self.layers
        taps, wanted, end = self.taps, batch.lm_head_indices, self.ops.spec.num_layers

        for layer, layer_cache in zip(layers, batch.kv_cache, strict=True):
            if layer.number in taps:
                self.ops.copy_rows(taps[layer.number], hidden)
            ops, (mixer, mlp) = self.ops_of(layer), self._blocks[layer.ops_index]
            group = media.batch_for(layer.number, groups[layer.group]) if media else groups[layer.group]
            if streams:
                if ops.spec.layer.ngrams:
                    add_ngrams(ops, streams.current(ops), batch.input_ids, layer, layer_cache, group)
                    layer_cache = layer_cache[:-2]
                hidden = streams.mix(ops, vars(layer), "attention")
            mixed = mixer.forward(ops, hidden, layer, layer_cache, group)
            if layer is self.layers[-1] and wanted is not None and end not in taps:
                # The cache is complete by now, so only the tokens that need logits go on.
                ops.flush()
                if streams:
                    streams.select(wanted)
                else:
                    hidden = hidden[wanted]
                mixed = mixed[wanted]
                adapter_slots, inputs = (None if each is None else each[wanted] for each in (adapter_slots, inputs))
            if streams:
                streams.add(ops.project(mixed, layer.attention_out, adapter_slots))
                hidden = streams.mix(ops, vars(layer), "mlp")
                streams.add(mlp_output(ops, hidden, layer, adapter_slots))
                continue
            hidden = add_output(ops, hidden, mixed, layer.attention_out, layer.attention_out_norm, adapter_slots)
            hidden = mlp.forward(ops, hidden, layer, adapter_slots)
            if inputs is not None:
                hidden = ops.add_layer_input(hidden, inputs[:, layer.number], layer, adapter_slots)
            if ops.spec.layer.output_scale:
                hidden = ops.scale(hidden, layer.output_scale)
            if media:
                media.add_deepstack(ops, hidden, layer.number)

        if end in taps:
            self.ops.copy_rows(taps[end], hidden)
            if wanted is not None:
                self.ops.flush()
                hidden = hidden[wanted]
        return streams.mix(self.ops, self.outer, "final") if streams else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        ops, spec = self.ops, self.ops.spec
        logits = ops.head(hidden, self.final_norm, self.head)
        if spec.logit_scale != 1:
            logits = ops.scale(logits, spec.logit_scale)
        return ops.soft_cap(logits, spec.logit_soft_cap) if spec.logit_soft_cap else logits

    def _embed(self, batch: Batch[Tensor]) -> Tensor:
        ops = self.ops
        hidden = ops.embed(batch.input_ids, self.embedding)
        if ops.spec.embedding_norm:
            hidden = ops.add_norm(ops.zeros_like(hidden), hidden, self.outer["embedding_norm"])
        if ops.spec.embedding_scale != 1:
            hidden = ops.scale(hidden, self._embedding_scale)
        if batch.media:
            batch.media.replace_embeddings(ops, hidden)
        if self.position_embedding is not None:
            hidden = ops.add_positions(hidden, batch.position_ids, self.position_embedding)
        return hidden


def plan_other_groups(batch: Batch[Tensor], attentions: Sequence[Attention[Tensor]]) -> tuple[Batch[Tensor], ...]:
    """`batch`, and then the batch of each further attention. One that has a plan keeps it, as those of a graph do."""
    others = batch.other_groups or [replace(batch, plan=None) for _ in attentions[1:]]
    for group, attention in zip(others, attentions[1:], strict=True):
        if group.plan is None:
            group.plan = attention.plan(group.layout)
    return batch, *others


def packed_module(decoder: Decoder, module: ModuleSpec) -> Any:
    """What the decoder holds for an entry of its table."""
    return (decoder.outer if module.layer is None else vars(decoder.layer(module.layer)))[module.name]


def _pack(ops: Ops, module: Module) -> Any:
    spec = ops.module_specs.get(module.name)  # a backend may add modules of its own
    if spec and spec.is_plain:
        return dense(module.weight, torch.float32).item() if module.name == "output_scale" else module.weight
    packed = ops.pack(module)
    if spec and spec.eps and isinstance(packed, Norm):
        packed.eps = spec.eps
    return packed


def _distinct(parts: list[Any]) -> list[Any]:
    """By identity, since a backend's classes need not be hashable."""
    return list({id(part): part for part in parts}.values())
