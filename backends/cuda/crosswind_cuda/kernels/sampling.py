"""Sampling without a sort, with the result of `crosswind.sampler`.

The first kernel finds the best logit + noise in each tile of the vocabulary. The second takes the best of those, and
only then asks whether the filters would have kept it. If not, it draws again among the likelier tokens. The noise is
the same each time, so the first token that passes is the best of those that the filters keep. Under
top-k the second kernel reads only the small groups of logits whose maximum is high enough.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind.runtime import LARGEST_UNIFORM, TOKEN_MULTIPLIERS
from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous

RECORD_WORDS = 12
"""For each row: temperature, top-p and min-p as float32; top-k; two noise keys; an int64 index into `history`;
the number of top logprobs to report, or -1; whether the token is given in `history`; and padding."""

TILE = tl.constexpr(4096)  # logits that the first kernel reads at a time
GROUP = tl.constexpr(32)  # for top-k, the first kernel keeps the maximum of every group of this many logits
SWEEP = tl.constexpr(256)  # groups that the second kernel reads at a time
SUMMARY = tl.constexpr(5)
_RECORD, _LARGEST_UNIFORM = tl.constexpr(RECORD_WORDS), tl.constexpr(LARGEST_UNIFORM)
_FIRST, _SECOND = (tl.constexpr(multiplier) for multiplier in TOKEN_MULTIPLIERS)
_INF, _LOWEST = tl.constexpr(float("inf")), tl.constexpr(-3e38)
_NEGLIGIBLE = tl.constexpr(-40.0)  # no noise lifts a logit this far below the best, and it adds nothing to top-p


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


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
def load_logits(row: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + tokens, tokens < VOCAB, -_INF).to(tl.float32)


@triton.jit
def _reduce_tiles(
    logits: tl.tensor,
    raw: tl.tensor,
    records: tl.tensor,
    masks: tl.tensor,
    summaries: tl.tensor,
    group_maxima: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """For each tile: its largest allowed logit, its log-sum-exp, its best score less that logit, that score's token,
    and its largest raw logit.
    """
    launch_dependents()
    record, first = records + tl.program_id(0) * _RECORD, tl.program_id(1) * TILE
    temperature, tokens, row = load_float(record), first + tl.arange(0, TILE), tl.program_id(0).to(tl.int64) * VOCAB
    wait_for_previous()
    values = load_logits((logits if raw is None else raw) + row, tokens, VOCAB)
    raw_maximum = tl.maximum(tl.max(values), _LOWEST)
    maximum = raw_maximum
    lse = maximum + tl.log(tl.sum(tl.exp(values - maximum)))
    if raw is not None:
        values = load_logits(logits + row, tokens, VOCAB)
    if masks is not None:
        offset = tl.load(masks + tl.program_id(0))
        words = tl.load(masks + offset + tokens // 32, (offset > 0) & (tokens < VOCAB), -1)
        values = tl.where((words >> tokens % 32 & 1) != 0, values, -_INF)
        tl.store(logits + row + tokens, values, tokens < VOCAB)
    if raw is not None or masks is not None:
        maximum = tl.maximum(tl.max(values), _LOWEST)
    index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    scores = values - maximum
    if tl.load(record + 3) > 0:
        maxima = tl.max(values.reshape(TILE // GROUP, GROUP), 1)
        tl.store(group_maxima + index * (TILE // GROUP) + tl.arange(0, TILE // GROUP), maxima)
    elif temperature > 0:
        scores = scores * (1 / temperature) + _noise(record, tokens)
    score, best = tl.max(scores, 0, return_indices=True)
    summary = summaries + index * SUMMARY
    tl.store(summary, maximum)
    tl.store(summary + 1, lse)
    tl.store(summary + 2, score)
    tl.store(summary + 3, (first + best).to(tl.float32))
    tl.store(summary + 4, raw_maximum)


@triton.jit
def _sweep(source: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The logits and tokens of the groups from `first` on. `source` is (row, list of groups, count, is it listed)."""
    row, groups, count, listed = source
    indices = first + tl.arange(0, SWEEP)
    indices = tl.where(listed, tl.load(groups + indices, listed & (indices < count), VOCAB // GROUP + 1), indices)
    tokens = indices[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return load_logits(row, tokens, VOCAB), tokens


@triton.jit
def _kth_largest(source: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """By bisection, with each bound moved to the nearest actual logit. Returns `low` if the answer lies below it."""
    pivot = low  # which is often the answer
    while low < high:
        count = tl.zeros((SWEEP, GROUP), tl.int32)
        above, below = tl.full((SWEEP, GROUP), _INF, tl.float32), tl.full((SWEEP, GROUP), -_INF, tl.float32)
        for first in range(0, source[2], SWEEP):
            values, _ = _sweep(source, first, VOCAB)
            count += values > pivot
            above = tl.where(values > pivot, tl.minimum(above, values), above)
            below = tl.where(values > pivot, below, tl.maximum(below, values))
        found = tl.sum(count)
        low = tl.where(found >= k, tl.min(above), low)
        high = tl.where(found > k, high, tl.where(found == k, low, tl.max(below)))
        pivot = tl.where(low / 2 + high / 2 < high, low / 2 + high / 2, low)
    return low


@triton.jit
def _list_groups(maxima: tl.tensor, groups: tl.tensor, threshold: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Lists the groups that have a logit at or above `threshold`, and returns their number."""
    count = tl.full((), 0, tl.int32)
    for first in range(0, GROUPS, TILE):
        indices = first + tl.arange(0, TILE)
        kept = (load_logits(maxima, indices, GROUPS) >= threshold).to(tl.int32)
        tl.store(groups + count + tl.cumsum(kept) - 1, indices, kept != 0)
        count += tl.sum(kept)
    tl.debug_barrier()
    return count


@triton.jit
def _outside_top_p(
    source: tl.tensor, record: tl.tensor, peak: tl.tensor, threshold: tl.tensor, logit: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Whether the tokens likelier than `logit` already hold top-p of the probability at or above `threshold`."""
    scale = 1 / load_float(record)
    total, likelier = tl.zeros((SWEEP, GROUP), tl.float32), tl.zeros((SWEEP, GROUP), tl.float32)
    for first in tl.range(0, source[2], SWEEP, loop_unroll_factor=4):
        values, _ = _sweep(source, first, VOCAB)
        weights = tl.exp((values - peak) * scale)
        total += tl.where(values >= threshold, weights, 0.0)
        likelier += tl.where(values > logit, weights, 0.0)
    return (logit < peak) & (tl.sum(likelier) >= load_float(record + 1) * tl.sum(total))


@triton.jit
def _draw_above(
    source: tl.tensor, record: tl.tensor, peak: tl.tensor, threshold: tl.tensor, logit: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Draws among the tokens that are at or above `threshold`, and likelier than `logit`."""
    scale = 1 / load_float(record)
    best, best_tokens = tl.full((SWEEP, GROUP), -_INF, tl.float32), tl.zeros((SWEEP, GROUP), tl.int32)
    for first in range(0, source[2], SWEEP):
        values, tokens = _sweep(source, first, VOCAB)
        scores = (values - peak) * scale + _noise(record, tokens)
        better = (values >= threshold) & (values > logit) & (scores > best)
        best, best_tokens = tl.where(better, scores, best), tl.where(better, tokens, best_tokens)
    return tl.min(tl.where(best == tl.max(best), best_tokens, VOCAB - 1))


@triton.jit
def _select_token(
    logits: tl.tensor,
    raw: tl.tensor,
    records: tl.tensor,
    summaries: tl.tensor,
    group_maxima: tl.tensor,
    group_lists: tl.tensor,
    results: tl.tensor,
    history: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    record, row = records + tl.program_id(0) * _RECORD, logits + tl.program_id(0).to(tl.int64) * VOCAB
    temperature, top_p, min_p = load_float(record), load_float(record + 1), load_float(record + 2)
    top_k, history_index = tl.load(record + 3), tl.load((record + 6).to(tl.pointer_type(tl.int64)))
    given, valid = tl.load(record + 9) != 0, tl.arange(0, BLOCK) < TILES
    summary = summaries + (tl.program_id(0) * TILES + tl.arange(0, BLOCK)) * SUMMARY
    wait_for_previous()
    maxima, lses = tl.load(summary, valid, -_INF), tl.load(summary + 1, valid, -_INF)
    scores, tokens = tl.load(summary + 2, valid, -_INF), tl.load(summary + 3, valid, 0.0).to(tl.int32)
    maximum, max_lse = tl.max(maxima), tl.max(lses)
    total = tl.sum(tl.exp(lses - max_lse))
    scores += (maxima - maximum) / tl.where(temperature > 0, temperature, 1.0)
    token = tl.minimum(tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB - 1)), VOCAB - 1)
    logit = tl.load(row + token).to(tl.float32)

    if given:
        token = tl.load(history + history_index)
        logit = tl.load(row + token).to(tl.float32)
    elif (temperature > 0) & (total > 0) & (maximum > _LOWEST):  # else the search would never end
        threshold = tl.minimum(maximum + temperature * tl.maximum(tl.log(min_p), _NEGLIGIBLE), maximum)
        threshold = tl.maximum(threshold, _LOWEST)
        groups, count = group_lists + tl.program_id(0) * GROUPS, tl.full((), (VOCAB + GROUP - 1) // GROUP, tl.int32)
        if top_k > 0:  # the k-th group maximum is a lower bound, and exact unless two of the top k share a group
            own_maxima = group_maxima + tl.program_id(0) * GROUPS
            every_maximum = own_maxima, groups, tl.full((), GROUPS // GROUP, tl.int32), top_k < 0
            threshold = _kth_largest(every_maximum, top_k, threshold, maximum, GROUPS)
            count = _list_groups(own_maxima, groups, threshold, GROUPS)
            threshold = _kth_largest((row, groups, count, top_k > 0), top_k, threshold, maximum, VOCAB)
            logit = tl.full((), -_INF, tl.float32)  # the first kernel added no noise, so nothing is drawn yet
        source = row, groups, count, top_k > 0
        searching = logit < maximum
        while searching:
            searching = logit < threshold
            if (top_p < 1) & (logit >= threshold):
                searching = _outside_top_p(source, record, maximum, threshold, logit, VOCAB)
            if searching:
                token = _draw_above(source, record, maximum, threshold, logit, VOCAB)
                logit = tl.load(row + token).to(tl.float32)

    if raw is not None:
        logit = tl.load(raw + tl.program_id(0).to(tl.int64) * VOCAB + token).to(tl.float32)
    tl.store(results + tl.program_id(0) * 2, token)
    tl.store(results + tl.program_id(0) * 2 + 1, (logit - max_lse - tl.log(total)).to(tl.int32, bitcast=True))
    tl.store(history + history_index, token, history_index >= 0)


def draw(
    logits: Tensor,
    records: Tensor,
    results: Tensor,
    history: Tensor,
    masks: Tensor | None = None,
    raw: Tensor | None = None,
) -> Tensor:
    """Fills `results` [rows, 2] with each token and its logprob's bits. An index of -1 leaves `history` alone.

    `masks` has for each row the offset, within `masks`, of its bits of allowed tokens, or 0 for no mask. The logits
    of the other tokens are overwritten. Logprobs are those of `raw`, if the logits have been adjusted.
    Returns the tiles' summaries.
    """
    rows, vocab = logits.shape
    tiles = -(-vocab // TILE.value)
    summaries = logits.new_empty((rows, tiles, SUMMARY.value), dtype=torch.float32)
    group_maxima = summaries.new_empty(rows, tiles * TILE.value // GROUP.value)
    group_lists = torch.empty_like(group_maxima, dtype=torch.int32)
    launch(_reduce_tiles, (rows, tiles), logits, raw, records, masks, summaries, group_maxima, vocab)
    sizes = (vocab, tiles, group_maxima.shape[1], 1 << (tiles - 1).bit_length())
    tensors = (logits, raw, records, summaries, group_maxima, group_lists, results, history)
    launch(_select_token, (rows,), *tensors, *sizes, num_warps=16)
    return summaries
