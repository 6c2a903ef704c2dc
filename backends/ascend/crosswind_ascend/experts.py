"""A mixture of experts as grouped products. The routing stays on the device, so the host never waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch_npu
from torch import Tensor

from crosswind.backend import Experts
from crosswind.runtime import Linear, Packed, Stacked, Weight
from crosswind_ascend.quantised import FusedExperts, in_pieces
from crosswind_ascend.self_check import passes_self_check, random

MAX_UNPACKED = 1 << 26  # packed experts are dequantised this many values at a time


@dataclass
class Groups:
    """Each token has a row for each expert that it chose, and the rows are sorted by expert."""

    chosen: Tensor
    """int32, [tokens, per token]"""
    rows: Tensor
    """int32, [tokens * per token]: the row of each choice."""
    counts: Tensor
    """int64, [experts]: how many rows each has."""

    @cached_property
    def experts(self) -> Tensor:
        """int32: the expert of each row."""
        return torch.empty_like(self.rows).scatter_(0, self.rows.long(), self.chosen.flatten())


def mix(x: Tensor, weights: Tensor, chosen: Tensor, count: int, mlp: Callable[[Tensor, Groups], Tensor]) -> Tensor:
    """For each token, the weighted sum of its experts' outputs. `weights` and `chosen` come from `Ops.route`."""
    chosen = chosen.int()
    sorted_x, rows, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        chosen,
        active_num=chosen.numel(),
        expert_num=count,
        expert_tokens_num_type=1,  # counts, and not their running sum
        expert_tokens_num_flag=True,
        active_expert_range=[0, count],
    )
    outputs = mlp(sorted_x, Groups(chosen, rows, counts))
    return torch_npu.npu_moe_token_unpermute(outputs, rows, probs=weights.to(outputs.dtype))


def grouped_linear(x: Tensor, linear: Linear, groups: Groups) -> Tensor:
    out = grouped_product(x, linear.weight, groups)
    return out if linear.bias is None else out + linear.bias.view(len(groups.counts), -1)[groups.experts]


def grouped_product(x: Tensor, weight: Weight | FusedExperts, groups: Groups) -> Tensor:
    """Each row of `x` times its expert's matrix. `weight` is [experts * outputs, inputs]."""
    if isinstance(weight, FusedExperts):
        return weight(x, groups.counts)
    count = len(groups.counts)
    if isinstance(weight, Packed):
        # With few rows, it is less work to unpack a matrix for each. But a `Stacked` picks its rows on the host.
        if len(x) < count and not isinstance(weight, Stacked):
            outputs = weight.shape[0] // count
            wanted = groups.experts[:, None] * outputs + torch.arange(outputs, device=x.device)
            matrices = _unpacked(weight.rows(wanted.flatten()), x).unflatten(0, (len(x), outputs))
            return (x[:, None] @ matrices.mT)[:, 0]
        weight = _unpacked(weight, x)
    matrices = weight.unflatten(0, (count, -1)).mT
    return torch_npu.npu_grouped_matmul(
        [x], [matrices], group_list=groups.counts, split_item=2, group_type=0, group_list_type=1
    )[0]


def passes_experts_self_check(routing: Experts, dtype: torch.dtype, device: torch.device) -> bool:
    """With the model's routing, and small experts of one matrix each."""
    tokens, size = 5, 64
    weights, chosen = random(tokens, routing.count).sigmoid().topk(routing.per_token)

    def fused(x: Tensor, matrices: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        weight = matrices.flatten(0, 1)
        return mix(x, weights, chosen, routing.count, lambda rows, groups: grouped_product(rows, weight, groups))

    def reference(x: Tensor, matrices: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return torch.einsum("ti,teoi,te->to", x, matrices[chosen], weights)

    inputs = random(tokens, size, dtype=dtype), random(routing.count, size, size, dtype=dtype), weights, chosen
    return passes_self_check("grouped product for experts", fused, reference, inputs, device)


def _unpacked(weight: Weight, like: Tensor) -> Tensor:
    unpacked = like.new_empty(weight.shape)
    for rows, piece in in_pieces(weight, like.dtype, MAX_UNPACKED):
        unpacked[rows] = piece
    return unpacked
