"""The reference sampler's draw, without its sort.

The draw is a race: the best score plus noise wins, among the tokens above a floor. Min-p and top-k give their floor
outright. Top-p's is never found: a winner that proves to lie outside the nucleus raises the floor past itself, and
the race is run again. The noise stays the same, so the first winner inside is the one that the reference picks.
"""

import math

import numpy as np
from numba import float32

from crosswind.runtime import LARGEST_UNIFORM, TOKEN_MULTIPLIERS
from crosswind_cpu.kernels.compiler import Kernel, helper, inlined
from crosswind_cpu.kernels.intrinsics import Pointer, Vector, broadcast, where_less
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import exp, largest_lane, load_up_to, maximum, sum_of_lanes

Row = tuple[Pointer, int, float, float]
"""The logits, their number, the best of them, and the temperature."""

_WORD = 0xFFFFFFFF
_INFINITY_BITS = 0x7F800000


@inlined
def _scores(row: Row, token: int) -> Vector:
    """A vector of what the reference calls scaled logits: none is above 0."""
    logits, size, best, temperature = row
    return (load_up_to(logits + token, size - token, -math.inf) - best) / temperature


@helper
def _best(logits: Pointer, size: int) -> int:
    """The first of the highest logits. A NaN is passed over."""
    peaks, starts = broadcast(-math.inf, LANES), broadcast(0.0, LANES)
    for token in range(0, size, LANES):
        values = load_up_to(logits + token, size - token, -math.inf)
        peaks, starts = maximum(peaks, values), where_less(peaks, values, token, starts)
    peak, best = largest_lane(peaks), size - 1
    for lane in range(LANES):
        if peaks[lane] == peak:
            best = min(best, int(starts[lane]) + lane)
    return best


@helper
def _mass(row: Row, floor: float) -> float:
    """The sum of exp(score) over the scores from `floor` up, or NaN if there is one among them."""
    total = 0.0
    for start in range(0, row[1], 64 * LANES):  # float32 would lose the small terms of a longer sum
        sums = broadcast(0.0, LANES)
        for token in range(start, min(start + 64 * LANES, row[1]), LANES):
            scores = _scores(row, token)
            sums += where_less(scores, floor, 0.0, exp(scores))
        total += sum_of_lanes(sums)
    return total


@inlined
def _negative(magnitude_bits: int) -> float:
    return -np.int32(magnitude_bits).view(np.float32)  # type: ignore[return-value]


@helper
def _top_k_floor(row: Row, top_k: int) -> float:
    """By bisection on the bits of the floor's magnitude, which are ordered as the magnitudes are."""
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        floor, counts = _negative(middle), broadcast(0.0, LANES)
        for token in range(0, row[1], LANES):
            counts += where_less(_scores(row, token), floor, 0.0, 1.0)
        count = sum_of_lanes(counts)
        if count == top_k:
            return floor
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
def _race(row: Row, floor: float, key: Pointer, favourite: int) -> int:
    """The winner among the scores from `floor` up. `favourite` is the token whose score is 0."""
    winner, record = favourite, _noise(_random_bits(favourite, key))
    for start in range(0, row[1], LANES):
        scores = _scores(row, start)
        if largest_lane(scores) < floor:
            continue
        # Noise is below -log(uniform), so few tokens have bits small enough to be worth two logarithms.
        limits = exp(scores - record) * (1.001 * 2.0**31)
        limit = int(min(largest_lane(limits), 2.0**31))
        for token in range(start, min(start + LANES, row[1])):
            bits = _random_bits(token, key)
            if bits <= limit and scores[token - start] >= floor:
                result = scores[token - start] + _noise(bits)
                if result > record or (result == record and token < winner):
                    winner, record = token, result
    return winner


@helper
def _sample(row: Row, best: int, top_k: int, top_p: float, min_p: float, key: Pointer) -> int:
    floor = math.log(min_p)
    if top_k:
        floor = max(floor, _top_k_floor(row, top_k))
    winner = _race(row, floor, key, best)
    if top_p < 1:
        nucleus = top_p * _mass(row, floor)
        while _scores(row, winner)[0] < 0:
            floor = np.nextafter(_scores(row, winner)[0], float32(0))
            if _mass(row, floor) < nucleus:
                break
            winner = _race(row, floor, key, best)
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
    token = _best(logits, size)
    peak = logits[token]
    total = _mass((logits, size, peak, float32(1)), float32(-math.inf))
    for mask in range(mask_count):
        if mask_indices[mask] == index:
            allowed = masked + mask * size
            _mask(allowed, logits, size, mask_bits + mask * ((size + 31) // 32))
            token = _best(allowed, size)
    if temperature[index] > 0 and not math.isnan(total) and allowed[token] > -math.inf:
        row = (allowed, size, allowed[token], temperature[index])
        token = _sample(row, token, top_k[index], top_p[index], min_p[index], keys + 2 * index)
    token_ids[index], logprobs[index] = token, logits[token] - peak - math.log(total)
