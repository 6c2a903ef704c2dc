"""Tensor parallelism, as a wrapper around any backend's ops. Each rank holds a share of each large matrix."""

from typing import Any, cast

import torch
from torch import Tensor, distributed

from crosswind.backend import Batch, Setup
from crosswind.models.layers import Layer, Linear, Norm
from crosswind.models.ops import Ops
from crosswind.models.process_groups import tensor_parallel_group

_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor  # its older name

LOCAL_OPS = frozenset(
    {"pack", "write_rows", "flush", "scale", "add_positions", "attend", "add_norm", "mlp_input", "soft_cap"}
    | {"attend_latent", "gated_delta", "zeros_like", "add_layer_input", "route", "mean_over_ranks"}
    | {"linear", "expert_linear", "product", "norm", "rotate", "activate", "copy_rows"}
    | {"attend_within_images", "rotate_patches"}
    | {"choose_keys", "mix_streams", "earlier_rows"}
)
"""The ops whose results need no sum over the ranks. Every other op needs a method below that adds its collective."""


def shard(ops: Ops, setup: Setup) -> Ops:
    """The ops that the decoder should call: with one rank, `ops` itself."""
    return ops if setup.ranks == 1 else cast(Ops, ShardedOps(ops, setup))


class ShardedOps:
    """Every rank keeps the same residual stream. Nothing here waits for the device, so a graph can capture it."""

    def __init__(self, ops: Ops, setup: Setup) -> None:
        self._ops = ops
        self._rank, self._ranks = setup.rank, setup.ranks
        self._group = tensor_parallel_group(setup.ranks)
        self._vocab_size = setup.spec.vocab_size
        self._vocab_rows = -(-self._vocab_size // setup.ranks)

    def __getattr__(self, name: str) -> Any:
        if callable(vars(Ops).get(name)) and name not in LOCAL_OPS:
            raise NotImplementedError(f"The op {name} has no form for tensor parallelism.")
        return getattr(self._ops, name)

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        offsets = self._from_first_rank(input_ids) - self._rank * self._vocab_rows
        rows = offsets.clamp(0, self._vocab_rows - 1)
        hidden = self._ops.embed(rows, embedding)
        self._ops.flush()
        return self._sum(hidden.masked_fill_((rows != offsets).unsqueeze(1), 0))

    def layer_inputs(
        self, input_ids: Tensor, hidden: Tensor, modules: dict[str, Any], adapter_slots: Tensor | None
    ) -> Tensor:
        return self._ops.layer_inputs(self._from_first_rank(input_ids), hidden, modules, adapter_slots)

    def embed_ngrams(self, input_ids: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        part = self._ops.embed_ngrams(self._from_first_rank(input_ids), layer, layer_cache, batch)
        parts = part.new_zeros((*part.shape[:2], self._ranks, part.shape[2]))
        parts[:, :, self._rank] = part
        return self._sum(parts).flatten(2)

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        return self._sum(self._ops.add_linear(self._on_first_rank(hidden), x, linear, adapter_slots))

    def project(self, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        return self._sum(self._ops.project(x, linear, adapter_slots))

    def add_experts(self, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        return self._sum(self._ops.add_experts(self._on_first_rank(residual), hidden, layer))

    def add_all_experts(self, residual: Tensor, hidden: Tensor, layer: Layer, adapter_slots: Tensor | None) -> Tensor:
        return self._sum(self._ops.add_all_experts(self._on_first_rank(residual), hidden, layer, adapter_slots))

    def all_experts(self, hidden: Tensor, layer: Layer, adapter_slots: Tensor | None) -> Tensor:
        return self._sum(self._ops.all_experts(hidden, layer, adapter_slots))

    def head(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        part = self._ops.head(hidden, norm, head)
        self._ops.flush()
        rows, width = part.shape
        parts = part.new_empty((self._ranks * rows, width))
        if rows:
            _all_gather(parts, part.contiguous(), self._group)
        logits = parts.view(self._ranks, rows, width).transpose(0, 1).flatten(1)
        return logits[:, : self._vocab_size].contiguous()

    def _from_first_rank(self, input_ids: Tensor) -> Tensor:
        """Every rank uses rank 0's sampled tokens. So the others need no masks, and cannot diverge by rounding."""
        shared = input_ids.clone()
        distributed.broadcast(shared, group=self._group, group_src=0)
        return shared

    def _on_first_rank(self, residual: Tensor) -> Tensor:
        """The ranks' results are summed, so the residual enters on one of them."""
        return residual if self._rank == 0 else torch.zeros_like(residual)

    def _sum(self, part: Tensor) -> Tensor:
        self._ops.flush()
        if len(part):
            distributed.all_reduce(part, group=self._group)
        return part
