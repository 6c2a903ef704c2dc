"""The decoder's ops in plain PyTorch: the default for any device, and the oracle for every faster version."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Attention, Batch, Setup
from crosswind.models.layers import Layer, Linear, Norm
from crosswind.models.rope import rope_table
from crosswind.weights.loader import Module
from crosswind.weights.packed import Weight, dense, take_rows

MAX_UNPACKED = 1 << 22  # so many of a packed weight's values are dequantised at a time


class Ops:
    """The decoder calls only the wide ops. Override one of those to fuse it, or a narrow op to swap one kernel.

    `hidden` is the residual stream, [tokens, hidden size], and may have no rows. `adapter_slots` is [tokens]: each
    token's LoRA adapter, or -1 for the base model. It is None if no token has one.
    """

    def __init__(self, setup: Setup, device: torch.device, attention: Attention[Tensor]) -> None:
        self.spec = setup.spec
        self.device = device
        self.attention = attention
        self.rope_table = torch.from_numpy(rope_table(setup.spec.rope, setup.max_model_len)).to(device)

    def pack(self, module: Module) -> Norm | Linear:
        """Put a loaded module in the layout that these ops want. The embedding is a `Linear`: it may be the head."""
        if isinstance(module.weight, Tensor) and module.weight.ndim == 1:
            return Norm(module.weight, module.bias)
        return Linear(module.weight, module.bias)

    def flush(self) -> None:
        """Finish any work that is queued where torch cannot see it, so that torch can read the results."""

    # The wide ops

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        return functional.embedding(input_ids, embedding.weight)

    def add_positions(self, hidden: Tensor, position_ids: Tensor, table: Linear) -> Tensor:
        """For a model with learned positions. May overwrite `hidden`."""
        return hidden + self.embed(position_ids, table)

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        """Norm, QKV, RoPE, cache write and attention. Returns [tokens, heads * head size]."""
        spec = self.spec
        qkv = self.linear(self.norm(hidden, layer.attention_norm), layer.qkv, batch.adapter_slots)
        heads = qkv.unflatten(1, (-1, spec.head_size))
        query, key, value = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query, key = self.norm(query, layer.query_norm), self.norm(key, layer.key_norm)
        query, key = self.rotate(query, key, batch.position_ids)
        self.attention.write(key, value, layer_cache, batch)
        return self.attention.attend(query, layer_cache, batch).flatten(1)

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        """`hidden + linear(x)`. May overwrite `hidden`."""
        return hidden + self.linear(x, linear, adapter_slots)

    def mlp_input(self, hidden: Tensor, norm: Norm, gate_up: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        """Norm, and the first half of the MLP. Returns [tokens, intermediate size]."""
        return self.activate(self.linear(self.norm(hidden, norm), gate_up, adapter_slots))

    def add_experts(self, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        """`residual + experts(norm(hidden))`. May overwrite `residual`, which may be `hidden` itself."""
        experts = self.spec.experts
        assert experts is not None and layer.router is not None
        x = self.norm(hidden, layer.mlp_norm)
        shares, chosen = self.linear(x, layer.router).float().softmax(-1).topk(experts.per_token)
        if experts.normalise:
            shares = shares / shares.sum(-1, keepdim=True)

        def product(x: Tensor, linear: Linear, expert: int) -> Tensor:
            outputs = linear.weight.shape[0] // experts.count
            return self.product(x, take_rows(linear.weight, slice(expert * outputs, (expert + 1) * outputs)), None)

        total = residual.float()
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            output = product(self.activate(product(x[tokens], layer.gate_up, expert)), layer.down, expert)
            total[tokens] += output * shares[tokens, choices].unsqueeze(1)
        return total.to(residual.dtype)

    def head(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        return self.linear(self.norm(hidden, norm), head)

    # The narrow ops

    def linear(self, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        out = self.product(x, linear.weight, linear.bias)
        if linear.adapters is not None and adapter_slots is not None:
            out += linear.adapters.term(x, adapter_slots)
        return out

    def product(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`."""
        if isinstance(weight, Tensor):
            return functional.linear(x, weight, bias)
        outputs, inputs = weight.shape
        out, step = x.new_empty((len(x), outputs)), max(1, MAX_UNPACKED // inputs)
        for start in range(0, outputs, step):
            rows = slice(start, min(start + step, outputs))
            out[:, rows] = functional.linear(x, dense(weight.rows(rows), x.dtype), None if bias is None else bias[rows])
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if self.spec.layer_norm:
            return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, self.spec.norm_eps)
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.spec.norm_eps).rsqrt()).to(x.dtype) * norm.weight

    def rotate(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE, on [tokens, heads, head size]."""
        cos, sin = self.rope_table[positions].unsqueeze(1).chunk(2, dim=-1)

        def turn(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

        return turn(query), turn(key)

    def activate(self, gate_up: Tensor) -> Tensor:
        if self.spec.activation == "gelu":
            return functional.gelu(gate_up, approximate="tanh")
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up
