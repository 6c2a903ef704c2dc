"""Adapters that change the embedding or the LM head, as a wrapper in plain PyTorch around any backend's ops."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Layout
from crosswind.models.layers import Linear, Norm
from crosswind.models.ops import Ops
from crosswind.models.types import Upload

MAX_HEAD_ROWS = 64
"""The head is adapted for this many tokens at a time, since no memory is set aside for a second copy of the logits."""


class TableAdapter(NamedTuple):
    """One adapter's change to one table, for this rank's rows of the vocabulary. The LoRA adds `left @ right`."""

    weight: Tensor | None = None
    """[vocabulary, hidden size]. It replaces the model's table."""
    left: Tensor | None = None
    """float32, [vocabulary, LoRA rank], with the adapter's scale folded in."""
    right: Tensor | None = None
    """float32, [LoRA rank, hidden size]."""


class VocabularyOps:
    """The ops for one step. They depend on its host data, so no graph can capture them."""

    def __init__(
        self, ops: Ops, slots: Mapping[int, Mapping[str, TableAdapter]], layout: Layout, upload: Upload
    ) -> None:
        """Each of `slots` has an adapter for the "embedding", for the "head", or for both."""
        self._ops, self._slots, self._layout, self._upload = ops, slots, layout, upload

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        hidden = self._ops.embed(input_ids, embedding)
        self._ops.flush()
        for adapter, tokens in self._adapted_tokens("embedding", slice(None)):
            ids = input_ids[tokens]
            rows = (hidden[tokens] if adapter.weight is None else adapter.weight[ids]).float()
            if adapter.left is not None and adapter.right is not None:
                rows += adapter.left[ids] @ adapter.right
            hidden[tokens] = rows.to(hidden.dtype)
        return hidden

    def head(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        logits = self._ops.head(hidden, norm, head)
        if adapted := self._adapted_tokens("head", self._layout.lm_head_indices):
            normed = self._ops.norm(hidden, norm)
            self._ops.flush()
            for adapter, all_tokens in adapted:
                for tokens in all_tokens.split(MAX_HEAD_ROWS):
                    x, weight = normed[tokens], adapter.weight
                    rows = (logits[tokens] if weight is None else functional.linear(x.to(weight.dtype), weight)).float()
                    if adapter.left is not None and adapter.right is not None:
                        rows += x.float() @ adapter.right.T @ adapter.left.T
                    logits[tokens] = rows.to(logits.dtype)
        return logits

    def _adapted_tokens(self, table: str, among: slice | NDArray[Any]) -> list[tuple[TableAdapter, Tensor]]:
        """Each adapter that changes the table, and the indices of its tokens."""
        assert self._layout.adapter_slots is not None
        token_slots = self._layout.adapter_slots[among]
        return [
            (tables[table], self._upload(indices))
            for slot, tables in self._slots.items()
            if table in tables and len(indices := np.flatnonzero(token_slots == slot))
        ]
