"""The reference sampler's draw, without its sort.

It is the Gumbel-max trick: the token with the highest score plus noise wins, among those whose score reaches a
threshold. Min-p and top-k give their threshold directly. Top-p's is never computed: if the winner lies outside the
nucleus, the threshold is raised above its score and the draw is repeated. The noise stays the same, so the first winner
inside the nucleus is the token that the reference picks.
"""

import math

import numpy as np
from numba import float32

from crosswind.runtime import LARGEST_UNIFORM, TOKEN_MULTIPLIERS
from crosswind_cpu.kernels.compiler import Kernel, helper, inlined
from crosswind_cpu.kernels.intrinsics.arithmetic import Vector, broadcast, where_less
from crosswind_cpu.kernels.intrinsics.pointers import Pointer
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import exp, largest_lane, load_up_to, maximum, sum_of_lanes

Row = tuple[Pointer, int, float, float]
"""The logits, their number, their maximum, and the temperature."""

_WORD = 0xFFFFFFFF
_INFINITY_BITS = 0x7F800000


@inlined
def _scores(row: Row, token: int) -> Vector:
    """The scaled logits of `LANES` tokens, minus the maximum, so none is above 0."""
    logits, size, highest, temperature = row
    return (load_up_to(logits + token, size - token, -math.inf) - highest) / temperature


@helper
def _argmax(logits: Pointer, size: int) -> int:
    """The first token with the highest logit. NaNs are ignored."""
    maxima, starts = broadcast(-math.inf, LANES), broadcast(0.0, LANES)
    for token in range(0, size, LANES):
        values = load_up_to(logits + token, size - token, -math.inf)
        maxima, starts = maximum(maxima, values), where_less(maxima, values, token, starts)
    highest, best = largest_lane(maxima), size - 1
    for lane in range(LANES):
        if maxima[lane] == highest:
            best = min(best, int(starts[lane]) + lane)
    return best


@helper
def _sum_exp(row: Row, threshold: float) -> float:
    """The sum of exp(score) over the scores from `threshold` up, or NaN if a score is NaN."""
    total = 0.0
    for start in range(0, row[1], 64 * LANES):  # float32 would lose the small terms of a longer sum
        sums = broadcast(0.0, LANES)
        for token in range(start, min(start + 64 * LANES, row[1]), LANES):
            scores = _scores(row, token)
            sums += where_less(scores, threshold, 0.0, exp(scores))
        total += sum_of_lanes(sums)
    return total


@inlined
def _negative(magnitude_bits: int) -> float:
    return -np.int32(magnitude_bits).view(np.float32)  # type: ignore[return-value]


@helper
def _top_k_threshold(row: Row, top_k: int) -> float:
    """By bisection on the bits of the threshold's magnitude, which are ordered as the magnitudes are."""
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        threshold, counts = _negative(middle), broadcast(0.0, LANES)
        for token in range(0, row[1], LANES):
            counts += where_less(_scores(row, token), threshold, 0.0, 1.0)
        count = sum_of_lanes(counts)
        if count == top_k:
            return threshold
        low, high = (middle + 1, high) if count < top_k else (low, middle)
    return _negative(low)


@inlined
def _random_bits(token: int, key: Pointer) -> int:
    """`token_noise`'s 31 bits. The smaller they are, the larger the noise."""
    bits = token ^ (key[0] & _WORD)
    bits = (bits ^ bits >> 16) * TOKEN_MULTIPLIERS[0] & _WORD ^ (key[1] & _WORD)
    bits = (bits ^ bits >> 16) * TOKEN_MULTIPLIERS[1] & _WORD
    return ((bits ^ bits >> 15) * TOKEN_MULTIPLIERS[0] & _WORD) >> 1


@helper
def _noise(bits: int) -> float:
    uniform = min((float32(bits) + float32(0.5)) * float32(2.0**-31), float32(LARGEST_UNIFORM))
    return -math.log(-math.log1p(-uniform))


@helper
def _gumbel_argmax(row: Row, threshold: float, key: Pointer, best: int) -> int:
    """The winner among the scores from `threshold` up. `best` is the token whose score is 0."""
    winner, highest = best, _noise(_random_bits(best, key))
    for start in range(0, row[1], LANES):
        scores = _scores(row, start)
        if largest_lane(scores) < threshold:
            continue
        # The noise is below -log(uniform), so only tokens with small bits can win. The rest skip two logarithms.
        limits = exp(scores - highest) * (1.001 * 2.0**31)
        limit = int(min(largest_lane(limits), 2.0**31))
        for token in range(start, min(start + LANES, row[1])):
            bits = _random_bits(token, key)
            if bits <= limit and scores[token - start] >= threshold:
                result = scores[token - start] + _noise(bits)
                if result > highest or (result == highest and token < winner):
                    winner, highest = token, result
    return winner


@helper
def _sample(row: Row, best: int, top_k: int, top_p: float, min_p: float, key: Pointer) -> int:
    threshold = math.log(min_p)
    if top_k:
        threshold = max(threshold, _top_k_threshold(row, top_k))
    winner = _gumbel_argmax(row, threshold, key, best)
    if top_p < 1:
        nucleus = top_p * _sum_exp(row, threshold)
        while _scores(row, winner)[0] < 0:
            threshold = np.nextafter(_scores(row, winner)[0], float32(0))
            if _sum_exp(row, threshold) < nucleus:
                break
            winner = _gumbel_argmax(row, threshold, key, best)
    return winner


@helper
def _mask(out: Pointer, logits: Pointer, size: int, bits: Pointer) -> None:
    for start in range(0, size, 32):
        word = bits[start // 32]
        for token in range(start, min(start + 32, size)):
            out[token] = logits[token] if word >> (token - start) & 1 else float32(-math.inf)


@Kernel
def draw(
    index: int,
    token_ids: Pointer,
    logprobs: Pointer,
    logits: Pointer,
    size: int,
    temperature: Pointer,
    top_k: Pointer,
    top_p: Pointer,
    min_p: Pointer,
    keys: Pointer,
    mask_count: int,
    mask_indices: Pointer,
    mask_bits: Pointer,
    masked: Pointer,
) -> None:
    """A task is one row of logits. `masked` is scratch, with a row for each mask."""
    allowed = logits = logits + index * size
    token = _argmax(logits, size)
    highest = logits[token]
    total = _sum_exp((logits, size, highest, float32(1)), float32(-math.inf))
    for mask in range(mask_count):
        if mask_indices[mask] == index:
            allowed = masked + mask * size
            _mask(allowed, logits, size, mask_bits + mask * ((size + 31) // 32))
            token = _argmax(allowed, size)
    if temperature[index] > 0 and not math.isnan(total) and allowed[token] > -math.inf:
        row = (allowed, size, allowed[token], temperature[index])
        token = _sample(row, token, top_k[index], top_p[index], min_p[index], keys + 2 * index)
    token_ids[index], logprobs[index] = token, logits[token] - highest - math.log(total)
