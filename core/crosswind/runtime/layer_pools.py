"""The caches that some layers keep beside the KV cache: recurrent states, and an indexer's keys."""

import math
from collections import defaultdict

import torch

from crosswind.backend import BlockPairs, GatedDeltaSpec, Setup, Step
from crosswind.models.blocks import ngrams
from crosswind.models.blocks.gated_delta import GatedDeltaBlock
from crosswind.runtime.cache_engine import TorchCacheEngine
from crosswind.runtime.device import TorchDevice

Shapes = tuple[tuple[int, ...], ...]


class LayerPool(TorchCacheEngine):
    """For each of some layers, tensors of [blocks, *shape]. A block is contiguous, but may lie apart from the next."""

    def __init__(
        self, setup: Setup, device: TorchDevice, layers: list[int], shapes: Shapes, dtype: torch.dtype
    ) -> None:
        self.layers, self._shapes = layers, shapes
        super().__init__(setup, device)
        self.dtype, self._leading = dtype, (len(layers), 1)
        self.bytes_per_block = len(layers) * self.block_shape()[0] * self.dtype.itemsize
        self.allocate(1, 0)

    def block_shape(self) -> tuple[int, ...]:
        return (sum(map(math.prod, self._shapes)),)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        super().allocate(num_blocks, num_host_blocks)
        parts = (slots.split(list(map(math.prod, self._shapes)), dim=1) for (slots,) in self.blocks)
        self.kv_cache = [
            tuple(part.unflatten(1, shape) for part, shape in zip(pair, self._shapes, strict=True)) for pair in parts
        ]


class StateCacheEngine(LayerPool):
    """A block is one request's recurrent state, in float32.

    A delta net's entry is the convolution's last inputs, [slots, width - 1, channels], and the delta rule's matrices,
    [slots, value heads, key size, value size]. Those of the layer's n-gram embeddings follow.
    """

    def copy(self, pairs: BlockPairs) -> None:
        """A state is megabytes long, so it is copied directly, and not gathered first."""
        for source, destination in pairs:
            self.blocks[:, :, destination].copy_(self.blocks[:, :, source])

    def move_blocks(self, step: Step) -> None:
        for move, pairs in (
            (self.swap_out, step.state_swap_out),
            (self.swap_in, step.state_swap_in),
            (self.copy, step.state_snapshots),
            (self.copy, step.state_copies),
        ):
            if pairs:
                move(pairs)


def state_pools(setup: Setup, device: TorchDevice) -> list[StateCacheEngine]:
    delta_nets: dict[Shapes, list[int]] = defaultdict(list)
    ngram_layers: dict[Shapes, list[int]] = defaultdict(list)
    for number in setup.layer_range:
        layer = setup.spec.layers[number]
        if isinstance(layer.mixer, GatedDeltaSpec):
            delta_nets[GatedDeltaBlock(layer.mixer).cache_shapes].append(number)
        if layer.ngrams:
            ngram_layers[ngrams.cache_shapes(setup.spec, layer.ngrams)].append(number)
    if len(delta_nets) > 1:
        raise ValueError("All the recurrent layers of a model must have the same sizes.")
    kinds = (*delta_nets.items(), *ngram_layers.items())
    return [StateCacheEngine(setup, device, layers, shapes, torch.float32) for shapes, layers in kinds]


def index_pools(setup: Setup, device: TorchDevice) -> list[LayerPool]:
    """An indexer's keys are the third tensor of its layer's entry, [blocks, rows, size], and are never FP8.

    A block has a row for each group of tokens. If the groups are larger than 1, a row for each token's key follows.
    """
    kinds: dict[Shapes, list[int]] = defaultdict(list)
    for number in setup.layer_range:
        if (spec := setup.spec.layers[number].mixer.indexer) and not spec.shared:
            if setup.block_size % spec.group:
                raise ValueError(f"This model needs a block_size that is a multiple of {spec.group}.")
            rows = setup.block_size // spec.group + setup.block_size * (spec.group > 1)
            kinds[((rows, spec.head_size),)].append(number)
    return [LayerPool(setup, device, layers, shapes, getattr(torch, setup.dtype)) for shapes, layers in kinds.items()]
