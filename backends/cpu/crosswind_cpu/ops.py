"""The decoder's wide ops as kernel launches. Activations are float32, whatever the weights are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Batch, Setup
from crosswind.runtime import Layer, Linear, Module, Norm, Ops, take_rows
from crosswind_cpu.attention import CpuAttention
from crosswind_cpu.kernels import rowwise
from crosswind_cpu.kernels.linear import ADD, GATE, STORE
from crosswind_cpu.linear import Matrix, Products
from crosswind_cpu.memory import Workspace


class CpuOps(Ops):
    """Torch computes nothing here but the choice of experts, so a pass without them can be recorded.

    All results but the logits live in the workspace. A linear layer's weight is a `Matrix`, or one for each expert.
    """

    attention: CpuAttention

    def __init__(self, setup: Setup, attention: CpuAttention) -> None:
        super().__init__(setup, torch.device("cpu"), attention)
        self.team = attention.team
        self.products = Products(self.team, getattr(torch, setup.dtype))
        self.workspace = Workspace()
        self.eps = torch.tensor([setup.spec.norm_eps], dtype=torch.float32)
        self.gated = setup.spec.activation == "gated_silu"
        self.turns = any(setup.spec.rope.frequencies)

    def pack(self, module: Module) -> Norm | Linear:
        weight, bias, experts = module.weight, module.bias, self.spec.experts
        if isinstance(weight, Tensor) and weight.ndim == 1:
            return Norm(weight.float(), None if bias is None else bias.float())
        if experts and module.name in ("gate_up", "down"):
            size = weight.shape[0] // experts.count
            each = (take_rows(weight, slice(start, start + size)) for start in range(0, weight.shape[0], size))
            return Linear([self.products.pack(expert, None) for expert in each], None)
        return Linear(self.products.pack(weight, bias), None)

    def flush(self) -> None:
        self.team.flush()

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        hidden = self.workspace.get("hidden", input_ids.shape[0], self.spec.hidden_size)
        return self.products.look_up(hidden, input_ids, embedding.weight, STORE)

    def add_positions(self, hidden: Tensor, position_ids: Tensor, table: Linear) -> Tensor:
        return self.products.look_up(hidden, position_ids, table.weight, ADD)

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        heads, kv_heads, size = self.spec.num_heads, self.spec.num_kv_heads, self.spec.head_size
        tokens, stride = hidden.shape[0], (heads + 2 * kv_heads) * size
        qkv = self.workspace.get("qkv", tokens, stride)
        self._apply(qkv, self.norm(hidden, layer.attention_norm), layer.qkv, STORE, batch.adapter_slots)
        query, key, value = qkv.view(tokens, -1, size).split_with_sizes([heads, kv_heads, kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            self.team.launch(rowwise.norm_heads, tokens, query, stride, heads, size, layer.query_norm.weight, self.eps)
            self.team.launch(rowwise.norm_heads, tokens, key, stride, kv_heads, size, layer.key_norm.weight, self.eps)
        if self.turns:
            turned = heads + kv_heads  # the keys follow the queries
            self.team.launch(rowwise.rotate, tokens, qkv, stride, turned, size, self.rope_table, batch.position_ids)
        self.attention.write(key, value, layer_cache, batch)
        attended = self.workspace.get("attended", tokens, heads * size)
        self.attention.attend_into(attended, query, layer_cache, batch)
        return attended

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        return self._apply(hidden, x, linear, ADD, adapter_slots)

    def mlp_input(self, hidden: Tensor, norm: Norm, gate_up: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        x, (tokens, width) = self.norm(hidden, norm), (hidden.shape[0], self.spec.intermediate_size)
        return self._activated(self.workspace.get("inner", tokens, width), x, gate_up, adapter_slots)

    def add_experts(self, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        """Tokens are sorted by expert, so that each expert's weights are read once, and only if it is chosen."""
        experts = self.spec.experts
        assert experts is not None and layer.router is not None
        x = self.norm(hidden, layer.mlp_norm)
        scores = self._apply(self.workspace.get("scores", len(x), experts.count), x, layer.router, STORE)
        self.flush()
        shares, chosen = scores.softmax(-1).topk(experts.per_token)
        if experts.normalise:
            shares /= shares.sum(-1, keepdim=True)
        choices = chosen.numpy().ravel()
        order = choices.argsort(kind="stable")
        rows = x.index_select(0, torch.from_numpy(order // experts.per_token))
        busy, counts = (array.tolist() for array in np.unique(choices, return_counts=True))
        for expert, own in zip(busy, rows.split_with_sizes(counts), strict=True):
            inner = self.workspace.get("inner", len(own), self.spec.intermediate_size)
            self._activated(inner, own, Linear(layer.gate_up.weight[expert], None))
            self.products.multiply(own, inner, layer.down.weight[expert], STORE)
        places = torch.from_numpy(order.argsort())
        self.team.launch(rowwise.add_weighted, len(x), residual, rows, places, shares, experts.per_token, x.shape[1])
        return residual

    def head(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        logits = torch.empty((hidden.shape[0], sum(part.outputs for part in head.weight)), dtype=torch.float32)
        return self._apply(logits, self.norm(hidden, norm), head, STORE)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        tokens, width = x.shape
        out = self.workspace.get("normed", tokens, width)
        if self.spec.layer_norm:
            assert norm.bias is not None
            self.team.launch(rowwise.layer_norm, tokens, out, x, norm.weight, norm.bias, width, self.eps)
        else:
            self.team.launch(rowwise.rms_norm, tokens, out, x, norm.weight, width, self.eps)
        return out

    def _apply(self, out: Tensor, x: Tensor, linear: Linear, ending: int, slots: Tensor | None = None) -> Tensor:
        self.products.multiply(out, x, linear.weight, ending)
        if slots is not None and linear.adapters is not None:
            self.products.add_adapters(out, x, linear.adapters, slots)
        return out

    def _activated(self, out: Tensor, x: Tensor, gate_up: Linear, slots: Tensor | None = None) -> Tensor:
        """The gate is applied as the sums leave their registers, unless they are not yet the whole of its input."""
        matrix: Matrix = gate_up.weight
        if self.gated and len(matrix) == 1 and slots is None:
            return self.products.multiply(out, x, matrix, GATE)
        tokens, width = out.shape
        sums = self._apply(self.workspace.get("gate_up", tokens, width * (1 + self.gated)), x, gate_up, STORE, slots)
        self.team.launch(rowwise.activate, tokens, out, sums, width, self.gated)
        return out
