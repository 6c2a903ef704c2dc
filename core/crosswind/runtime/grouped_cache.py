"""Caches that consist of several: that of a model with several cache groups, and that of one with a draft head."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from crosswind.backend import BlockPairs, CacheEngine, CacheGroup, Feature, Setup, Step
from crosswind.backend.cache_groups import cache_owner
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.layer_pools import index_pools, state_pools

CacheFactory = Callable[[Setup, TorchDevice], CacheEngine]


def make_cache(setup: Setup, device: TorchDevice, make: CacheFactory) -> CacheEngine:
    """`make` gives the backend's own cache engine, which need know only models whose layers have equal caches."""
    is_plain = _layers_per_block(setup) == setup.spec.num_layers and Feature.CACHE_GROUPS not in setup.spec.features
    if is_plain and setup.stages == 1 and Feature.SPARSE_ATTENTION not in setup.spec.features:
        return make(setup, device)
    return GroupedCacheEngine(setup, device, make)


class CombinedCacheEngine(CacheEngine):
    """A block id means the same tokens in all its parts, so each part makes every move."""

    _parts: Sequence[CacheEngine]

    def copy(self, pairs: BlockPairs) -> None:
        self.move_blocks(Step(copies=pairs))

    def swap_out(self, pairs: BlockPairs) -> None:
        self.move_blocks(Step(swap_out=pairs))

    def swap_in(self, pairs: BlockPairs) -> None:
        self.move_blocks(Step(swap_in=pairs))

    def move_blocks(self, step: Step) -> None:
        for part in self._parts:
            part.move_blocks(step)


class GroupedCacheEngine(CombinedCacheEngine):
    """The backend's engine holds the blocks, as if for a model with fewer layers. `kv_cache` has views of its tensors.

    Layer i of every group uses the same tensors, at different block ids. A stage has only its own layers' caches.
    """

    def __init__(self, setup: Setup, device: TorchDevice, make: CacheFactory) -> None:
        self._setup = setup
        self._paged = [group for group in _own_groups(setup) if group.kind == "paged"]
        paged = (group for group in setup.cache_groups if group.kind == "paged" and group.layers)
        widest = [setup.whole.layers[group.layers[0]] for group in paged if group.stride == 1]
        layers_per_block = _layers_per_block(setup)
        self._blocks = make(replace(setup, whole=setup.whole.with_layers(widest[:1] * layers_per_block)), device)
        self.bytes_per_block = self._blocks.bytes_per_block
        self._shapes: dict[CacheGroup, list[torch.Size]] = {}
        for group in self._paged:  # only the backend's engine knows the shape of a block
            layer = setup.whole.layers[group.layers[0]]
            sample = make(replace(setup, whole=setup.whole.with_layers([layer])), device)
            sample.allocate(1, 0)
            self._shapes[group] = [tensor.shape[1:] for tensor in sample.kv_cache[0]]
            if sample.bytes_per_block * group.stride * layers_per_block != self.bytes_per_block:
                raise ValueError("This backend pads the model's heads so that its layers cannot share one KV cache.")
        self._index_keys, self._states = index_pools(setup, device), state_pools(setup, device)
        self._parts = self._blocks, *self._index_keys, *self._states
        self.bytes_per_block += sum(pool.bytes_per_block for pool in self._index_keys)
        self.bytes_per_state = sum(pool.bytes_per_block for pool in self._states)
        self.kv_cache = []

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self.kv_cache = []  # the views would keep the old tensors alive beside the new ones
        for blocks in (self._blocks, *self._index_keys):
            blocks.allocate(num_blocks, num_host_blocks)
        entries: dict[int, Any] = defaultdict(tuple)
        first = 0
        for group in self._paged:
            for index, number in enumerate(group.layers):
                # A narrower layer takes every `stride`-th block of a view that starts at its own offset.
                tensors, offset = self._blocks.kv_cache[first + index // group.stride], index % group.stride
                shaped = zip(tensors, self._shapes[group], strict=True)
                entries[number] = tuple(tensor.view(-1, *shape)[offset:] for tensor, shape in shaped)
            first += 0 if self._setup.split_cache else _num_tensors(group)
        for pool in (*self._index_keys, *self._states):
            for number, entry in zip(pool.layers, pool.kv_cache, strict=True):
                entries[number] += entry
        self.kv_cache = [entries[cache_owner(self._setup.spec, number)] for number in self._setup.layer_range]

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        for pool in self._states:
            self.kv_cache = []
            pool.allocate(num_slots, num_host_slots)


class CacheWithHead(CombinedCacheEngine):
    """The model's cache, and the head's beside it."""

    def __init__(self, target: CacheEngine, head: CacheEngine) -> None:
        self._parts = self._target, self._head = target, head
        self.bytes_per_block = target.bytes_per_block + head.bytes_per_block
        self.bytes_per_state = target.bytes_per_state
        self.kv_cache = []

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self.kv_cache = []  # it would keep the old tensors alive beside the new ones
        self._head.allocate(num_blocks, num_host_blocks)
        self._target.allocate(num_blocks, num_host_blocks)
        self.kv_cache = self._target.kv_cache

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        self.kv_cache = []
        self._target.allocate_states(num_slots, num_host_slots)


def _own_groups(setup: Setup) -> list[CacheGroup]:
    """The groups that this stage has layers of, with only those layers."""
    own = (tuple(number for number in group.layers if number in setup.layer_range) for group in setup.cache_groups)
    return [replace(group, layers=layers) for group, layers in zip(setup.cache_groups, own, strict=True) if layers]


def _num_tensors(group: CacheGroup) -> int:
    return -(-len(group.layers) // group.stride)


def _layers_per_block(setup: Setup) -> int:
    """How many layers of the widest kind fit in one block. A stage with only recurrent layers has room for one."""
    counts = [_num_tensors(group) for group in _own_groups(setup) if group.kind == "paged"] or [int(setup.stages > 1)]
    return max(counts) if setup.split_cache else sum(counts)
