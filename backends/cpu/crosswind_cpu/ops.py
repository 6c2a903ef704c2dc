"""The decoder's wide ops as kernel launches. Activations are float32, whatever the weights are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Batch, Setup
from crosswind.runtime import Layer, Linear, Module, Norm, Ops, take_rows
from crosswind_cpu.attention import CpuAttention
from crosswind_cpu.kernels import rowwise
from crosswind_cpu.kernels.linear import ADD, GATED_GELU, GATED_SILU, STORE
from crosswind_cpu.linear import LinearOps


class CpuOps(Ops):
    """Torch computes nothing here but the choice of experts, so a pass without them can be recorded.

    All results but the logits are in the workspace. A layer's weight is a list of `CpuMatrix`, or one for each expert.
    """

    attention: CpuAttention

    def __init__(self, setup: Setup, attention: CpuAttention, linear_ops: LinearOps) -> None:
        super().__init__(setup, torch.device("cpu"), attention)
        self.linear_ops, self.pool, self.workspace = linear_ops, linear_ops.pool, linear_ops.workspace
        self.eps = _scalar(setup.spec.norm_eps)
        self.gated, self.is_gelu = "gated" in setup.spec.activation, "gelu" in setup.spec.activation
        self.uses_rope = any(setup.spec.rope.frequencies)

    def pack(self, module: Module) -> Norm | Linear:
        weight, bias, spec = module.weight, module.bias, self.module_specs[module.name]
        if isinstance(weight, Tensor) and spec.kind == "norm":
            return Norm(weight.float(), None if bias is None else bias.float())
        if spec.experts:
            size = weight.shape[0] // spec.experts
            experts = (slice(start, start + size) for start in range(0, weight.shape[0], size))
            packed = [self.linear_ops.pack(take_rows(weight, e), None if bias is None else bias[e]) for e in experts]
            return Linear(packed, None)
        return Linear(self.linear_ops.pack(weight, bias), None)

    def flush(self) -> None:
        self.pool.flush()

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        hidden = self.workspace.get("hidden", input_ids.shape[0], self.spec.hidden_size)
        return self.linear_ops.embed(hidden, input_ids, embedding.weight, STORE)

    def scale(self, hidden: Tensor, factor: float) -> Tensor:
        self.pool.launch(rowwise.scale, len(hidden), hidden, hidden.shape[1], _scalar(factor))
        return hidden

    def add_positions(self, hidden: Tensor, position_ids: Tensor, table: Linear) -> Tensor:
        return self.linear_ops.embed(hidden, position_ids, table.weight, ADD)

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        heads, kv_heads, size = self.spec.num_heads, self.spec.num_kv_heads, self.spec.head_size
        tokens, stride = hidden.shape[0], (heads + 2 * kv_heads) * size
        qkv = self.workspace.get("qkv", tokens, stride)
        self._linear(qkv, self.norm(hidden, layer.attention_norm), layer.qkv, STORE, batch.adapter_slots)
        query, key, value = qkv.view(tokens, -1, size).split_with_sizes([heads, kv_heads, kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            for x, norm in ((query, layer.query_norm), (key, layer.key_norm)):
                self.pool.launch(rowwise.rms_norm, tokens, x, x, stride, x.shape[1], size, norm.weight, self.eps)
        if self.uses_rope:
            rotated = heads + kv_heads  # the keys follow the queries
            self.pool.launch(rowwise.rotate, tokens, qkv, stride, rotated, size, self.rope_table, batch.position_ids)
        self.attention.write(key, value, layer_cache, batch)
        attended = self.workspace.get("attended", tokens, heads * size)
        self.attention.attend_into(attended, query, layer_cache, batch)
        return attended

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        return self._linear(hidden, x, linear, ADD, adapter_slots)

    def project(self, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        out = self.workspace.get("projected", len(x), self.spec.hidden_size)
        return self._linear(out, x, linear, STORE, adapter_slots)

    def add_norm(self, hidden: Tensor, x: Tensor, norm: Norm) -> Tensor:
        self.pool.launch(rowwise.add, len(hidden), hidden, self.norm(x, norm), hidden.shape[1])
        return hidden

    def mlp_input(self, hidden: Tensor, norm: Norm, gate_up: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        x, (tokens, width) = self.norm(hidden, norm), (hidden.shape[0], self.spec.intermediate_size)
        return self._gate_up(self.workspace.get("activated", tokens, width), x, gate_up, adapter_slots)

    def add_experts(self, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        """Tokens are sorted by expert, so that each expert's weights are read once, and only if it is chosen."""
        experts = self.spec.experts
        assert experts is not None and layer.router is not None
        x = self.norm(hidden, layer.mlp_norm)
        scores = self._linear(self.workspace.get("scores", len(x), experts.count), x, layer.router, STORE)
        self.flush()
        weights, chosen = scores.softmax(-1).topk(experts.per_token)
        if experts.normalise:
            weights /= weights.sum(-1, keepdim=True)
        choices = chosen.numpy().ravel()
        order = choices.argsort(kind="stable")
        rows = x.index_select(0, torch.from_numpy(order // experts.per_token))
        used, counts = (array.tolist() for array in np.unique(choices, return_counts=True))
        for expert, inputs in zip(used, rows.split_with_sizes(counts), strict=True):
            activated = self.workspace.get("activated", len(inputs), self.spec.intermediate_size)
            self._gate_up(activated, inputs, Linear(layer.gate_up.weight[expert], None))
            self.linear_ops.multiply(inputs, activated, layer.down.weight[expert], STORE)
        indices = torch.from_numpy(order.argsort())
        self.pool.launch(rowwise.sum_experts, len(x), residual, rows, indices, weights, experts.per_token, x.shape[1])
        return residual

    def head(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        logits = torch.empty((hidden.shape[0], sum(part.outputs for part in head.weight)), dtype=torch.float32)
        return self._linear(logits, self.norm(hidden, norm), head, STORE)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        self.pool.launch(rowwise.cap_logits, len(logits), logits, logits.shape[1], _scalar(cap))
        return logits

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        tokens, width = x.shape
        out = self.workspace.get("normed", tokens, width)
        if self.spec.layer_norm:
            assert norm.bias is not None
            self.pool.launch(rowwise.layer_norm, tokens, out, x, norm.weight, norm.bias, width, self.eps)
        else:
            self.pool.launch(rowwise.rms_norm, tokens, out, x, width, 1, width, norm.weight, self.eps)
        return out

    def _linear(self, out: Tensor, x: Tensor, linear: Linear, epilogue: int, slots: Tensor | None = None) -> Tensor:
        self.linear_ops.multiply(out, x, linear.weight, epilogue)
        if slots is not None and linear.adapters is not None:
            self.linear_ops.add_lora(out, x, linear.adapters, slots)
        return out

    def _gate_up(self, out: Tensor, x: Tensor, gate_up: Linear, slots: Tensor | None = None) -> Tensor:
        """The gate is fused into the product, unless LoRA or another part of the weight must be added first."""
        if self.gated and len(gate_up.weight) == 1 and slots is None:
            return self.linear_ops.multiply(out, x, gate_up.weight, GATED_GELU if self.is_gelu else GATED_SILU)
        tokens, width = out.shape
        sums = self._linear(self.workspace.get("gate_up", tokens, width * (1 + self.gated)), x, gate_up, STORE, slots)
        self.pool.launch(rowwise.activate, tokens, out, sums, width, self.gated, self.is_gelu)
        return out


def _scalar(value: float) -> Tensor:
    """Kernels take only integers and pointers, so a float is passed in a tensor."""
    return torch.tensor([value], dtype=torch.float32)
