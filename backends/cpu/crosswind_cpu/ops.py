"""The decoder's wide ops as kernel launches. Activations are float32, whatever the weights are."""

from typing import Any

import torch
from torch import Tensor

from crosswind.backend import Batch, Setup
from crosswind.runtime import Layer, Linear, Module, Norm, Ops
from crosswind_cpu.attention import CpuAttention
from crosswind_cpu.kernels import rowwise
from crosswind_cpu.kernels.linear import ADD, GATE, STORE, embed
from crosswind_cpu.linear import multiply, pack_linear
from crosswind_cpu.memory import Arena, Workspace


class CpuOps(Ops):
    """Torch computes nothing here, so a pass can be recorded. All results but the logits live in the workspace."""

    attention: CpuAttention

    def __init__(self, setup: Setup, attention: CpuAttention) -> None:
        super().__init__(setup, torch.device("cpu"), attention)
        self.team = attention.team
        self.arena = Arena()
        self.workspace = Workspace()
        self.eps = torch.tensor([setup.spec.norm_eps], dtype=torch.float32)

    def pack(self, module: Module) -> Norm | Linear:
        if module.weight.ndim == 1:
            return Norm(module.weight.float())
        return pack_linear(self.team, self.arena, module.weight, module.bias, gated=module.name == "gate_up")

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        tokens, width = input_ids.shape[0], self.spec.hidden_size
        hidden = self.workspace.get("hidden", tokens, width)
        self.team.launch(embed, tokens, hidden, input_ids, embedding.weight, width)
        return hidden

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        heads, kv_heads, size = self.spec.num_heads, self.spec.num_kv_heads, self.spec.head_size
        tokens, stride = hidden.shape[0], (heads + 2 * kv_heads) * size
        qkv = self.workspace.get("qkv", tokens, stride)
        multiply(self.team, qkv, self.norm(hidden, layer.attention_norm), layer.qkv, STORE)
        query, key, value = qkv.view(tokens, -1, size).split_with_sizes([heads, kv_heads, kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            self.team.launch(rowwise.norm_heads, tokens, query, stride, heads, size, layer.query_norm.weight, self.eps)
            self.team.launch(rowwise.norm_heads, tokens, key, stride, kv_heads, size, layer.key_norm.weight, self.eps)
        turned = heads + kv_heads  # the keys follow the queries
        self.team.launch(rowwise.rotate, tokens, qkv, stride, turned, size, self.rope_table, batch.position_ids)
        self.attention.write(key, value, layer_cache, batch)
        attended = self.workspace.get("attended", tokens, heads * size)
        self.attention.attend_into(attended, query, layer_cache, batch)
        if batch.lm_head_indices is not None and layer_cache is batch.kv_cache[-1]:
            self.team.flush()  # the decoder now picks out the rows that need logits, in torch
        return attended

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        return multiply(self.team, hidden, x, linear, ADD)

    def mlp_input(self, hidden: Tensor, norm: Norm, gate_up: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        out = self.workspace.get("gated", hidden.shape[0], self.spec.intermediate_size)
        return multiply(self.team, out, self.norm(hidden, norm), gate_up, GATE)

    def head(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        logits = torch.empty((hidden.shape[0], self.spec.vocab_size), dtype=torch.float32)
        return multiply(self.team, logits, self.norm(hidden, norm), head, STORE)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        tokens, width = x.shape
        out = self.workspace.get("normed", tokens, width)
        self.team.launch(rowwise.rms_norm, tokens, out, x, norm.weight, width, self.eps)
        return out
