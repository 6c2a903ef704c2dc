"""Holds LoRA weights in slots on the device, and caches recently used adapters on the host."""

import copy
from collections import OrderedDict
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Layout, Setup
from crosswind.backend.adapter import Adapter
from crosswind.models.adapter_targets import adapter_targets
from crosswind.models.adapters import Adapters
from crosswind.models.blocks import decoder_modules, in_stage
from crosswind.models.decoder import Decoder, packed_module
from crosswind.models.ops import Ops
from crosswind.models.sharded import shard
from crosswind.models.vocabulary_adapters import TableAdapter, VocabularyOps
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.vocabulary_store import table_adapters
from crosswind.weights.adapters.files import AdapterFiles
from crosswind.weights.slicing import Part, parts_of

MIN_LORA_RANK = 8
INITIAL_LORA_RANK = 16  # without max_lora_rank

ModuleKey = tuple[int | None, str]
"""A layer's number, or None outside the layers, and the name of a linear there."""


class _HostLora(NamedTuple):
    """One linear's share of an adapter: sliced for this rank, and in the model's dtype."""

    a: Tensor
    """[parts, LoRA rank, inputs]"""
    b: Tensor
    """[outputs, LoRA rank]"""


class _HostAdapter(NamedTuple):
    projections: dict[ModuleKey, _HostLora]
    tables: dict[str, TableAdapter]


