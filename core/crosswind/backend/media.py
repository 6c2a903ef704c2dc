"""Parts of a prompt that are not text: images, and embeddings that the user gives. All of it is plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Vision:
    """What the engine and the decoder must know about a model's vision tower."""

    max_tokens: int
    """About the most embeddings that one item has. Memory is reserved for an item of this size."""
    mrope_axes: tuple[int, ...] = ()
    """With M-RoPE, the axis of an image that each of RoPE's frequencies follows: 0 is time, 1 rows, and 2 columns."""
    bidirectional_layers: frozenset[int] = frozenset()
    """In these layers, the tokens of an image also attend to its later tokens."""
    deepstack_layers: int = 0
    """The tower gives further features for each image token, which are added after this many of the first layers."""
    pad_token_id: int = 0
    """An image's tokens take this token's per-layer embeddings, if the model has them."""


@dataclass(frozen=True, eq=False, slots=True)
class MediaItem:
    """A span of a prompt whose token embeddings are replaced. It is one image, one tile of one, or given embeddings."""

    start: int
    length: int
    digest: bytes
    """Of `arrays`. The token ids under different images are equal, so the prefix cache tells them apart by this."""
    arrays: Arrays
    """The tower's input, or `embeddings`. Empty in an `Admission` if the whole span is already computed."""
    offsets: NDArray[np.int64] | None = None
    """Which tokens of the span are replaced, ascending. None if all are."""
    grid: tuple[int, int] | None = None
    """With M-RoPE, the rows and columns that the span's tokens form."""
    bidirectional: bool = False
    """Attention among its tokens is bidirectional, so no chunk of the prompt ends inside it."""

    @classmethod
    def from_embeddings(cls, start: int, embeddings: ArrayLike) -> "MediaItem":
        """`embeddings` is [tokens, hidden size], and is copied."""
        arrays = {"embeddings": np.array(embeddings, np.float32, order="C")}
        return cls(start, len(arrays["embeddings"]), digest_of(arrays), arrays)

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def num_embeddings(self) -> int:
        return self.length if self.offsets is None else len(self.offsets)


class MediaChunk(NamedTuple):
    """The part of an item that one step computes."""

    item: MediaItem
    embeddings: slice
    """Which of the item's embeddings."""
    sequence: int
    tokens: NDArray[np.int64]
    """Where each of those goes, as indices into the batch's tokens."""


def digest_of(arrays: Arrays) -> bytes:
    digest = sha256()
    for name, array in sorted(arrays.items()):
        digest.update(ascii((name, array.dtype.str, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
