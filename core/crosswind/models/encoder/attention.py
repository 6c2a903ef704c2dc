"""Attention of every token to the whole of its own sequence, for a flat batch, in plain PyTorch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Ints
from crosswind.models.types import Upload

SHORTEST_GROUP = 32  # below this length, another call costs more than the padding that it saves


class PaddedGroups:
    """One step's sequences, in groups whose lengths are within a factor of two, each padded to its longest.

    So a layer makes a handful of calls however many sequences there are, and only attention sees any padding.
    """

    def __init__(self, lengths: Ints, upload: Upload, dtype: torch.dtype, bias: Tensor | None) -> None:
        """`bias`, if any, is [heads, queries, keys] for the longest sequence that there can be."""
        starts = lengths.cumsum() - lengths
        size_classes = np.ceil(np.log2(np.maximum(lengths, SHORTEST_GROUP)))
        self._shapes: list[tuple[int, int]] = []
        self._masks: list[Tensor | None] = []
        tokens, are_real = [], []
        for size_class in np.unique(size_classes):
            members = size_classes == size_class
            longest = int(lengths[members].max())
            is_real = np.arange(longest) < lengths[members, None]
            # Padding repeats a token of the same sequence, so that not even a NaN passes from one to another.
            tokens.append((starts[members, None] + np.arange(longest) * is_real).ravel())
            are_real.append(is_real.ravel())
            mask = None if is_real.all() else upload(np.where(is_real, 0, -np.inf).astype(np.float32)).to(dtype)
            self._shapes.append((len(is_real), longest))
            self._masks.append(_joined(mask, None if bias is None else bias[None, :, :longest, :longest]))
        padded = np.concatenate(tokens)
        (places,) = np.concatenate(are_real).nonzero()
        self._to_padded, self._to_flat = upload(padded), upload(places[padded[places].argsort()])

    def attend(self, qkv: Tensor) -> Tensor:
        """From [T, 3, heads, head size] to [T, heads * head size]."""
        groups = qkv.index_select(0, self._to_padded).split([count * longest for count, longest in self._shapes])
        outputs = []
        for group, shape, mask in zip(groups, self._shapes, self._masks, strict=True):
            query, key, value = group.unflatten(0, shape).permute(2, 0, 3, 1, 4)
            output = functional.scaled_dot_product_attention(query, key, value, mask)
            outputs.append(output.transpose(1, 2).reshape(len(group), -1))
        return torch.cat(outputs).index_select(0, self._to_flat)


def _joined(padding: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if padding is None:
        return None if bias is None else bias.contiguous()
    return padding[:, None, None] if bias is None else padding[:, None, None] + bias


def distance_bias(table: Tensor, length: int) -> Tensor:
    """MPNet's [heads, queries, keys], from its table of [32 classes of distance, heads].

    Each direction has 16 classes: one for each distance below 8, and 8 that widen geometrically up to 128.
    """
    offsets = np.arange(length) - np.arange(length)[:, None]
    distances = np.abs(offsets)
    far = np.minimum(8 + (2 * np.log2(np.maximum(distances, 8) / 8)).astype(np.int64), 15)
    classes = np.where(distances < 8, distances, far) + 16 * (offsets > 0)
    return table[torch.from_numpy(classes).to(table.device)].permute(2, 0, 1)
