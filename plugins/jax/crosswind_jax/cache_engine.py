"""The KV cache and the recurrent state as JAX arrays, and their swap space in numpy."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crosswind.backend import BlockPairs, CacheEngine, GatedDeltaSpec, Setup, Step
from crosswind_jax.padded import Padded, download, upload

Shapes = Sequence[tuple[int, ...]]


class JaxCacheEngine(CacheEngine):
    """`kv_cache` has a list of two arrays for each layer.

    For attention they are the keys and the values, each [blocks, block size, KV heads, head size]. They hold the
    numbers' bits as integers: on a CPU, XLA would widen a whole 16-bit float array to write one row.

    For a delta net they are the convolution's last inputs, [slots, width - 1, channels], and the delta rule's matrices,
    [slots, value heads, key size, value size], both float32.
    """

    def __init__(self, setup: Setup, device: Any) -> None:
        self.blocks = Pool(np.dtype(f"uint{8 * jnp.dtype(setup.dtype).itemsize}"), device)
        self.states = Pool(np.dtype(np.float32), device)
        self.kv_cache = []
        for layer in setup.spec.layers:
            if isinstance(mixer := layer.mixer, GatedDeltaSpec):
                history = (mixer.conv_width - 1, mixer.conv_channels)
                arrays = self.states.add_layer([history, (mixer.value_heads, mixer.key_size, mixer.value_size)])
            else:
                arrays = self.blocks.add_layer([(setup.block_size, mixer.num_kv_heads, mixer.head_size)] * 2)
            self.kv_cache.append(arrays)
        self.bytes_per_block, self.bytes_per_state = self.blocks.bytes_per_entry, self.states.bytes_per_entry

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self.blocks.allocate(num_blocks, num_host_blocks)

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        self.states.allocate(num_slots, num_host_slots)

    def copy(self, pairs: BlockPairs) -> None:
        self.blocks.copy(pairs)

    def swap_out(self, pairs: BlockPairs) -> None:
        self.blocks.swap_out(pairs)

    def swap_in(self, pairs: BlockPairs) -> None:
        self.blocks.swap_in(pairs)

    def move_blocks(self, step: Step) -> None:
        super().move_blocks(step)
        for move, pairs in (
            (self.states.swap_out, step.state_swap_out),
            (self.states.swap_in, step.state_swap_in),
            (self.states.copy, step.state_snapshots),
            (self.states.copy, step.state_copies),
        ):
            if pairs:
                move(pairs)


class Pool:
    """Numbered entries, which are blocks or slots of state. An entry is one row in each array of each layer."""

    def __init__(self, dtype: np.dtype[Any], device: Any) -> None:
        self.dtype, self.device = dtype, device
        self.shapes: list[Shapes] = []
        self.layers: list[list[Array]] = []

    def add_layer(self, shapes: Shapes) -> list[Array]:
        """Returns the list that will hold the layer's arrays. JAX's arrays never change, so a write replaces them."""
        self.shapes.append(shapes)
        self.layers.append([])
        return self.layers[-1]

    @property
    def bytes_per_entry(self) -> int:
        return sum(math.prod(shape) for shapes in self.shapes for shape in shapes) * self.dtype.itemsize

    def allocate(self, count: int, host_count: int) -> None:
        for layer in self.layers:
            layer.clear()
        for layer, shapes in zip(self.layers, self.shapes, strict=True):
            layer += [jnp.zeros((count, *shape), self.dtype, device=self.device) for shape in shapes]
        self.host_layers = [[np.empty((host_count, *shape), self.dtype) for shape in shapes] for shapes in self.shapes]

    def copy(self, pairs: BlockPairs) -> None:
        sources, destinations = (upload(entries, self.device) for entries in np.array(pairs).T)
        for layer in self.layers:
            layer[:] = [_scatter(array, destinations, _gather(array, sources.data)) for array in layer]

    def swap_out(self, pairs: BlockPairs) -> None:
        sources, destinations = np.array(pairs).T
        entries = upload(sources, self.device)
        for layer, host_layer in zip(self.layers, self.host_layers, strict=True):
            for array, host in zip(layer, host_layer, strict=True):
                host[destinations] = download(Padded(_gather(array, entries.data), entries.length))

    def swap_in(self, pairs: BlockPairs) -> None:
        sources, destinations = np.array(pairs).T
        entries = upload(destinations, self.device)
        for layer, host_layer in zip(self.layers, self.host_layers, strict=True):
            contents = [upload(host[sources], self.device).data for host in host_layer]
            layer[:] = [_scatter(array, entries, new) for array, new in zip(layer, contents, strict=True)]


@jax.jit
def _gather(array: Array, entries: Array) -> Array:
    return array[entries]


@partial(jax.jit, donate_argnums=0)
def _scatter(array: Array, entries: Padded, contents: Array) -> Array:
    return array.at[entries.targets()].set(contents, mode="drop")
