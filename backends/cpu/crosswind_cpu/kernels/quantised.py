"""Linear layers on quantised weights, which are turned into floats in registers.

The tiles and tasks are those of `linear`. Within a group, a tile sums inputs times bare codes, and only then are
the group's zero and scale applied: sum((code - zero) * scale * x) = scale * (sum(code * x) - zero * sum(x)).

Codes lie in panels, eight inputs at a time, as `add_codes` reads them. Scales and zeros are [2, pairs, groups, PANEL].
"""

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, inlined
from crosswind_cpu.kernels.intrinsics import (
    Pointer,
    Tile,
    add_codes,
    add_outer,
    bits_of,
    broadcast,
    load,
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
def reorder(row: int, out: Pointer, x: Pointer, inputs: int, columns: int, order: Pointer) -> None:
    """A row's inputs in the order of the codes. `order` is -1 in a column that only fills up a group."""
    for column in range(columns):
        out[row * columns + column] = x[row * inputs + order[column]] if order[column] >= 0 else float32(0)


@Kernel
def sum_groups(row: int, out: Pointer, x: Pointer, columns: int, group: int) -> None:
    """From [rows, columns] to [rows, groups]."""
    groups = (columns + group - 1) // group
    for index in range(groups):
        totals, end = broadcast(0.0, LANES), min((index + 1) * group, columns)
        for column in range(index * group, end, LANES):
            totals += load_up_to(x + (row * columns + column), end - column, 0.0)
        out[row * groups + index] = sum_of_lanes(totals)


@inlined
def _fetch_ahead(codes: Pointer) -> None:
    for line in range(0, bits_of(codes) * PANEL, _LINE_BYTES):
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
    x_sums: Pointer,
    columns: int,
    group: int,
    pairs: int,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    tables: Pointer,
) -> None:
    """A tile of `x` times a pair of panels."""
    groups, pitch = (columns + group - 1) // group, bits_of(codes) * PANEL // 8
    half, half_groups = pairs * columns * pitch, pairs * groups * PANEL
    store_tile(out, PANEL, blank)
    store_tile(out + TILE, PANEL, blank)
    for side in range(1 if len(blank) <= PAIRED_ROWS else 2):
        for index in range(groups):
            first = second = blank
            for k in range(index * group, min((index + 1) * group, columns), STEPS):
                here, table = codes + (side * half + k * pitch), tables + side * pairs * _TABLE
                _fetch_ahead(here)
                first = add_codes(first, x + k, columns, here, table)
                if len(blank) <= PAIRED_ROWS:
                    _fetch_ahead(here + half)
                    second = add_codes(second, x + k, columns, here + half, table + pairs * _TABLE)
            at = side * half_groups + index * PANEL
            _add_group(out + side * TILE, first, x_sums + index, groups, scales + at, zeros + at)
            if len(blank) <= PAIRED_ROWS:
                at += half_groups
                _add_group(out + TILE, second, x_sums + index, groups, scales + at, zeros + at)


@Kernel
def quantised_linear(
    task: int,
    out: Pointer,
    out_stride: int,
    rows: int,
    outputs: int,
    ending: int,
    bias: Pointer,
    x: Pointer,
    x_sums: Pointer,
    columns: int,
    group: int,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
    tables: Pointer,
) -> None:
    """`tables` is [2, pairs, 16, PANEL], or the number 0 where codes are their own values."""
    _, pairs = halves(outputs)
    block, pair = divmod(task, pairs)
    groups = (columns + group - 1) // group
    at = pair * groups * PANEL
    panel = codes + pair * columns * PANEL * bits_of(codes) // 8, scales + at, zeros + at, tables + pair * _TABLE
    first_row, block_rows, tiles = tiles_of(block, rows)
    sums = stack_floats(TWO_TILES)
    for tile in range(tiles):
        start, end = first_row + block_rows * tile // tiles, first_row + block_rows * (tile + 1) // tiles
        _multiply(end - start, sums, x + start * columns, x_sums + start * groups, columns, group, pairs, *panel)
        finish(out + start * out_stride, out_stride, end - start, sums, bias, pair, outputs, ending)
