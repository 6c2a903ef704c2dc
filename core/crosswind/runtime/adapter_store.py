"""Holds LoRA weights in slots on the device, and caches recently used adapters on the host."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from crosswind.backend import Setup
from crosswind.backend.adapter import Adapter
from crosswind.models.adapter_targets import adapter_targets
from crosswind.models.adapters import Adapters
from crosswind.models.blocks import decoder_modules
from crosswind.models.layers import Layer
from crosswind.weights.adapters.files import AdapterFiles
from crosswind.weights.slicing import Part, parts_of

MIN_LORA_RANK = 8
INITIAL_LORA_RANK = 16  # without max_lora_rank

ModuleKey = tuple[int, str]
"""A layer's number, and the name of one of its linears."""


class _HostLora(NamedTuple):
    """One linear's share of an adapter: sliced for this rank, and in the model's dtype."""

    a: Tensor
    """[parts, LoRA rank, inputs]"""
    b: Tensor
    """[outputs, LoRA rank]"""


class AdapterStore:
    """Gives the layers their `Adapters`, and fills the slots that the engine names."""

    def __init__(self, setup: Setup, device: torch.device, layers: Sequence[Layer]) -> None:
        config = setup.config
        self.lora_rank = _padded(config.max_lora_rank or INITIAL_LORA_RANK)
        """The largest LoRA rank that fits in a slot. When it grows, every A and B is a new tensor."""
        self._setup = setup
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        self._host_size = config.max_cpu_loras or config.max_loras
        self._host: OrderedDict[bytes, dict[ModuleKey, _HostLora]] = OrderedDict()  # least recently loaded first
        self._device: dict[ModuleKey, Adapters] = {}
        self._parts: dict[ModuleKey, list[Part]] = {}
        for module in decoder_modules(setup.whole):
            if module.takes_lora and module.layer is not None:
                key = module.layer, module.name
                names, slots = setup.storage, config.max_loras
                parts = self._parts[key] = parts_of(module, names, setup.rank, setup.ranks)
                ends = tuple(accumulate(part.height for part in parts))
                a = torch.zeros(slots, len(parts) * self.lora_rank, parts[0].width, dtype=self._dtype, device=device)
                b = a.new_zeros(slots, ends[-1], self.lora_rank)
                self._device[key] = getattr(layers[module.layer], module.name).adapters = Adapters(a, b, ends)

    @property
    def nbytes(self) -> int:
        return sum(adapters.a.nbytes + adapters.b.nbytes for adapters in self._device.values())

    @torch.inference_mode()
    def load(self, slot: int, adapter: Adapter) -> None:
        """After a `ValueError`, every slot is as it was."""
        try:
            weights = self._fetch(adapter)
            if adapter.rank > self.lora_rank:
                self._grow(_padded(adapter.rank))
        except ValueError as error:
            raise ValueError(f"The adapter {adapter.name!r} in {adapter.folder} {error}") from None
        for key, adapters in self._device.items():
            a, b = adapters.a[slot].zero_(), adapters.b[slot].zero_()
            if share := weights.get(key):
                a.unflatten(0, (-1, self.lora_rank))[:, : adapter.rank] = share.a
                b[:, : adapter.rank] = share.b

    def _fetch(self, adapter: Adapter) -> dict[ModuleKey, _HostLora]:
        if adapter.digest not in self._host:
            self._host[adapter.digest] = self._read(adapter)
            if len(self._host) > self._host_size:
                self._host.popitem(last=False)
        self._host.move_to_end(adapter.digest)
        return self._host[adapter.digest]

    def _read(self, adapter: Adapter) -> dict[ModuleKey, _HostLora]:
        files = AdapterFiles(Path(adapter.folder))
        if files.digest != adapter.digest:
            raise ValueError("changed on disk while the request waited. Send the request again.")
        factors = files.factors(adapter_targets(self._setup.whole, self._setup.storage))
        weights = {}
        for key, adapters in self._device.items():
            parts = self._parts[key]
            if not any(part.module in factors for part in parts):
                continue
            a = torch.zeros(len(parts), adapter.rank, adapters.a.shape[2], dtype=self._dtype)
            b = a.new_zeros(adapters.b.shape[1], adapter.rank)
            for part, part_a, part_b in zip(parts, a, b.tensor_split(adapters.ends[:-1]), strict=True):
                if stored := factors.get(part.module):  # parts that are stored fused each take a copy of their one A
                    part_a[: len(stored.a)] = torch.tensor(stored.a[:, part.columns])
                    part_b[:, : len(stored.a)] = part.take_rows(torch.tensor(stored.b)).float() * stored.scale
            # All the slots share one product, where an infinity would spoil the other adapters' tokens too.
            if not (a.isfinite().all() and b.isfinite().all()):
                raise ValueError(f"has weights too large for {self._setup.dtype}. Try bfloat16 or float32.")
            weights[key] = _HostLora(a, b)
        return weights

    def _grow(self, lora_rank: int) -> None:
        more, pad = lora_rank - self.lora_rank, torch.nn.functional.pad
        try:
            grown = [
                (pad(old.a.unflatten(1, (-1, self.lora_rank)), (0, 0, 0, more)).flatten(1, 2), pad(old.b, (0, more)))
                for old in self._device.values()
            ]
        except torch.OutOfMemoryError:
            raise ValueError(
                f"needs slots of rank {lora_rank}, and the KV cache has left no room for them. "
                f"Start with max_lora_rank={lora_rank}, which sets the room aside."
            ) from None
        for adapters, (a, b) in zip(self._device.values(), grown, strict=True):
            adapters.a, adapters.b = a, b
        self.lora_rank = lora_rank


def _padded(lora_rank: int) -> int:
    """The kernels need a power of two."""
    return max(MIN_LORA_RANK, 1 << (lora_rank - 1).bit_length())
