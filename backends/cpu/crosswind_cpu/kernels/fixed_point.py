"""Linear layers on 16-bit integers, of which x86 multiplies twice as many at a time as of floats.

Each group of a row's inputs is scaled to integers whose Euclidean length is at most `LENGTH`. So is each group of an
output's bfloat16 weights, and codes of 4 or 8 bits are shorter still. By Cauchy-Schwarz a group's dot product then
fits 32 bits, so it is exact. The groups are summed in float32. A typical input keeps 12 bits, where bfloat16 has 8,
and all but the smallest bfloat16 weights are kept exactly.

The tiles and tasks are those of `linear`. A panel is a word for each output, over and over, as `add_words` reads them.
Scales are [2, pairs, groups, PANEL], and so are the zeros of codes, which are taken off as in `quantised`.
"""

import math

import numpy as np
from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper, inlined
from crosswind_cpu.kernels.intrinsics import (
    Pointer,
    Tile,
    add_words,
    bits_of,
    broadcast,
    from_integer_bits,
    load,
    multiply_add,
    nearest_integer,
    prefetch,
    stack_floats,
    store,
)
from crosswind_cpu.kernels.linear import ADD, PAIRED_ROWS, TILE, TWO_TILES, finish, halves, tiles_of
from crosswind_cpu.kernels.quantised import STEPS
from crosswind_cpu.kernels.target import LANES, PANEL
from crosswind_cpu.kernels.vectors import for_any_height, largest_lane, load_up_to, maximum, store_tile, sum_of_lanes

GROUP = 256
"""Of bfloat16 weights, and of codes that have one scale for a whole row."""
LENGTH = 46300  # the root of 2 ** 31, less what rounding can add
LARGEST_GROUP = 1024  # in a longer one, inputs would keep too few bits
PREFETCH_WORDS, PAIRED_PREFETCH_WORDS = 16, 4
"""How far ahead a lone tile fetches. With `PAIRED_ROWS` or fewer it keeps pace with memory, and fetching as far ahead
as a taller one made decode 6% slower on two cores of Zen 3, and 14% on one."""
_PER_LENGTH, _PER_PEAK = np.float32(LENGTH**-2), np.float32(32767**-2)


@inlined
def extent(inputs: int, group: int) -> tuple[int, int]:
    """The columns and groups of so many inputs."""
    return (inputs + STEPS - 1) // STEPS * STEPS, (inputs + group - 1) // group


@helper
def _unit(values: Pointer, count: int) -> float:
    """What the integer 1 must at least be worth, for all to be in bounds. Not finite, if one of the values is not."""
    squares = peaks = broadcast(1e-26, LANES)  # so that zeros have a unit too
    for k in range(0, count, LANES):
        vector = load_up_to(values + k, count - k, 0.0)
        square = vector * vector
        squares, peaks = squares + square, maximum(peaks, square)
    by_length, by_peak = sum_of_lanes(squares) * _PER_LENGTH, largest_lane(peaks) * _PER_PEAK
    return math.sqrt(by_peak if by_length < by_peak else by_length)


@Kernel
def fixed_point_pack(panel: int, out: Pointer, scales: Pointer, weight: Pointer, outputs: int, inputs: int) -> None:
    """From [outputs, inputs], into zeros. Scales are powers of two, which change no weight's significant bits."""
    (middle, pairs), (columns, groups) = halves(outputs), extent(inputs, GROUP)
    side, pair = divmod(panel, pairs)
    first, end = side * middle + pair * PANEL, outputs if side else middle
    for lane in range(min(PANEL, end - first)):
        row, place = weight + (first + lane) * inputs, out + (panel * columns * PANEL + 2 * lane)
        for group in range(groups):
            start, stop = group * GROUP, min((group + 1) * GROUP, inputs)
            unit = _unit(row + start, stop - start)
            if math.isfinite(unit):
                unit = float32(2.0 ** math.ceil(math.log2(unit)))
                inverse = float32(1) / unit
                for k in range(start, stop):
                    place[(k & ~1) * PANEL + (k & 1)] = round(row[k] * inverse)
            scales[(panel * groups + group) * PANEL + lane] = unit


@Kernel
def to_fixed_point(row: int, out: Pointer, totals: Pointer, x: Pointer, inputs: int, group: int) -> None:
    """From [rows, inputs] to integers, [rows, columns], and each group's unit and sum, [rows, groups, 2]."""
    columns, groups = extent(inputs, group)
    out, totals, x = out + row * columns, totals + 2 * row * groups, x + row * inputs
    for index in range(groups):
        start, stop = index * group, min((index + 1) * group, inputs)
        unit, sums = _unit(x + start, stop - start), broadcast(0.0, LANES)
        for k in range(start, stop, LANES):
            integers = nearest_integer(load_up_to(x + k, stop - k, 0.0) * (float32(1) / unit))
            sums += integers
            if k + LANES <= columns:
                store(out + k, integers)
            else:
                for lane in range(columns - k):
                    out[k + lane] = int(integers[lane])
        totals[2 * index], totals[2 * index + 1] = unit, sum_of_lanes(sums)