class AdapterStore:
    """Gives the layers their `Adapters`, and fills the slots that the engine names."""

    def __init__(self, setup: Setup, device: TorchDevice, decoder: Decoder, ops: Ops) -> None:
        """`ops` are the decoder's, without the collectives of tensor parallelism."""
        config = setup.config
        self.lora_rank = _padded(config.max_lora_rank or INITIAL_LORA_RANK)
        """The largest LoRA rank that fits in a slot. When it grows, every A and B is a new tensor."""
        self._setup, self._device, self._decoder, self._ops = setup, device, decoder, ops
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        self._host_size = config.max_cpu_loras or config.max_loras
        self._host: OrderedDict[bytes, _HostAdapter] = OrderedDict()  # least recently loaded first
        self._slots: dict[ModuleKey, Adapters] = {}
        self._tables: dict[int, dict[str, TableAdapter]] = {}  # only the slots that change the embedding or the head
        self._parts: dict[ModuleKey, list[Part]] = {}
        for module in decoder_modules(setup.whole):
            if module.takes_lora and in_stage(module, setup):
                key = module.layer, module.name
                names, slots = setup.storage, config.max_loras
                parts = self._parts[key] = parts_of(module, names, setup.rank, setup.ranks)
                ends = tuple(accumulate(part.height for part in parts))
                shape = (slots, len(parts) * self.lora_rank, parts[0].width)
                a = torch.zeros(shape, dtype=self._dtype, device=device.torch)
                b = a.new_zeros(slots, ends[-1], self.lora_rank)
                self._slots[key] = packed_module(decoder, module).adapters = Adapters(a, b, ends)

    @property
    def nbytes(self) -> int:
        return sum(adapters.a.nbytes + adapters.b.nbytes for adapters in self._slots.values())

    def changes_vocabulary(self, layout: Layout) -> bool:
        """Whether the adapter of any token changes the embedding or the head."""
        slots = layout.adapter_slots
        return bool(self._tables and slots is not None and np.isin(slots, list(self._tables)).any())

    def decoder_for(self, layout: Layout) -> Decoder:
        if not self.changes_vocabulary(layout):
            return self._decoder
        decoder = copy.copy(self._decoder)
        # Inside the collectives, ids and logits cover only this rank's rows of the vocabulary, as the adapters do.
        decoder.ops = shard(cast(Ops, VocabularyOps(self._ops, self._tables, layout, self._device.upload)), self._setup)
        return decoder

    @torch.inference_mode()
    def load(self, slot: int, adapter: Adapter) -> None:
        """After a `ValueError`, every slot is as it was."""
        try:
            weights = self._fetch(adapter)
            tables = self._upload(weights.tables)
            if adapter.rank > self.lora_rank:
                self._grow(_padded(adapter.rank))
        except ValueError as error:
            raise ValueError(f"The adapter {adapter.name!r} in {adapter.folder} {error}") from None
        self._tables.pop(slot, None)
        if tables:
            self._tables[slot] = tables
        for key, adapters in self._slots.items():
            a, b = adapters.a[slot].zero_(), adapters.b[slot].zero_()
            if share := weights.projections.get(key):
                a.unflatten(0, (-1, self.lora_rank))[:, : adapter.rank] = share.a
                b[:, : adapter.rank] = share.b

    def _upload(self, tables: dict[str, TableAdapter]) -> dict[str, TableAdapter]:
        try:
            return {
                name: TableAdapter(*(None if tensor is None else tensor.to(self._device.torch) for tensor in tensors))
                for name, tensors in tables.items()
            }
        except torch.OutOfMemoryError:
            raise ValueError(
                "has an embedding or a head of its own, and the KV cache has left no room for it. "
                "Start with a lower gpu_memory_utilization or kv_cache_memory_bytes."
            ) from None

    def _fetch(self, adapter: Adapter) -> _HostAdapter:
        if adapter.digest not in self._host:
            self._host[adapter.digest] = self._read(adapter)
            if len(self._host) > self._host_size:
                self._host.popitem(last=False)
        self._host.move_to_end(adapter.digest)
        return self._host[adapter.digest]

    def _read(self, adapter: Adapter) -> _HostAdapter:
        files = AdapterFiles(Path(adapter.folder))
        if files.digest != adapter.digest:
            raise ValueError("changed on disk while the request waited. Send the request again.")
        weights = files.weights(adapter_targets(self._setup.whole, self._setup.storage))
        projections = {}
        for key, adapters in self._slots.items():
            parts = self._parts[key]
            if not any(part.module in weights.lora for part in parts):
                continue
            a = torch.zeros(len(parts), adapter.rank, adapters.a.shape[2], dtype=self._dtype)
            b = a.new_zeros(adapters.b.shape[1], adapter.rank)
            for part, part_a, part_b in zip(parts, a, b.tensor_split(adapters.ends[:-1]), strict=True):
                if stored := weights.lora.get(part.module):  # parts that are stored fused each get a copy of their A
                    part_a[: len(stored.a)] = torch.tensor(stored.a[:, part.columns])
                    part_b[:, : len(stored.a)] = part.select(torch.tensor(stored.b)).float() * stored.scale
            # All the slots share one product, where an infinity would spoil the other adapters' tokens too.
            if not (a.isfinite().all() and b.isfinite().all()):
                raise ValueError(f"has weights too large for {self._setup.dtype}. Try bfloat16 or float32.")
            projections[key] = _HostLora(a, b)
        has_head = "head" in self._decoder.outer or self._setup.pooling  # a pooling model never loads its head
        tied = self._setup.whole.tied_head and not has_head
        return _HostAdapter(projections, table_adapters(weights, self._setup, tied))

    def _grow(self, lora_rank: int) -> None:
        more, pad = lora_rank - self.lora_rank, torch.nn.functional.pad
        try:
            grown = [
                (pad(old.a.unflatten(1, (-1, self.lora_rank)), (0, 0, 0, more)).flatten(1, 2), pad(old.b, (0, more)))
                for old in self._slots.values()
            ]
        except torch.OutOfMemoryError:
            raise ValueError(
                f"needs slots of LoRA rank {lora_rank}, and the KV cache has left no room for them. "
                f"Start with max_lora_rank={lora_rank}, which sets the room aside."
            ) from None
        for adapters, (a, b) in zip(self._slots.values(), grown, strict=True):
            adapters.a, adapters.b = a, b
        self.lora_rank = lora_rank


def _padded(lora_rank: int) -> int:
    """The kernels need a power of two."""
    return max(MIN_LORA_RANK, 1 << (lora_rank - 1).bit_length())
