"""This backend's kind of tensor. XLA compiles once for each shape, so lengths round up to a few buckets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

NOWHERE = np.iinfo(np.int32).max
"""An index past any array's end. A write to it is dropped."""


class Padded(NamedTuple):
    """An array whose first `length` rows count. Under `jit` the length is a value, and no part of the shape."""

    data: jax.Array
    length: int

    def targets(self) -> jax.Array:
        """These indices, for writing: the padding points nowhere."""
        return jnp.where(jnp.arange(len(self.data)) < self.length, self.data, NOWHERE)


def bucket(length: int) -> int:
    """1, 4, 16, 64, and then each power of two."""
    return next((size for size in (1, 4, 16, 64) if length <= size), 1 << (length - 1).bit_length())


def pad(array: NDArray[Any], rows: int | None = None) -> NDArray[Any]:
    """With zeros, to `rows` or else to the array's bucket. Always a copy: JAX may read it after the call returns."""
    padded = np.zeros((rows or bucket(len(array)), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def upload(array: NDArray[Any], device: Any) -> Padded:
    return Padded(jax.device_put(pad(array), device), len(array))


def download(array: Padded) -> NDArray[Any]:
    return np.asarray(array.data)[: array.length]
