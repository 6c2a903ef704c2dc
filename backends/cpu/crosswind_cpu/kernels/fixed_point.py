"""Converts inputs and bfloat16 weights to 16-bit integers, which x86 multiplies at twice the rate of floats.

Each group of a row's inputs is scaled to integers whose Euclidean norm is at most `MAX_NORM`. So is each group of an
output's bfloat16 weights, and quantised weights are smaller still. By Cauchy-Schwarz a group's dot product then
fits in 32 bits, so it is exact. The groups are summed in float32. A typical input keeps 12 bits, where bfloat16 has 8,
and all but the smallest bfloat16 weights are kept exactly.

The values of a group share one scale, so a large value takes bits from the others. Three things limit that loss:
- Each column of bfloat16 weights is divided by a power of two near its mean size, and its input is multiplied by it.
- A matrix whose weights would still lose too many bits is not converted.
- An input that would leave its group too few bits is an outlier. It is taken out, and multiplied in float32.
"""

import math

import numpy as np
from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper, inlined
from crosswind_cpu.kernels.grouped_linear import columns_and_groups
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast, nearest_integer, where_less
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, load, stack_floats, store
from crosswind_cpu.kernels.linear import ADD, locate_output, panel_outputs
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import largest_lane, load_up_to, maximum, sum_of_lanes

GROUP_SIZE = 256
"""For bfloat16 weights, and for codes that have one scale for a whole row."""
MAX_GROUP_SIZE = 1024  # in a longer group, inputs would keep too few bits
MAX_NORM = 46300  # the square root of 2 ** 31, less what rounding can add
_BY_NORM, _BY_LARGEST = np.float32(MAX_NORM**-2), np.float32(32767**-2)


@inlined
def _scale_columns(values: Pointer, source: Pointer, factors: Pointer, count: int) -> None:
    """Fill `values` with `source * factors`, and pad it with zeros to whole vectors. The helpers below rely on that."""
    for k in range(0, count, LANES):
        store(values + k, load_up_to(source + k, count - k, 0.0) * load_up_to(factors + k, count - k, 0.0))


@helper
def _smallest_scale(values: Pointer, count: int) -> float:
    """The smallest scale at which the integers stay within their bounds. It is not finite if a value is not."""
    squares = largest = broadcast(1e-26, LANES)  # so that a group of zeros has a scale above 0
    for k in range(0, count, LANES):
        square = load(values + k, LANES) * load(values + k, LANES)
        squares, largest = squares + square, maximum(largest, square)
    by_norm, by_largest = sum_of_lanes(squares) * _BY_NORM, largest_lane(largest) * _BY_LARGEST
    return math.sqrt(by_largest if by_norm < by_largest else by_norm)


@helper
def _weight_scale(values: Pointer, count: int) -> float:
    """A power of two, so that dividing by it changes no significant bit."""
    return float32(2.0 ** np.ceil(math.log2(_smallest_scale(values, count))))


@inlined
def _keeps_precision(values: Pointer, count: int, scale: float) -> bool:
    """Whether a quarter of the nonzero values get over 8 bits. Normally distributed ones then beat bfloat16's error."""
    limit, balance = float32(256) * scale, broadcast(0.0, LANES)
    for k in range(0, count, LANES):
        square = load(values + k, LANES) * load(values + k, LANES)
        balance += where_less(square, limit * limit, where_less(0.0, square, -1.0, 0.0), 3.0)
    return sum_of_lanes(balance) >= 0


@Kernel
def find_column_scales(group: int, column_scales: Pointer, weight: Pointer, outputs: int, inputs: int) -> None:
    """For each column of [outputs, inputs], the power of two that is nearest to its mean size. It starts from zeros."""
    start, stop = group * GROUP_SIZE, min((group + 1) * GROUP_SIZE, inputs)
    for row in range(outputs):
        for k in range(start, stop):
            column_scales[k] += abs(weight[row * inputs + k])
    for k in range(start, stop):
        mean = column_scales[k] / outputs
        column_scales[k] = 2.0 ** round(math.log2(mean)) if 1e-30 < mean < 1e30 else 1.0


