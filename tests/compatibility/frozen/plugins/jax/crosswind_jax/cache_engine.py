"""The KV cache as JAX arrays, and its swap space in numpy."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crosswind.backend import BlockPairs, CacheEngine, Setup
from crosswind_jax.padded import Padded, download, upload


class JaxCacheEngine(CacheEngine):
    """`kv_cache` is a list [keys, values] for each layer, each [blocks, block size, KV heads, head size].

    They hold the numbers' bits as integers: on a CPU, XLA would widen a whole 16-bit float array to write one row.
    """

    def __init__(self, setup: Setup, device: Any) -> None:
        self.device = device
        self.num_layers = setup.spec.num_layers
        self.block_shape = (setup.block_size, setup.spec.num_kv_heads, setup.spec.head_size)
        self.bits = np.dtype(f"uint{8 * jnp.dtype(setup.dtype).itemsize}")
        self.bytes_per_block = self.num_layers * 2 * math.prod(self.block_shape) * self.bits.itemsize

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self.kv_cache = []
        for _ in range(self.num_layers):
            self.kv_cache.append(
                [jnp.zeros((num_blocks, *self.block_shape), self.bits, device=self.device) for _ in "kv"]
            )
        self.host_blocks = np.empty((self.num_layers, 2, num_host_blocks, *self.block_shape), self.bits)

    def copy(self, pairs: BlockPairs) -> None:
        sources, destinations = (upload(blocks, self.device) for blocks in np.array(pairs).T)
        for layer in self.kv_cache:
            layer[:] = [_scatter(array, destinations, _gather(array, sources.data)) for array in layer]

    def swap_out(self, pairs: BlockPairs) -> None:
        sources, destinations = np.array(pairs).T
        blocks = upload(sources, self.device)
        for layer, host_layer in zip(self.kv_cache, self.host_blocks, strict=True):
            for array, host in zip(layer, host_layer, strict=True):
                host[destinations] = download(Padded(_gather(array, blocks.data), blocks.length))

    def swap_in(self, pairs: BlockPairs) -> None:
        sources, destinations = np.array(pairs).T
        blocks = upload(destinations, self.device)
        for layer, host_layer in zip(self.kv_cache, self.host_blocks, strict=True):
            contents = [upload(host[sources], self.device).data for host in host_layer]
            layer[:] = [_scatter(array, blocks, new) for array, new in zip(layer, contents, strict=True)]


@jax.jit
def _gather(array: Array, blocks: Array) -> Array:
    return array[blocks]


@partial(jax.jit, donate_argnums=0)
def _scatter(array: Array, blocks: Padded, contents: Array) -> Array:
    return array.at[blocks.targets()].set(contents, mode="drop")
