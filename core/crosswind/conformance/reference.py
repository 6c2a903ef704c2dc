"""What the answers should be: the reference ops on the CPU in float32, one sequence at a time, with no blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Adapter, Attention, Batch, GatedDeltaSpec, Ints, Layout, Setup
from crosswind.backend.cache_groups import cache_owner
from crosswind.models.blocks import blocks_of, ngrams
from crosswind.models.decoder import Decoder
from crosswind.models.decoder_loading import build_decoder
from crosswind.runtime import Ops, TorchDevice
from crosswind.runtime.adapter_store import AdapterStore


@dataclass
class Context:
    """A sequence so far: its length, and by layer all its keys and values, or its recurrent state."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    states: dict[int, list[Tensor]] = field(default_factory=dict)

    def fork(self, length: int) -> "Context":
        assert length == self.length or not self.states, "a recurrent state cannot be rewound"
        layers = {layer: (key[:length], value[:length]) for layer, (key, value) in self.layers.items()}
        return Context(
            length, layers, {layer: [each.clone() for each in state] for layer, state in self.states.items()}
        )


class Reference:
    def __init__(self, setup: Setup, adapter: Adapter | None = None) -> None:
        """Every token has the adapter."""
        config, host = replace(setup.config, cpu_offload_gb=0), torch.device("cpu")
        setup = replace(setup, config=config, dtype="float32", ranks=1, stages=1)
        ops = Ops(setup, host, DenseAttention(setup))
        self.decoder = build_decoder(setup, ops, DenseAttention, lambda each, attention: Ops(each, host, attention))
        self._spec, self._adapters = setup.spec, None
        if adapter:
            self._adapters = AdapterStore(setup, TorchDevice("cpu"), self.decoder, ops)
            self._adapters.load(0, adapter)

    def forward(self, context: Context, token_ids: Ints, logit_count: int) -> NDArray[np.float32]:
        """Extend the context, and return the logits of its last `logit_count` tokens."""
        batch = self._extend(context, token_ids, logit_count)
        decoder = self._adapters.decoder_for(batch.layout) if self._adapters else self.decoder
        return decoder.logits(decoder.hidden_states(batch)).numpy()

    def mix(self, context: Context, hidden: NDArray[np.float32], number: int) -> NDArray[np.float32]:
        """Extend the context through one layer's mixer alone."""
        batch = self._extend(context, np.zeros(len(hidden), np.int64), 0)
        return run_mixer(self.decoder, number, torch.from_numpy(hidden), batch).numpy()

    def _extend(self, context: Context, token_ids: Ints, logit_count: int) -> Batch[Tensor]:
        start, count, logits = np.array([[context.length], [len(token_ids)], [logit_count]])
        context.length += len(token_ids)
        layout = Layout.build(start, count, logits, np.zeros((1, 1), np.int32), block_size=context.length)
        layout.adapter_slots = np.zeros(len(token_ids), np.int32) if self._adapters else None
        kv_cache: list[Any] = [(context, cache_owner(self._spec, number)) for number in range(self._spec.num_layers)]
        for number, layer in enumerate(self._spec.layers):
            if isinstance(layer.mixer, GatedDeltaSpec):
                more = ngrams.cache_shapes(self._spec, layer.ngrams) if layer.ngrams else ()
                state = [torch.zeros(1, *shape) for shape in (*blocks_of(layer)[0].cache_shapes, *more)]
                kv_cache[number] = context.states.setdefault(number, state)
        return Batch.build(torch.from_numpy(token_ids), layout, kv_cache, torch.from_numpy)


def run_mixer(decoder: Decoder, number: int, hidden: Tensor, batch: Batch[Tensor]) -> Tensor:
    """One layer's mixer, after that of the layer whose cache or choice of keys it uses."""
    layer = decoder.layers[number]
    ops, group = decoder.ops_of(layer), (batch, *batch.other_groups)[layer.group if batch.other_groups else 0]
    if (source := getattr(ops.spec.layer.mixer, "kv_source", None)) is not None:
        run_mixer(decoder, source, hidden, batch)
    if (indexer := ops.spec.layer.mixer.indexer) and indexer.shared:
        run_mixer(decoder, number - 1, hidden, batch)
    group.plan = decoder.attentions[layer.group].plan(group.layout)
    layer_cache = batch.kv_cache[number][:-2] if ops.spec.layer.ngrams else batch.kv_cache[number]
    return blocks_of(ops.spec.layer)[0].forward(ops, hidden, layer, layer_cache, group)


class DenseAttention(Attention[Tensor]):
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
        return self.attend_with_sinks(query, torch.full(query.shape[1:2], -torch.inf), layer_cache, batch)

    def choose(
        self,
        query: Tensor,
        weights: Tensor,
        key: Tensor,
        finish_keys: Callable[[Tensor, Tensor], Tensor],
        layer_cache: Any,
        batch: Batch[Tensor],
    ) -> Tensor:
        """A mask, [tokens, context]. The indexer's keys are kept as those of layer `-1 - layer`."""
        (context, layer), spec = layer_cache, self.spec.indexer
        assert spec
        key = torch.cat([context.layers.get(-1 - layer, (key[:0],))[0], key])
        context.layers[-1 - layer], count = (key, key), context.length // spec.group
        means = key[: count * spec.group].unflatten(0, (count, spec.group)).mean(1)
        products = torch.einsum("qhd,sd->qhs", query, finish_keys(means, spec.group * torch.arange(count)))
        scores = functional.pad(torch.einsum("qh,qhs->qs", weights, products.relu()), (0, 1))
        unfinished = spec.group * torch.arange(1, count + 2) > batch.position_ids[:, None] + 1
        ranks = scores.masked_fill(unfinished, -torch.inf).argsort(descending=True).argsort()
        return (unfinished | (ranks < spec.budget // spec.group))[:, torch.arange(context.length) // spec.group]

    def attend_chosen(self, query: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        return self.attend(query, layer_cache, batch)

    def attend_with_sinks(self, query: Tensor, sinks: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        context, layer = layer_cache
        (key, value), spec = context.layers[layer], self.spec
        scores = torch.einsum("qkgd,skd->kgqs", query.unflatten(1, (spec.num_kv_heads, -1)), key)
        scores *= spec.scale or spec.head_size**-0.5
        if spec.soft_cap:
            scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
        distances = batch.position_ids[:, None] - torch.arange(context.length)
        visible = (distances >= 0) & (distances < self.window)
        if spec.indexer:
            visible &= batch.chosen_keys
        scores.masked_fill_(~visible, -torch.inf)
        log_total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks.view(spec.num_kv_heads, -1, 1, 1))
        return torch.einsum("kgqs,skd->qkgd", scores.sub_(log_total).exp_(), value).flatten(1, 2)
