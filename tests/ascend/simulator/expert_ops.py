"""Huawei's ops for a mixture of experts, in the manner of fused_ops.py."""

import torch

from tests.ascend.simulator import quantised_ops
from tests.ascend.simulator.fused_ops import FLOATS, require


def moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    active_expert_range=(),
):
    require(x.ndim == 2 and x.dtype in FLOATS and x.numel(), "x must be [T, H] floats, and not empty")
    require(expert_idx.dtype == torch.int32 and expert_idx.shape[:-1] == x.shape[:1], "experts must be [T, k] int32")
    require(expert_idx.min() >= 0 and expert_idx.max() < expert_num <= 10240, "experts must lie in [0, expert_num)")
    require(active_num == expert_idx.numel() and active_expert_range == [0, expert_num], "no row may be dropped")
    require(expert_tokens_num_flag and expert_tokens_num_type in (0, 1), "without the flag, no counts are written")
    order = expert_idx.flatten().argsort(stable=True)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    return [
        x[order // expert_idx.shape[1]],
        order.argsort().int(),
        counts if expert_tokens_num_type else counts.cumsum(0),
    ]


def grouped_matmul(
    x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0, output_dtype=None, **operands
):
    require(len(x) == len(weight) == 1 and split_item in (2, 3), "one x and one weight give one result")
    (x,), (weight,) = x, weight
    require(group_type == 0 and group_list_type == 1, "the groups must be counts of rows")
    require(x.ndim == 2 and weight.ndim == 3 and x.shape[1] == weight.shape[1], "x is [M, K], the weight [E, K, N]")
    require(x.is_contiguous() and (weight.is_contiguous() or weight.mT.is_contiguous()), "inputs must be contiguous")
    require(max(weight.shape[1:]) < 65536, "K and N must be below 65536")
    require(group_list.dtype == torch.int64 and group_list.shape == weight.shape[:1], "the counts must be [E] int64")
    require(2 <= len(group_list) <= 1024, "there must be 2 to 1024 groups")
    require(group_list.min() >= 0 and group_list.sum() == len(x), "the counts must add up to M")
    if not weight.is_floating_point():
        return [quantised_ops.grouped_product(x, weight, group_list.tolist(), output_dtype, operands)]
    require(x.dtype in FLOATS and weight.dtype == x.dtype and not operands, "x and the weight must share a float dtype")
    groups = zip(x.split(group_list.tolist()), weight, strict=True)
    return [torch.cat([rows.float() @ matrix.float() for rows, matrix in groups if len(rows)]).to(x.dtype)]


def moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    require(permuted_tokens.ndim == 2 and permuted_tokens.dtype in FLOATS, "the rows must be [T*k, H] floats")
    require(sorted_indices.dtype == torch.int32, "the indices must be int32")
    require(probs.ndim == 2 and probs.dtype in FLOATS and probs.shape[1] <= 512, "probs must be [T, k], with k <= 512")
    require(sorted_indices.shape == (probs.numel(),) == permuted_tokens.shape[:1], "there must be T*k indices and rows")
    by_token = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    return [(by_token * probs[..., None]).sum(1).to(permuted_tokens.dtype)]


BODIES = {
    "npu::npu_moe_init_routing_v2": moe_init_routing_v2,
    "npu::npu_grouped_matmul": grouped_matmul,
    "npu::_npu_moe_token_unpermute": moe_token_unpermute,
}