@inlined
def _add_group(
    out: Pointer, sums: Tile, totals: Pointer, groups: int, scales: Pointer, zeros: Pointer, bits: int
) -> None:
    prefetch(scales + 4 * PANEL)
    if bits < 16:
        prefetch(zeros + 8 * PANEL)
    for row in range(len(sums)):
        product, place, own = from_integer_bits(sums[row]), out + row * PANEL, totals + 2 * row * groups
        if bits < 16:
            product = multiply_add(load(zeros, PANEL), -own[1], product)
        store(place, multiply_add(product * load(scales, PANEL), own[0], load(place, PANEL)))


@inlined
def _pitch(weights: Pointer) -> int:
    """How far a pointer moves for a panel's next words."""
    return 2 * PANEL if bits_of(weights) == 16 else 4 * PANEL


@for_any_height(PANEL)
def _multiply(
    blank: Tile,
    out: Pointer,
    ahead: Pointer,
    pace: int,
    x: Pointer,
    totals: Pointer,
    columns: int,
    group: int,
    pairs: int,
    panel: Pointer,
    scales: Pointer,
    zeros: Pointer,
) -> None:
    """A tile of `x` times a pair of panels. Meanwhile it fetches from `ahead` at that pace."""
    bits, (_, groups) = bits_of(panel), extent(columns, group)
    per_word, pitch = 32 // bits, _pitch(panel)
    half, half_groups = pairs * (columns // per_word) * pitch, pairs * groups * PANEL
    store_tile(out, PANEL, blank)
    store_tile(out + TILE, PANEL, blank)
    for side in range(1 if len(blank) <= PAIRED_ROWS else 2):
        for index in range(groups):
            first = second = blank
            for word in range(index * group // per_word, min((index + 1) * group, columns) // per_word):
                prefetch(ahead + (side * half + word * pace))
                first = add_words(first, x + word * per_word, columns, panel + (side * half + word * pitch))
                if len(blank) <= PAIRED_ROWS:
                    prefetch(ahead + (half + word * pace))
                    second = add_words(second, x + word * per_word, columns, panel + (half + word * pitch))
            at = side * half_groups + index * PANEL
            _add_group(out + side * TILE, first, totals + 2 * index, groups, scales + at, zeros + at, bits)
            if len(blank) <= PAIRED_ROWS:
                at += half_groups
                _add_group(out + TILE, second, totals + 2 * index, groups, scales + at, zeros + at, bits)


@Kernel
def fixed_point_linear(
    task: int,
    out: Pointer,
    out_stride: int,
    rows: int,
    outputs: int,
    ending: int,
    bias: Pointer,
    x: Pointer,
    totals: Pointer,
    inputs: int,
    group: int,
    weights: Pointer,
    scales: Pointer,
    zeros: Pointer,
) -> None:
    """`x` and `totals` come from `to_fixed_point`. Weights of 16 bits have no zeros: those are never read."""
    (_, pairs), (columns, groups) = halves(outputs), extent(inputs, group)
    block, pair = divmod(task, pairs)
    pitch, at = _pitch(weights), pair * groups * PANEL
    size = columns * bits_of(weights) // 32 * pitch
    panel, scales, zeros = weights + pair * size, scales + at, zeros + at
    first_row, block_rows, tiles = tiles_of(block, rows)
    sums, lead = stack_floats(TWO_TILES), PAIRED_PREFETCH_WORDS if block_rows <= PAIRED_ROWS else PREFETCH_WORDS
    for tile in range(tiles):
        start, end = first_row + block_rows * tile // tiles, first_row + block_rows * (tile + 1) // tiles
        ahead = panel + (lead * pitch if tiles == 1 else size + size * tile // tiles)
        operands = x + start * columns, totals + 2 * start * groups, columns, group, pairs, panel, scales, zeros
        _multiply(end - start, sums, ahead, -(-pitch // tiles), *operands)
        finish(out + start * out_stride, out_stride, end - start, sums, bias, pair, outputs, ending)


@Kernel
def fixed_point_embed(
    token: int,
    out: Pointer,
    ids: Pointer,
    entries: int,
    ending: int,
    width: int,
    group: int,
    weight: Pointer,
    scales: Pointer,
    _: Pointer,
) -> None:
    (middle, pairs), (columns, groups) = halves(entries), extent(width, group)
    side, within = divmod(ids[token], middle)
    panel, lane = divmod(side * pairs * PANEL + within, PANEL)
    out, weight = out + token * width, weight + (panel * columns * PANEL + 2 * lane)
    for k in range(width):
        value = float32(weight[(k & ~1) * PANEL + (k & 1)]) * scales[(panel * groups + k // group) * PANEL + lane]
        out[k] = value + (out[k] if ending == ADD else float32(0))
