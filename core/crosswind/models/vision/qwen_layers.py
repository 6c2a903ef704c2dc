"""Faster forms of three layers in Qwen's towers. They keep transformers' weights, under the same names.

Without flash-attn, transformers' attention waits for the device in every layer, makes one call for each image or
window, and rotates in float32. Its patch embedding is a 3D convolution, which some versions of torch run very slowly.
And cuBLAS can apply the MLP's GELU as it writes the product, which saves a pass over the largest activation.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakTensorKeyDictionary

from crosswind.models.ops import Ops
from crosswind.models.types import Upload

TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new")
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
CUDNN_MIN_LENGTH = 2048  # patches. A shorter image alone does not fill the GPU
CUDNN_AFTER_SCORES = 5e9
"""cuDNN takes some 100 ms to plan each shape. That pays once a length has had this many scores in each head."""


def replace_slow_layers(visual: Any, ops: Ops, upload: Upload) -> None:
    segments = _Segments(upload)
    visual.patch_embed = _PatchEmbedding(visual.patch_embed.proj)
    for block in visual.blocks:
        block.attn = _Attention(block.attn, ops, segments)
        if ops.device.type == "cuda" and hasattr(block.mlp, "linear_fc1") and visual.config.hidden_act in TANH_GELUS:
            block.mlp = _GeluMlp(block.mlp)


class _PatchEmbedding(nn.Module):
    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, patches: Tensor) -> Tensor:
        return functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class _GeluMlp(nn.Module):
    """Only for a GPU, where this op computes GELU's tanh form."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = original.linear_fc1, original.linear_fc2

    def forward(self, hidden: Tensor) -> Tensor:
        first = self.linear_fc1
        return self.linear_fc2(torch._addmm_activation(first.bias, hidden, first.weight.T, use_gelu=True))


class _Group(NamedTuple):
    """All the images or windows of one length."""

    length: int
    patches: slice | Tensor


class _Segments:
    """Reads a batch's boundaries from the device once for all layers, and chooses the attention kernel."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._groups = WeakTensorKeyDictionary()
        self._scores: Counter[int] = Counter()

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From three of [segments, length, heads, head size] to [patches, heads, head size]."""
        count, length = query.shape[:2]
        self._scores[length] += count * length**2
        if not (query.is_cuda and length >= CUDNN_MIN_LENGTH and self._scores[length] > CUDNN_AFTER_SCORES):
            return _attend(query, key, value)
        with sdpa_kernel(CUDNN_FIRST, set_priority=True):  # one image a call, so that one plan serves every batch
            return torch.cat(list(map(_attend, query.split(1), key.split(1), value.split(1))))

    def groups(self, boundaries: Tensor) -> list[_Group]:
        if boundaries not in self._groups:
            edges, groups = np.array(boundaries.tolist()), []
            for length in np.unique(np.diff(edges)).tolist():
                patches = (edges[:-1][np.diff(edges) == length, None] + np.arange(length)).ravel()
                first, end = int(patches[0]), int(patches[-1]) + 1
                is_contiguous = end - first == len(patches)
                groups.append(_Group(length, slice(first, end) if is_contiguous else self._upload(patches)))
            self._groups[boundaries] = groups
        return self._groups[boundaries]


class _Attention(nn.Module):
    def __init__(self, original: Any, ops: Ops, segments: _Segments) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads = original.qkv, original.proj, original.num_heads
        self.ops, self.segments = ops, segments

    def forward(
        self, hidden: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        qkv, count = self.qkv(hidden).unflatten(1, (3 * self.num_heads, -1)), self.num_heads
        rotated = self.ops.rotate_patches(qkv[:, : 2 * count], *position_embeddings)
        parts = rotated[:, :count], rotated[:, count:], qkv[:, 2 * count :]

        def attend(group: _Group) -> Tensor:
            query, key, value = (each[group.patches].unflatten(0, (-1, group.length)) for each in parts)
            return self.segments.attend(query, key, value).flatten(1)

        if len(groups := self.segments.groups(cu_seqlens)) == 1:
            return self.proj(attend(groups[0]))
        output = hidden.new_empty(hidden.shape)
        for group in groups:
            output[group.patches] = attend(group)
        return self.proj(output)


def _attend(*query_key_value: Tensor) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in query_key_value)
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(0, 1)
