"""Sampling without a sort, with the result of `crosswind.sampler`.

The first kernel finds the best logit + noise in each tile of the vocabulary. The second takes the best of those, and
only then asks whether the filters would have kept it. If not, it draws again among the likelier tokens. The noise is
the same each time, so the first token that passes is the best of those that the filters keep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind.runtime import LARGEST_UNIFORM, TOKEN_MULTIPLIERS
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous

RECORD_WORDS = 8
"""Of each row: temperature, top-p and min-p as float32; top-k; two noise keys; an int64 place in `history`."""

TILE, SWEEP, COARSER = 4096, 8192, 32
_COARSER = tl.constexpr(COARSER)
_RECORD, _LARGEST_UNIFORM = tl.constexpr(RECORD_WORDS), tl.constexpr(LARGEST_UNIFORM)
_FIRST, _SECOND = (tl.constexpr(multiplier) for multiplier in TOKEN_MULTIPLIERS)
_INF, _LOWEST = tl.constexpr(float("inf")), tl.constexpr(-3e38)
_HOPELESS = tl.constexpr(-40.0)  # further below the best than any noise reaches, and too light to count in top-p


@triton.jit
def _real(record: tl.tensor, word: tl.constexpr) -> tl.tensor:
    return tl.load(record + word).to(tl.float32, bitcast=True)


@triton.jit
def _noise(record: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = (tokens ^ tl.load(record + 4)).to(tl.uint32, bitcast=True)
    bits = ((bits ^ bits >> 16) * _FIRST) ^ tl.load(record + 5).to(tl.uint32, bitcast=True)
    bits = (bits ^ bits >> 16) * _SECOND
    bits = (bits ^ bits >> 15) * _FIRST
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, _LARGEST_UNIFORM)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))  # 1 - uniform would round a small one away
    return -tl.log(tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform)))


@triton.jit
def _load(row: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + tokens, tokens < VOCAB, -_INF).to(tl.float32)


@triton.jit
def _survey(
    logits: tl.tensor,
    raw: tl.tensor,
    records: tl.tensor,
    masks: tl.tensor,
    summaries: tl.tensor,
    coarse: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For each tile: its greatest allowed logit, its log mass, its best score relative to the first, and whose."""
    let_next_start(CHAINED)
    record, first = records + tl.program_id(0) * _RECORD, tl.program_id(1) * TILE
    temperature, tokens, row = _real(record, 0), first + tl.arange(0, TILE), tl.program_id(0).to(tl.int64) * VOCAB
    wait_for_previous(CHAINED)
    values = _load((logits if raw is None else raw) + row, tokens, VOCAB)
    peak = tl.maximum(tl.max(values), _LOWEST)
    log_mass = peak + tl.log(tl.sum(tl.exp(values - peak)))
    if raw is not None:
        values = _load(logits + row, tokens, VOCAB)
    if masks is not None:
        offset = tl.load(masks + tl.program_id(0))
        words = tl.load(masks + offset + tokens // 32, (offset > 0) & (tokens < VOCAB), -1)
        values = tl.where((words >> tokens % 32 & 1) != 0, values, -_INF)
        tl.store(logits + row + tokens, values, tokens < VOCAB)
    if raw is not None or masks is not None:
        peak = tl.maximum(tl.max(values), _LOWEST)
    index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    if tl.load(record + 3) > 0:
        maxima = tl.max(values.reshape(_COARSER, TILE // _COARSER), 0)
        tl.store(coarse + index * (TILE // _COARSER) + tl.arange(0, TILE // _COARSER), maxima)
    scores = values - peak
    if temperature > 0:
        scores = scores * (1 / temperature) + _noise(record, tokens)
    score, best = tl.max(scores, 0, return_indices=True)
    summary = summaries + index * 4
    tl.store(summary, peak)
    tl.store(summary + 1, log_mass)
    tl.store(summary + 2, score)
    tl.store(summary + 3, (first + best).to(tl.float32))


@triton.jit
def _kth_largest(
    row: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor, VOCAB: tl.constexpr, SWEEP: tl.constexpr
) -> tl.tensor:
    """By bisection, with each bound moved on to the nearest real logit. Gives `low` if the answer lies below it."""
    pivot = low  # which is often the answer
    while low < high:
        count = tl.zeros((SWEEP,), tl.int32)
        above, below = tl.full((SWEEP,), _INF, tl.float32), tl.full((SWEEP,), -_INF, tl.float32)
        for first in range(0, VOCAB, SWEEP):
            values = _load(row, first + tl.arange(0, SWEEP), VOCAB)
            count += values > pivot
            above = tl.where(values > pivot, tl.minimum(above, values), above)
            below = tl.where(values > pivot, below, tl.maximum(below, values))
        found = tl.sum(count)
        low = tl.where(found >= k, tl.min(above), low)
        high = tl.where(found > k, high, tl.where(found == k, low, tl.max(below)))
        pivot = tl.where(low / 2 + high / 2 < high, low / 2 + high / 2, low)
    return low


@triton.jit
def _outside_top_p(
    row: tl.tensor,
    record: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    logit: tl.tensor,
    VOCAB: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    """Whether the tokens likelier than `logit` already hold top-p of the mass from `floor` up."""
    coldness = 1 / _real(record, 0)
    total, likelier = tl.zeros((SWEEP,), tl.float32), tl.zeros((SWEEP,), tl.float32)
    for first in tl.range(0, VOCAB, SWEEP, loop_unroll_factor=4):
        values = _load(row, first + tl.arange(0, SWEEP), VOCAB)
        masses = tl.exp((values - peak) * coldness)
        total += tl.where(values >= floor, masses, 0.0)
        likelier += tl.where(values > logit, masses, 0.0)
    return (logit < peak) & (tl.sum(likelier) >= _real(record, 1) * tl.sum(total))


@triton.jit
def _draw_above(
    row: tl.tensor,
    record: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    rejected: tl.tensor,
    VOCAB: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    coldness = 1 / _real(record, 0)
    best, best_tokens = tl.full((SWEEP,), -_INF, tl.float32), tl.zeros((SWEEP,), tl.int32)
    for first in range(0, VOCAB, SWEEP):
        tokens = first + tl.arange(0, SWEEP)
        values = _load(row, tokens, VOCAB)
        scores = (values - peak) * coldness + _noise(record, tokens)
        better = (values >= floor) & (values > rejected) & (scores > best)
        best, best_tokens = tl.where(better, scores, best), tl.where(better, tokens, best_tokens)
    return tl.min(tl.where(best == tl.max(best), best_tokens, VOCAB - 1))


@triton.jit
def _choose(
    logits: tl.tensor,
    raw: tl.tensor,
    records: tl.tensor,
    summaries: tl.tensor,
    coarse: tl.tensor,
    results: tl.tensor,
    history: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    COARSE: tl.constexpr,
    SPAN: tl.constexpr,
    SWEEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    record, row = records + tl.program_id(0) * _RECORD, logits + tl.program_id(0).to(tl.int64) * VOCAB
    temperature, top_p, min_p, top_k = _real(record, 0), _real(record, 1), _real(record, 2), tl.load(record + 3)
    place = tl.load((record + 6).to(tl.pointer_type(tl.int64)))
    summary, real = summaries + (tl.program_id(0) * TILES + tl.arange(0, SPAN)) * 4, tl.arange(0, SPAN) < TILES
    wait_for_previous(CHAINED)
    peaks, log_masses = tl.load(summary, real, -_INF), tl.load(summary + 1, real, -_INF)
    scores, tokens = tl.load(summary + 2, real, -_INF), tl.load(summary + 3, real, 0.0).to(tl.int32)
    peak, heaviest = tl.max(peaks), tl.max(log_masses)
    mass = tl.sum(tl.exp(log_masses - heaviest))
    scores += (peaks - peak) / tl.where(temperature > 0, temperature, 1.0)
    token = tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB - 1))
    token = tl.minimum(token, VOCAB - 1)
    logit = tl.load(row + token).to(tl.float32)

    if (temperature > 0) & (mass > 0) & (peak > _LOWEST):  # on NaN, or with nothing allowed, no search would end
        floor = peak + temperature * tl.maximum(tl.log(min_p), _HOPELESS)
        floor = tl.minimum(floor, peak)
        if top_k > 0:  # the k-th of the coarse maxima is a bound, and exact unless two of the top k share one
            floor = _kth_largest(coarse + tl.program_id(0) * COARSE, top_k, floor, peak, COARSE, SWEEP)
            floor = _kth_largest(row, top_k, floor, peak, VOCAB, SWEEP)
        searching = logit < peak
        while searching:
            searching = logit < floor
            if (top_p < 1) & (logit >= floor):
                searching = _outside_top_p(row, record, peak, floor, logit, VOCAB, SWEEP)
            if searching:
                token = _draw_above(row, record, peak, floor, logit, VOCAB, SWEEP)
                logit = tl.load(row + token).to(tl.float32)

    if raw is not None:
        logit = tl.load(raw + tl.program_id(0).to(tl.int64) * VOCAB + token).to(tl.float32)
    tl.store(results + tl.program_id(0) * 2, token)
    tl.store(results + tl.program_id(0) * 2 + 1, (logit - heaviest - tl.log(mass)).to(tl.int32, bitcast=True))
    tl.store(history + place, token, place >= 0)


def draw(
    logits: Tensor,
    records: Tensor,
    results: Tensor,
    history: Tensor,
    masks: Tensor | None = None,
    raw: Tensor | None = None,
) -> None:
    """Fills `results` [rows, 2] with each token and its logprob's bits. A place of -1 leaves `history` alone.

    `masks` has for each row the offset, within `masks`, of its bits of allowed tokens, or 0 if it is free. The logits
    of the other tokens are overwritten. Logprobs are those of `raw`, if the logits have been adjusted.
    """
    rows, vocab = logits.shape
    tiles = -(-vocab // TILE)
    summaries = logits.new_empty((rows, tiles, 4), dtype=torch.float32)
    coarse = summaries.new_empty(rows, tiles * TILE // COARSER)  # for top-k: the greatest of every COARSER logits
    launch(_survey, (rows, tiles), logits, raw, records, masks, summaries, coarse, vocab, TILE)
    sizes = (vocab, tiles, coarse.shape[1], 1 << (tiles - 1).bit_length(), SWEEP)
    launch(_choose, (rows,), logits, raw, records, summaries, coarse, results, history, *sizes, num_warps=16)
