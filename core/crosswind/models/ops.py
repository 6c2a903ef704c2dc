"""The decoder's ops in plain PyTorch: the default for any device, and the oracle for every faster version."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Attention, Batch, Setup
from crosswind.models.rope import rope_table
from crosswind.weights.loader import Module


@dataclass(slots=True)
class Linear:
    weight: Any
    """[outputs, inputs], or whatever `Ops.pack` made of that."""
    bias: Tensor | None


@dataclass(slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None


class Ops:
    """The decoder calls only the five wide ops. Override one of those to fuse it, or a narrow op to swap one kernel.

    `hidden` is the residual stream, [tokens, hidden size].
    """

    def __init__(self, setup: Setup, device: torch.device, attention: Attention[Tensor]) -> None:
        self.spec = setup.spec
        self.device = device
        self.attention = attention
        self.rope_table = torch.from_numpy(rope_table(setup.spec.rope, setup.max_model_len)).to(device)

    def pack(self, module: Module) -> Tensor | Linear:
        """Put a loaded module in the layout that these ops want. The embedding is a `Linear`: it may be the head."""
        return module.weight if module.weight.ndim == 1 else Linear(module.weight, module.bias)

    # The wide ops

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        return functional.embedding(input_ids, embedding.weight)

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        """Norm, QKV, RoPE, cache write and attention. Returns [tokens, heads * head size]."""
        spec = self.spec
        heads = self.linear(self.norm(hidden, layer.attention_norm), layer.qkv).unflatten(1, (-1, spec.head_size))
        query, key, value = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query, key = self.norm(query, layer.query_norm), self.norm(key, layer.key_norm)
        query, key = self.rotate(query, key, batch.position_ids)
        self.attention.write(key, value, layer_cache, batch)
        return self.attention.attend(query, layer_cache, batch).flatten(1)

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear) -> Tensor:
        """`hidden + linear(x)`. May overwrite `hidden`."""
        return hidden + self.linear(x, linear)

    def gated(self, hidden: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        """Norm, and the first half of the MLP."""
        return self.silu_multiply(self.linear(self.norm(hidden, norm), gate_up))

    def head(self, hidden: Tensor, norm: Tensor, head: Linear) -> Tensor:
        return self.linear(self.norm(hidden, norm), head)

    # The narrow ops

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, linear.weight, linear.bias)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.spec.norm_eps).rsqrt()).to(x.dtype) * weight

    def rotate(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE, on [tokens, heads, head size]."""
        cos, sin = self.rope_table[positions].unsqueeze(1).chunk(2, dim=-1)

        def turn(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

        return turn(query), turn(key)

    def silu_multiply(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up
