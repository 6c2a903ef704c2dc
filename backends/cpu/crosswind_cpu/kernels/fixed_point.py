"""Converts inputs and bfloat16 weights to 16-bit integers, which x86 multiplies at twice the rate of floats.

Each group of a row's inputs is scaled to integers whose Euclidean norm is at most `MAX_NORM`. So is each group of an
output's bfloat16 weights, and codes of 4 or 8 bits are smaller still. By Cauchy-Schwarz a group's dot product then
fits in 32 bits, so it is exact. The groups are summed in float32. A typical input keeps 12 bits, where bfloat16 has 8,
and all but the smallest bfloat16 weights are kept exactly.
"""

import math

import numpy as np
from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.grouped_linear import columns_and_groups
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast, nearest_integer
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, store
from crosswind_cpu.kernels.linear import ADD, locate_output, panel_outputs
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import largest_lane, load_up_to, maximum, sum_of_lanes

GROUP_SIZE = 256
"""For bfloat16 weights, and for codes that have one scale for a whole row."""
MAX_GROUP_SIZE = 1024  # in a longer group, inputs would keep too few bits
MAX_NORM = 46300  # the square root of 2 ** 31, less what rounding can add
_BY_NORM, _BY_LARGEST = np.float32(MAX_NORM**-2), np.float32(32767**-2)


@helper
def _smallest_scale(values: Pointer, count: int) -> float:
    """The smallest scale at which the integers stay within their bounds. It is not finite if a value is not."""
    squares = largest = broadcast(1e-26, LANES)  # so that a group of zeros has a scale above 0
    for k in range(0, count, LANES):
        vector = load_up_to(values + k, count - k, 0.0)
        square = vector * vector
        squares, largest = squares + square, maximum(largest, square)
    by_norm, by_largest = sum_of_lanes(squares) * _BY_NORM, largest_lane(largest) * _BY_LARGEST
    return math.sqrt(by_largest if by_norm < by_largest else by_norm)


@Kernel
def pack_weights(panel: int, out: Pointer, scales: Pointer, weight: Pointer, outputs: int, inputs: int) -> None:
    """From [outputs, inputs], into zeroed memory. Scales are powers of two, so they change no significant bit."""
    (first, count), (columns, groups) = panel_outputs(panel, outputs), columns_and_groups(inputs, GROUP_SIZE)
    for lane in range(count):
        row, destination = weight + (first + lane) * inputs, out + (panel * columns * LANES + 2 * lane)
        for group in range(groups):
            start, stop = group * GROUP_SIZE, min((group + 1) * GROUP_SIZE, inputs)
            scale = _smallest_scale(row + start, stop - start)
            if math.isfinite(scale):
                scale = float32(2.0 ** math.ceil(math.log2(scale)))
                inverse = float32(1) / scale
                for k in range(start, stop):
                    destination[(k & ~1) * LANES + (k & 1)] = round(row[k] * inverse)
            scales[(panel * groups + group) * LANES + lane] = scale


@Kernel
def convert_inputs(row: int, out: Pointer, group_stats: Pointer, x: Pointer, inputs: int, group_size: int) -> None:
    """From [rows, inputs] to the integers, [rows, columns], and the `group_stats` that `grouped_linear` takes."""
    columns, groups = columns_and_groups(inputs, group_size)
    out, group_stats, x = out + row * columns, group_stats + 2 * row * groups, x + row * inputs
    for group in range(groups):
        start, stop = group * group_size, min((group + 1) * group_size, inputs)
        scale, sums = _smallest_scale(x + start, stop - start), broadcast(0.0, LANES)
        for k in range(start, stop, LANES):
            integers = nearest_integer(load_up_to(x + k, stop - k, 0.0) * (float32(1) / scale))
            sums += integers
            if k + LANES <= columns:
                store(out + k, integers)
            else:
                for lane in range(columns - k):
                    out[k + lane] = int(integers[lane])
        group_stats[2 * group], group_stats[2 * group + 1] = scale, sum_of_lanes(sums)


@Kernel
def embed_fixed_point(
    token: int, out: Pointer, ids: Pointer, entries: int, epilogue: int, width: int, weight: Pointer, scales: Pointer
) -> None:
    (panel, lane), (columns, groups) = locate_output(ids[token], entries), columns_and_groups(width, GROUP_SIZE)
    out, weight = out + token * width, weight + (panel * columns * LANES + 2 * lane)
    for k in range(width):
        scale = scales[(panel * groups + k // GROUP_SIZE) * LANES + lane]
        out[k] = float32(weight[(k & ~1) * LANES + (k & 1)]) * scale + (out[k] if epilogue == ADD else float32(0))
