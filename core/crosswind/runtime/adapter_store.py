"""LoRA weights on the device, in slots, and behind them a cache on the host."""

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

SMALLEST_RANK = 8
FIRST_RANK = 16  # when the adapters are to decide

Place = tuple[int, str]
"""A layer's number, and the name of one of its linears."""


class _Prepared(NamedTuple):
    """One linear's share of an adapter: cut for this rank of the model, and in its dtype."""

    a: Tensor
    """[parts, rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""


class AdapterStore:
    """Gives the layers their `Adapters`, and fills the slots that the engine names."""

    def __init__(self, setup: Setup, device: torch.device, layers: Sequence[Layer]) -> None:
        config = setup.config
        self.rank = _padded(config.max_lora_rank or FIRST_RANK)
        """What a slot has room for. When it grows, every A and B is a new tensor."""
        self._setup = setup
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        self._host_size = config.max_cpu_loras or config.max_loras
        self._host: OrderedDict[bytes, dict[Place, _Prepared]] = OrderedDict()  # least recently loaded first
        self._device: dict[Place, Adapters] = {}
        self._parts: dict[Place, list[Part]] = {}
        for module in decoder_modules(setup.whole):
            if module.takes_lora and module.layer is not None:
                place = module.layer, module.name
                parts = self._parts[place] = parts_of(
                    module, setup.storage.modules[module.name], setup.rank, setup.ranks
                )
                ends = tuple(accumulate(part.height for part in parts))
                a = torch.zeros(
                    config.max_loras, len(parts) * self.rank, parts[0].width, dtype=self._dtype, device=device
                )
                b = a.new_zeros(config.max_loras, ends[-1], self.rank)
                self._device[place] = getattr(layers[module.layer], module.name).adapters = Adapters(a, b, ends)

    @property
    def nbytes(self) -> int:
        return sum(adapters.a.nbytes + adapters.b.nbytes for adapters in self._device.values())

    @torch.inference_mode()
    def load(self, slot: int, adapter: Adapter) -> None:
        """After a `ValueError`, every slot is as it was."""
        try:
            prepared = self._fetch(adapter)
            if adapter.rank > self.rank:
                self._grow(_padded(adapter.rank))
        except ValueError as error:
            raise ValueError(f"The adapter {adapter.name!r} in {adapter.folder} {error}") from None
        for place, adapters in self._device.items():
            a, b = adapters.a[slot].zero_(), adapters.b[slot].zero_()
            if share := prepared.get(place):
                a.unflatten(0, (-1, self.rank))[:, : adapter.rank] = share.a
                b[:, : adapter.rank] = share.b

    def _fetch(self, adapter: Adapter) -> dict[Place, _Prepared]:
        if adapter.digest not in self._host:
            self._host[adapter.digest] = self._read(adapter)
            if len(self._host) > self._host_size:
                self._host.popitem(last=False)
        self._host.move_to_end(adapter.digest)
        return self._host[adapter.digest]

    def _read(self, adapter: Adapter) -> dict[Place, _Prepared]:
        files = AdapterFiles(Path(adapter.folder))
        if files.digest != adapter.digest:
            raise ValueError("changed on disk while the request waited. Send the request again.")
        factors = files.factors(adapter_targets(self._setup.whole, self._setup.storage))
        prepared = {}
        for place, adapters in self._device.items():
            parts = self._parts[place]
            if not any(part.module in factors for part in parts):
                continue
            a = torch.zeros(len(parts), adapter.rank, adapters.a.shape[2], dtype=self._dtype)
            b = a.new_zeros(adapters.b.shape[1], adapter.rank)
            for part, part_a, part_b in zip(parts, a, b.tensor_split(adapters.ends[:-1]), strict=True):
                if stored := factors.get(part.module):  # parts that are stored fused each take a copy of their one A
                    part_a[: len(stored.a)] = torch.tensor(stored.a[:, part.columns])
                    part_b[:, : len(stored.a)] = part.take_rows(torch.tensor(stored.b)).float() * stored.scale
            # All the slots meet in one product, where an infinity would spoil the other adapters' tokens too.
            if not (a.isfinite().all() and b.isfinite().all()):
                raise ValueError(f"has weights too large for {self._setup.dtype}. Try bfloat16 or float32.")
            prepared[place] = _Prepared(a, b)
        return prepared

    def _grow(self, rank: int) -> None:
        more, pad = rank - self.rank, torch.nn.functional.pad
        try:
            grown = [
                (pad(old.a.unflatten(1, (-1, self.rank)), (0, 0, 0, more)).flatten(1, 2), pad(old.b, (0, more)))
                for old in self._device.values()
            ]
        except torch.OutOfMemoryError:
            raise ValueError(
                f"needs slots of rank {rank}, and the KV cache has left no room for them. "
                f"Start with max_lora_rank={rank}, which sets the room aside."
            ) from None
        for adapters, (a, b) in zip(self._device.values(), grown, strict=True):
            adapters.a, adapters.b = a, b
        self.rank = rank


def _padded(rank: int) -> int:
    """Kernels want a power of two."""
    return max(SMALLEST_RANK, 1 << (rank - 1).bit_length())