@Kernel
def check_weights(group: int, fits: Pointer, weight: Pointer, factors: Pointer, outputs: int, inputs: int) -> None:
    """Whether each row and each column of a group, times `factors`, keeps its precision. `fits` starts from zeros.

    Rounding changes about 1% of weights by over 1/32, because they are near 0 by chance. If it does so to a far larger
    share of a column, that column is small by design in some rows, and may meet large inputs.
    """
    start, count = group * GROUP_SIZE, min(GROUP_SIZE, inputs - group * GROUP_SIZE)
    values, changed = stack_floats(GROUP_SIZE), stack_floats(GROUP_SIZE)
    for k in range(GROUP_SIZE):
        changed[k] = 0.0
    for row in range(outputs):
        _scale_columns(values, weight + (row * inputs + start), factors + start, count)
        scale = _weight_scale(values, count)
        if not math.isfinite(scale) or not _keeps_precision(values, count, scale):
            return
        for k in range(0, count, LANES):
            exact = load(values + k, LANES) * (float32(1) / scale)
            error = (nearest_integer(exact) - exact) * 32.0
            store(changed + k, load(changed + k, LANES) + where_less(exact * exact, error * error, 1.0, 0.0))
    for k in range(count):
        if changed[k] > 3 + outputs / 16:
            return
    fits[group] = 1


@Kernel
def pack_weights(
    panel: int, out: Pointer, scales: Pointer, weight: Pointer, factors: Pointer, outputs: int, inputs: int
) -> None:
    """From [outputs, inputs], with each column times its factor, into zeroed memory."""
    (first, lanes), (columns, groups) = panel_outputs(panel, outputs), columns_and_groups(inputs, GROUP_SIZE)
    values = stack_floats(GROUP_SIZE)
    for group in range(groups):
        start, count = group * GROUP_SIZE, min(GROUP_SIZE, inputs - group * GROUP_SIZE)
        for lane in range(lanes):
            _scale_columns(values, weight + ((first + lane) * inputs + start), factors + start, count)
            scale = scales[(panel * groups + group) * LANES + lane] = _weight_scale(values, count)
            destination, inverse = out + ((panel * columns + start) * LANES + 2 * lane), float32(1) / scale
            for k in range(count):
                destination[(k & ~1) * LANES + (k & 1)] = int(np.rint(values[k] * inverse))


@Kernel
def convert_inputs(
    row: int,
    out: Pointer,
    group_stats: Pointer,
    outliers: Pointer,
    x: Pointer,
    column_scales: Pointer,
    rows: int,
    inputs: int,
    group_size: int,
) -> None:
    """From [rows, inputs] to the integers, [rows, columns], and the `group_stats` and `outliers` that go with them."""
    columns, groups = columns_and_groups(inputs, group_size)
    out, group_stats, outlier = out + row * columns, group_stats + 2 * row * groups, outliers + 2 * row
    values = stack_floats(MAX_GROUP_SIZE)
    for group in range(groups):
        start, count = group * group_size, min(group_size, inputs - group * group_size)
        _scale_columns(values, x + (row * inputs + start), column_scales + start, count)
        scale, sums = _smallest_scale(values, count), broadcast(0.0, LANES)
        while not _keeps_precision(values, count, scale):
            largest = 0
            for k in range(count):
                largest = k if abs(values[k]) > abs(values[largest]) else largest
            outlier[0], outlier[1], values[largest] = start + largest, values[largest], 0.0
            outlier, scale = outlier + 2 * rows, _smallest_scale(values, count)
        for k in range(0, count, LANES):
            integers = nearest_integer(load(values + k, LANES) * (float32(1) / scale))
            sums += integers
            if start + k + LANES <= columns:
                store(out + (start + k), integers)
            else:
                for lane in range(columns - start - k):
                    out[start + k + lane] = int(integers[lane])
        group_stats[2 * group], group_stats[2 * group + 1] = scale, sum_of_lanes(sums)
    outlier[0] = -1.0


@Kernel
def embed_fixed_point(
    token: int,
    out: Pointer,
    ids: Pointer,
    entries: int,
    epilogue: int,
    width: int,
    weight: Pointer,
    scales: Pointer,
    column_scales: Pointer,
) -> None:
    (panel, lane), (columns, groups) = locate_output(ids[token], entries), columns_and_groups(width, GROUP_SIZE)
    out, weight = out + token * width, weight + (panel * columns * LANES + 2 * lane)
    for k in range(width):
        scale = scales[(panel * groups + k // GROUP_SIZE) * LANES + lane] * column_scales[k]
        out[k] = float32(weight[(k & ~1) * LANES + (k & 1)]) * scale + (out[k] if epilogue == ADD else float32(0))
