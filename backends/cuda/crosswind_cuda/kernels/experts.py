"""A mixture of experts with no shape that depends on the routing, so that a graph can hold it.

A *pair* is a token and one of its experts, numbered `choice * tokens + token`. Pairs are sorted by expert, and one
product then serves all the experts: each of its programs finds out whose pairs it has.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind.backend import Experts
from crosswind_cuda import card
from crosswind_cuda.kernels.codes import Codes
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.matmul import own_tile, store_tile
from crosswind_cuda.kernels.packed_matmul import tile_product
from crosswind_cuda.tiles import Ending, MatmulTile

PAIRS_AT_ONCE = 2048


class Routing(NamedTuple):
    shares: Tensor
    """[choices, tokens]: the weight of each pair."""
    pairs: Tensor
    """Sorted by expert."""
    spans: Tensor
    """[2, experts]: where in `pairs` each expert's begin, and how many they are."""


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISE: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    token, experts = tl.program_id(0), tl.arange(0, SPAN)
    wait_for_previous(CHAINED)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    masses = tl.exp(scores - tl.max(scores))
    # Ranked as integers, in which even NaN has a place, so that every choice is made once whatever the logits.
    keys, ranks = masses.to(tl.int32, bitcast=True) & 0x7FFFFFFF, tl.full((SPAN,), CHOICES, tl.int32)
    keys = tl.where(experts < EXPERTS, keys, -1)
    for choice in range(CHOICES):
        best = experts == tl.argmax(keys, 0)
        keys, ranks = tl.where(best, -1, keys), tl.where(best, choice, ranks)
    total = tl.sum(tl.where(ranks < CHOICES, masses, 0.0) if NORMALISE else masses)
    pairs = ranks * tl.num_programs(0) + token
    tl.store(chosen + pairs, experts, ranks < CHOICES)
    tl.store(shares + pairs, masses / total, ranks < CHOICES)


@triton.jit(do_not_specialize=["count"])
def _sort_pairs(
    chosen: tl.tensor, pairs: tl.tensor, spans: tl.tensor, count: tl.tensor, SPAN: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """Each expert's program counts the pairs that come before its own, and then lists its own."""
    let_next_start(CHAINED)
    expert, steps, earlier = tl.program_id(0), tl.arange(0, SPAN), tl.zeros((SPAN,), tl.int32)
    wait_for_previous(CHAINED)
    for first in range(0, count, SPAN):
        earlier += tl.load(chosen + first + steps, first + steps < count, expert) < expert
    start = tl.sum(earlier)
    end = start
    for first in range(0, count, SPAN):
        own = (tl.load(chosen + first + steps, first + steps < count, -1) == expert).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(own) - 1, first + steps, own != 0)
        end += tl.sum(own)
    tl.store(spans + expert, start)
    tl.store(spans + tl.num_programs(0) + expert, end - start)


def route(logits: Tensor, experts: Experts) -> Routing:
    tokens, span = logits.shape[0], triton.next_power_of_2(experts.count)
    shares = logits.new_empty((experts.per_token, tokens), dtype=torch.float32)
    chosen, pairs = (torch.empty_like(shares, dtype=torch.int32) for _ in range(2))
    spans = pairs.new_empty(2, experts.count)
    choosing = (experts.count, experts.per_token, experts.normalise, span)
    launch(_choose_experts, (tokens,), logits, chosen, shares, *choosing, num_warps=1)
    launch(_sort_pairs, (experts.count,), chosen, pairs, spans, shares.numel(), PAIRS_AT_ONCE)
    return Routing(shares, pairs, spans)


@triton.jit(do_not_specialize=["x_count", "most_tiles"])
def _expert_matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    shares: tl.tensor,
    pairs: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    x_count: tl.tensor,
    most_tiles: tl.tensor,
    outputs: tl.tensor,
    ENDING: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    tile, across = own_tile(most_tiles, tl.cdiv(outputs, OUTPUTS))
    left, experts = across * OUTPUTS, tl.arange(0, EXPERT_SPAN)
    wait_for_previous(CHAINED)
    starts, counts = (
        tl.load(spans + experts, experts < EXPERTS, 0),
        tl.load(spans + EXPERTS + experts, experts < EXPERTS, 0),
    )
    tiles = tl.cdiv(counts, TOKENS)
    done = (tile - (tl.cumsum(tiles) - tiles)) * TOKENS  # of each expert's pairs, by the tiles before this one
    own = (done >= 0) & (done < counts)
    expert = tl.max(tl.where(own, experts, -1))
    if expert >= 0:
        start, count = tl.sum(tl.where(own, starts + done, 0)), tl.sum(tl.where(own, counts - done, 0))
        rows = tl.load(pairs + start + tl.minimum(tl.arange(0, TOKENS), count - 1))
        weight_rows = expert * outputs + tl.minimum(left + tl.arange(0, OUTPUTS), outputs - 1)
        result = tile_product(
            x, values, scales, rows % x_count, weight_rows, 0, INPUTS, KIND, INPUTS, GROUP, SPAN, NATIVE_FP8
        )
        if shares is not None:
            result *= tl.load(shares + rows)[:, None]
        store_tile(result, None, out, rows, tl.arange(0, TOKENS) < count, left, outputs, ENDING)


def expert_matmul(x: Tensor, codes: Codes, routing: Routing, ending: Ending, tile: MatmulTile) -> Tensor:
    """A row for each pair. With "gate", `x` has a row for each token; else for each pair, and results are weighted."""
    experts, pairs = routing.spans.shape[1], routing.pairs.numel()
    outputs, most_tiles = codes.outputs // experts, min(pairs, experts + pairs // tile.tokens)
    out = x.new_empty(pairs, outputs // 2 if ending == "gate" else outputs)
    launch(
        _expert_matmul,
        (most_tiles * -(-outputs // tile.outputs),),
        *(x, codes.values, codes.scales, None if ending == "gate" else routing.shares, routing.pairs, routing.spans),
        *(out, x.shape[0], most_tiles, outputs, ending, codes.kind, codes.inputs, codes.group),
        *(experts, triton.next_power_of_2(experts), tile.tokens, tile.outputs, tile.inputs, card.current().fp8),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
