"""What the answers should be: the reference ops on the CPU in float32, one sequence at a time, with no blocks."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import Adapter, Attention, Batch, Ints, Layout, Setup
from crosswind.models.decoder import build_decoder
from crosswind.runtime import Ops, TorchDevice
from crosswind.runtime.adapter_store import AdapterStore


@dataclass
class Context:
    """A sequence so far: its length, and by layer all its keys and values."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def fork(self, length: int) -> "Context":
        return Context(length, {layer: (key[:length], value[:length]) for layer, (key, value) in self.layers.items()})


class Reference:
    def __init__(self, setup: Setup, adapter: Adapter | None = None) -> None:
        """Every token has the adapter."""
        setup, host = replace(setup, dtype="float32", ranks=1), torch.device("cpu")
        ops = Ops(setup, host, _DenseAttention(setup))
        self.decoder = build_decoder(setup, ops, _DenseAttention, lambda each, attention: Ops(each, host, attention))
        self._adapters = None
        if adapter:
            self._adapters = AdapterStore(setup, TorchDevice("cpu"), self.decoder, ops)
            self._adapters.load(0, adapter)

    def forward(self, context: Context, token_ids: Ints, logit_count: int) -> NDArray[np.float32]:
        """Extend the context, and return the logits of its last `logit_count` tokens."""
        batch = self._extend(context, token_ids, logit_count)
        decoder = self._adapters.decoder_for(batch.layout) if self._adapters else self.decoder
        return decoder.logits(decoder.hidden_states(batch)).numpy()

    def attend(self, context: Context, hidden: NDArray[np.float32], number: int) -> NDArray[np.float32]:
        """Extend the context through one layer's `attend` alone."""
        batch = self._extend(context, np.zeros(len(hidden), np.int64), 0)
        layer = self.decoder.layers[number]
        return self.decoder.ops_of(layer).attend(torch.from_numpy(hidden), layer, batch.kv_cache[number], batch).numpy()

    def _extend(self, context: Context, token_ids: Ints, logit_count: int) -> Batch[Tensor]:
        start, count, logits = np.array([[context.length], [len(token_ids)], [logit_count]])
        context.length += len(token_ids)
        layout = Layout.build(start, count, logits, np.zeros((1, 1), np.int32), block_size=context.length)
        layout.adapter_slots = np.zeros(len(token_ids), np.int32) if self._adapters else None
        kv_cache = [(context, layer) for layer in range(len(self.decoder.layers))]
        return Batch.build(torch.from_numpy(token_ids), layout, kv_cache, torch.from_numpy)


class _DenseAttention(Attention[Tensor]):
    """Shares nothing with the paged default, which is under test as well."""

    def __init__(self, setup: Setup) -> None:
        self.spec = setup.spec.attention
        self.window = self.spec.window or setup.max_model_len
        self.fp8 = setup.config.fp8_kv_cache

    def write(self, key: Tensor, value: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> None:
        context, layer = layer_cache
        if self.fp8:
            key, value = (heads.clamp(-448, 448).to(torch.float8_e4m3fn).float() for heads in (key, value))
        keys, values = context.layers.get(layer, (key[:0], value[:0]))
        context.layers[layer] = torch.cat([keys, key]), torch.cat([values, value])

    def attend(self, query: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        context, layer = layer_cache
        (key, value), spec = context.layers[layer], self.spec
        scores = torch.einsum("qkgd,skd->kgqs", query.unflatten(1, (spec.num_kv_heads, -1)), key)
        scores *= spec.scale or spec.head_size**-0.5
        if spec.soft_cap:
            scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
        distances = batch.position_ids[:, None] - torch.arange(context.length)
        visible = (distances >= 0) & (distances < self.window)
        return torch.einsum("kgqs,skd->qkgd", scores.masked_fill_(~visible, -torch.inf).softmax(-1), value).flatten(
            1, 2
        )
