"""Linear layers on quantised weights, which are decoded in registers. Activations are not quantised.

The tiles and tasks are those of `linear`. Within a group, a tile sums inputs times bare codes, and only then are
the group's zero and scale applied: sum((code - zero) * scale * x) = scale * (sum(code * x) - zero * sum(x)).
At 4 bits that leaves a mask, a conversion and a multiply-add for each vector of weights.

Codes lie in panels, eight inputs at a time, as `load_codes` reads them. Scales and zeros are [2, pairs, groups, PANEL].
"""

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, inlined
from crosswind_cpu.kernels.intrinsics import (
    Pointer,
    Tile,
    add_outer,
    broadcast,
    code_bits,
    load,
    load_codes,
    multiply_add,
    prefetch,
    stack_floats,
    store,
)
from crosswind_cpu.kernels.linear import PAIRED_ROWS, TILE, TWO_TILES, finish, halves, tiles_of
from crosswind_cpu.kernels.target import LANES, PANEL
from crosswind_cpu.kernels.vectors import for_any_height, load_up_to, store_tile, sum_of_lanes

STEPS = 8
"""Inputs whose codes lie together. Every group is a whole number of these."""
PREFETCH_BYTES = 1024
_LINE_BYTES = 64
_TABLE = 16 * PANEL


@Kernel
def arrange(
    row: int, out: Pointer, x: Pointer, inputs: int, columns: int, group: int, order: Pointer, factors: Pointer
) -> None:
    """A row as the codes want it, [columns + groups]: in their order, each input times its factor, then group sums.

    `order` is -1 in a column that only fills up a group. The `STEPS` factors undo the excess of `load_codes`.
    """
    groups = (columns + group - 1) // group
    out, x = out + row * (columns + groups), x + row * inputs
    for column in range(columns):
        out[column] = x[order[column]] if order[column] >= 0 else float32(0)
    for index in range(groups):
        totals, end = broadcast(0.0, LANES), min((index + 1) * group, columns)
        for column in range(index * group, end, LANES):
            totals += load_up_to(out + column, end - column, 0.0)
        out[columns + index] = sum_of_lanes(totals)
    for column in range(0, columns, STEPS):
        store(out + column, load(out + column, STEPS) * load(factors, STEPS))


@inlined
def _fetch_ahead(codes: Pointer) -> None:
    for line in range(0, code_bits(codes) * PANEL, _LINE_BYTES):
        prefetch(codes + (PREFETCH_BYTES + line))


@inlined
def _add_group(out: Pointer, sums: Tile, x_sums: Pointer, stride: int, scales: Pointer, zeros: Pointer) -> None:
    prefetch(scales + 8 * PANEL)
    prefetch(zeros + 8 * PANEL)
    sums, scale = add_outer(sums, x_sums, stride, 0.0 - load(zeros, PANEL)), load(scales, PANEL)
    for row in range(len(sums)):
        store(out + row * PANEL, multiply_add(sums[row], scale, load(out + row * PANEL, PANEL)))


@for_any_height(PANEL)
def _multiply(
    blank: Tile,
    out: Pointer,
    x: Pointer,
    columns: int,
    group: int,
    pairs: int,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    tables: Pointer,
) -> None:
    """A tile of arranged rows times a pair of panels."""
    groups, pitch = (columns + group - 1) // group, code_bits(codes) * PANEL // 8
    stride, half, half_groups = columns + groups, pairs * columns * pitch, pairs * groups * PANEL
    store_tile(out, PANEL, blank)
    store_tile(out + TILE, PANEL, blank)
    for side in range(1 if len(blank) <= PAIRED_ROWS else 2):
        for index in range(groups):
            first = second = blank
            for k in range(index * group, min((index + 1) * group, columns), STEPS):
                here, table = codes + (side * half + k * pitch), tables + side * pairs * _TABLE
                _fetch_ahead(here)
                if len(blank) <= PAIRED_ROWS:
                    _fetch_ahead(here + half)
                for step in range(STEPS):
                    first = add_outer(first, x + (k + step), stride, load_codes(here, step, table))
                    if len(blank) <= PAIRED_ROWS:
                        weights = load_codes(here + half, step, table + pairs * _TABLE)
                        second = add_outer(second, x + (k + step), stride, weights)
            x_sums, at = x + (columns + index), side * half_groups + index * PANEL
            _add_group(out + side * TILE, first, x_sums, stride, scales + at, zeros + at)
            if len(blank) <= PAIRED_ROWS:
                _add_group(out + TILE, second, x_sums, stride, scales + (at + half_groups), zeros + (at + half_groups))


@Kernel
def quantised_linear(
    task: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    rows: int,
    columns: int,
    outputs: int,
    ending: int,
    bias: Pointer,
    group: int,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    tables: Pointer,
) -> None:
    """`x` comes from `arrange`. `tables` is [2, pairs, 16, PANEL], or the number 0 where codes are their own values."""
    _, pairs = halves(outputs)
    block, pair = divmod(task, pairs)
    groups = (columns + group - 1) // group
    at = pair * groups * PANEL
    panel = codes + pair * columns * PANEL * code_bits(codes) // 8, scales + at, zeros + at, tables + pair * _TABLE
    first_row, block_rows, tiles = tiles_of(block, rows)
    sums = stack_floats(TWO_TILES)
    for tile in range(tiles):
        start, end = first_row + block_rows * tile // tiles, first_row + block_rows * (tile + 1) // tiles
        _multiply(end - start, sums, x + start * (columns + groups), columns, group, pairs, *panel)
        finish(out + start * out_stride, out_stride, end - start, sums, bias, pair, outputs, ending)
