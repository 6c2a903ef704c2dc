"""Its own `pack`, `attend` and `add_experts`, over a cache of its own layout."""

from typing import Any

import torch
from torch import Tensor

from crosswind.backend import Batch, BlockPairs, CacheEngine, Setup
from crosswind.runtime import (
    Layer,
    Linear,
    Module,
    Norm,
    Ops,
    TorchDevice,
    TorchExecutor,
    TorchModelRunner,
    dense,
    rope_table,
)


class OverridesCacheEngine(CacheEngine):
    """One tensor for each layer, [blocks, 2, block size, KV heads, head size]."""

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        spec = setup.spec
        self.layers, self.block = spec.num_layers, (2, setup.block_size, spec.num_kv_heads, spec.head_size)
        self.dtype = torch.uint8 if setup.config.fp8_kv_cache else getattr(torch, setup.dtype)
        self.bytes_per_block = self.layers * torch.Size(self.block).numel() * self.dtype.itemsize

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self.blocks = torch.empty((self.layers, num_blocks, *self.block), dtype=self.dtype)
        self.host_blocks = torch.empty((self.layers, num_host_blocks, *self.block), dtype=self.dtype)
        self.kv_cache = [(layer[:, 0], layer[:, 1]) for layer in self.blocks]

    def copy(self, pairs: BlockPairs) -> None:
        _move(pairs, self.blocks, self.blocks)

    def swap_out(self, pairs: BlockPairs) -> None:
        _move(pairs, self.blocks, self.host_blocks)

    def swap_in(self, pairs: BlockPairs) -> None:
        _move(pairs, self.host_blocks, self.blocks)


def _move(pairs: BlockPairs, source: Tensor, destination: Tensor) -> None:
    sources, destinations = map(list, zip(*pairs, strict=True))
    destination[:, destinations] = source[:, sources]


class OverridesOps(Ops):
    def __init__(self, setup: Setup, device: torch.device, attention: Any) -> None:
        super().__init__(setup, device, attention)
        self.dtype = getattr(torch, setup.dtype)
        self.cos, self.sin = torch.from_numpy(rope_table(self.spec.rope, setup.max_model_len)).chunk(2, dim=1)

    def pack(self, module: Module) -> Norm | Linear:
        """Experts are unpacked, and get an axis of their own."""
        name, _, weight, bias = module
        if name.endswith("norm"):
            assert weight.dtype == self.dtype
            return Norm(weight, bias)
        if self.spec.experts and name in ("gate_up", "down"):
            return Linear(dense(weight, self.dtype).unflatten(0, (self.spec.experts.count, -1)), bias)
        return Linear(weight, bias)

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        spec = self.spec
        qkv = self.linear(self.norm(hidden, layer.attention_norm), layer.qkv, batch.adapter_slots)
        query, key, value = qkv.view(len(qkv), -1, spec.head_size).split(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        if spec.qk_norm:
            query, key = self.norm(query, layer.query_norm), self.norm(key, layer.key_norm)
        cos, sin = self.cos[batch.position_ids, None], self.sin[batch.position_ids, None]

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.float().chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

        self.attention.write(rotate(key), value, layer_cache, batch)
        return self.attention.attend(rotate(query), layer_cache, batch).flatten(1)

    def add_experts(self, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        """Every token passes through every expert, and the router's weights pick the results."""
        experts = self.spec.experts
        x = self.norm(hidden, layer.mlp_norm)
        scores = self.linear(x, layer.router).float().softmax(-1)
        shares, chosen = scores.topk(experts.per_token)
        if experts.normalise:
            shares = shares / shares.sum(-1, keepdim=True)
        weights = torch.zeros_like(scores).scatter_(1, chosen, shares)
        inner = self.activate(torch.einsum("th,eoh->teo", x, layer.gate_up.weight))
        outputs = torch.einsum("tei,ehi->teh", inner, layer.down.weight).float()
        return (residual.float() + torch.einsum("te,teh->th", weights, outputs)).to(residual.dtype)


class OverridesRunner(TorchModelRunner):
    ops_class = OverridesOps


class OverridesExecutor(TorchExecutor):
    runner_class = OverridesRunner
    cache_class = OverridesCacheEngine
