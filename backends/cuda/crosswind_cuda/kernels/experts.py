"""A mixture of experts with no shape that depends on the routing, so that a graph can hold it.

A *pair* is a token and one of its experts, numbered `choice * tokens + token`. Pairs are sorted by expert, and one
kernel then multiplies for all the experts: each of its programs looks up which expert's pairs it has.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind.backend import Experts
from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.kernels.matmul import program_tile, store_tile
from crosswind_cuda.kernels.packed_matmul import load_inputs, tile_product
from crosswind_cuda.kernels.weights import KernelWeight
from crosswind_cuda.tiles import GATED, Epilogue, MatmulTile, sort_tile

TAKEN, BARRED = tl.constexpr(-(2**31) + 1), tl.constexpr(-(2**31) + 2)

Choices = tuple[Tensor, Tensor]
"""Each pair's expert and its weight, both [choices, tokens]."""


class Routing(NamedTuple):
    pair_weights: Tensor
    """[choices, tokens]: the weight of each pair."""
    pairs: Tensor
    """Sorted by expert."""
    segments: Tensor
    """[2, experts]: where in `pairs` each expert's begin, and how many they are."""


@triton.constexpr_function
def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _sort_keys(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores, and above TAKEN and BARRED. Unlike floats, they order even NaN."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), BARRED + 1)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, TOP_TWO: tl.constexpr
) -> tl.tensor:
    experts, groups = tl.arange(0, scores.shape[0])[None, :], tl.arange(0, _power_of_two(GROUPS))
    members = (experts // (EXPERTS // GROUPS) == groups[:, None]) & (experts < EXPERTS)
    by_group = tl.where(members, scores[None, :], -float("inf"))
    best, index = tl.max(by_group, 1, return_indices=True)
    if TOP_TWO:
        best += tl.max(tl.where(experts == index[:, None], -float("inf"), by_group), 1)
    keys = tl.where(groups < GROUPS, _sort_keys(best), TAKEN)
    better = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & (groups[None, :] < groups[:, None]))
    kept = tl.sum(better.to(tl.int32), 1) < KEPT
    return tl.max((members & kept[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    chosen: tl.tensor,
    pair_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    bias = 0.0 if choice_bias is None else tl.load(choice_bias + experts, experts < EXPERTS, 0.0)
    factors = 1.0 if expert_scales is None else tl.load(expert_scales + experts, experts < EXPERTS, 0.0)
    wait_for_previous()
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    keys, choices = _sort_keys(scores + bias), tl.full((BLOCK,), CHOICES, tl.int32)
    if KEPT < GROUPS:
        keys = tl.where(_in_best_groups(scores + bias, EXPERTS, GROUPS, KEPT, SIGMOID), keys, BARRED)
    keys = tl.where(experts < EXPERTS, keys, TAKEN)
    for choice in range(CHOICES):
        best = experts == tl.min(tl.where(keys == tl.max(keys), experts, BLOCK))  # two instructions, unlike argmax
        keys, choices = tl.where(best, TAKEN, keys), tl.where(best, choice, choices)
    if NORMALISE:
        scores /= tl.sum(tl.where(choices < CHOICES, scores, 0.0)) + 1e-20  # sigmoids can all be 0
    pairs = choices * tl.num_programs(0) + token
    tl.store(chosen + pairs, experts, choices < CHOICES)
    tl.store(pair_weights + pairs, scores * factors * SCALE, choices < CHOICES)


@triton.jit(do_not_specialize=["count"])
def _sort_pairs(
    chosen: tl.tensor, pairs: tl.tensor, segments: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Each expert's program counts the pairs that come before its own, and then lists its own."""
    launch_dependents()
    expert, lanes, earlier = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    wait_for_previous()
    for first in range(0, count, BLOCK):
        earlier += tl.load(chosen + first + lanes, first + lanes < count, expert) < expert
    start = tl.sum(earlier)
    end = start
    for first in range(0, count, BLOCK):
        own = (tl.load(chosen + first + lanes, first + lanes < count, -1) == expert).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(own) - 1, first + lanes, own != 0)
        end += tl.sum(own)
    tl.store(segments + expert, start)
    tl.store(segments + tl.num_programs(0) + expert, end - start)


def choose_experts(
    logits: Tensor, experts: Experts, choice_bias: Tensor | None = None, expert_scales: Tensor | None = None
) -> Choices:
    tokens, block = logits.shape[0], triton.next_power_of_2(experts.count)
    pair_weights = logits.new_empty((experts.per_token, tokens), dtype=torch.float32)
    chosen = torch.empty_like(pair_weights, dtype=torch.int32)
    launch(
        _choose_experts,
        (tokens,),
        *(logits, choice_bias, expert_scales, chosen, pair_weights, experts.count, experts.per_token),
        *(experts.score == "sigmoid", experts.normalise, experts.scale, *(experts.groups or (1, 1)), block),
        num_warps=1,
    )
    return chosen, pair_weights


def sort_pairs(choices: Choices, experts: Experts) -> Routing:
    chosen, pair_weights = choices
    pairs, segments = torch.empty_like(chosen), chosen.new_empty(2, experts.count)
    block, warps = sort_tile(chosen.shape[1])
    launch(_sort_pairs, (experts.count,), chosen, pairs, segments, chosen.numel(), block, num_warps=warps)
    return Routing(pair_weights, pairs, segments)


@triton.jit(do_not_specialize=["x_count", "max_tiles"])
def _expert_matmul(
    x: tl.tensor,
    values: tl.tensor,
    value_tiles: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    pair_weights: tl.tensor,
    pairs: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    x_count: tl.tensor,
    max_tiles: tl.tensor,
    outputs: tl.tensor,
    EPILOGUE: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    tile, output_tile = program_tile(max_tiles, tl.cdiv(outputs, OUTPUTS))
    left, experts = output_tile * OUTPUTS, tl.arange(0, EXPERT_BLOCK)
    wait_for_previous()
    starts = tl.load(segments + experts, experts < EXPERTS, 0)
    counts = tl.load(segments + EXPERTS + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(counts, TOKENS)
    done = (tile - (tl.cumsum(tiles) - tiles)) * TOKENS  # how many of each expert's pairs earlier tiles cover
    own = (done >= 0) & (done < counts)
    expert = tl.max(tl.where(own, experts, -1))
    if expert >= 0:
        start, count = tl.sum(tl.where(own, starts + done, 0)), tl.sum(tl.where(own, counts - done, 0))
        # An expert's last tile is seldom full. So a large tile also has a version of half the height.
        for halved in tl.static_range(2 if TOKENS >= 128 else 1):
            if TOKENS < 128 or (count <= TOKENS // 2) == (halved == 1):
                valid, top = tl.arange(0, TOKENS >> halved) < count, expert * outputs
                rows = tl.load(pairs + start + tl.arange(0, TOKENS >> halved), valid, 0)
                x_rows = tl.where(valid, rows % x_count, -1)
                if value_tiles is None:
                    own_rows = top + tl.minimum(left + tl.arange(0, OUTPUTS), outputs - 1)
                    result = tile_product(x, values, scales, x_rows, own_rows, 0, INPUTS, KIND, INPUTS, GROUP, BLOCK).T
                else:
                    result = tl.zeros((TOKENS >> halved, OUTPUTS), tl.float32)
                    for first in range(0, INPUTS, BLOCK):
                        inputs = load_inputs(x, x_rows, first, INPUTS, BLOCK)
                        result = tl.dot(inputs, value_tiles.load([top + left, first]).T, result)
                if bias is not None:
                    columns = left + tl.arange(0, OUTPUTS)
                    result += tl.load(bias + top + columns, columns < outputs, 0.0)[None, :]
                if pair_weights is not None:
                    result *= tl.load(pair_weights + rows)[:, None]
                store_tile(result, None, out, rows, valid, left, outputs, EPILOGUE)


def expert_matmul(
    x: Tensor, weight: KernelWeight, bias: Tensor | None, routing: Routing, epilogue: Epilogue, tile: MatmulTile
) -> Tensor:
    """Returns a row for each pair. If gated, `x` has a row for each token. If not, the results get `pair_weights`."""
    experts, pairs = routing.segments.shape[1], routing.pairs.numel()
    outputs, max_tiles = weight.outputs // experts, min(pairs, experts + pairs // tile.tokens)
    out = x.new_empty(pairs, outputs // 2 if epilogue in GATED else outputs)
    tma = weight.kind == "dense" and tile.outputs == 256 and weight.inputs % 8 == 0  # only Hopper has that tile
    tiles = TensorDescriptor.from_tensor(weight.values, [tile.outputs, tile.inputs]) if tma else None
    launch(
        _expert_matmul,
        (max_tiles * -(-outputs // tile.outputs),),
        *(x, weight.values, tiles, weight.scales, bias, None if epilogue in GATED else routing.pair_weights),
        *(routing.pairs, routing.segments, out, x.shape[0], max_tiles, outputs, epilogue, weight.kind, weight.inputs),
        *(weight.group, experts, triton.next_power_of_2(experts), tile.tokens, tile.outputs, tile.inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
