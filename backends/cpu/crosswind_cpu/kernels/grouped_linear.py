"""Linear layers whose weights have a scale for each group of inputs: quantised weights, and those in fixed point.

The tiles and tasks are those of `linear`. The inputs are float32, or int16 from `fixed_point`. Within a group, a tile
sums inputs times raw codes, and only then applies the group's zero point and scale:
sum((code - zero) * scale * x) = scale * (sum(code * x) - zero * sum(x)).

A panel is a series of 64-byte lines, as `add_line` reads them. Scales and zero points are [2, pairs, groups, LANES].
"""

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper, inlined
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast, from_integer_bits, multiply_add
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, load, prefetch, stack_floats, store
from crosswind_cpu.kernels.intrinsics.tiles import Tile, add_line, bits_of, has_row_scales, has_zero_points, load_codes
from crosswind_cpu.kernels.linear import TILE_SIZE, TWO_TILES, apply_epilogue, split_block, split_outputs
from crosswind_cpu.kernels.target import LANES, PAIRED_ROWS
from crosswind_cpu.kernels.vectors import load_up_to, specialise_on_rows, store_tile, sum_of_lanes

GROUP_MULTIPLE = 8
"""Every group is padded to a multiple of this many columns, so that it fills whole lines."""
_TABLE_SIZE = 16 * LANES


@inlined
def columns_and_groups(inputs: int, group_size: int) -> tuple[int, int]:
    return (inputs + GROUP_MULTIPLE - 1) // GROUP_MULTIPLE * GROUP_MULTIPLE, (inputs + group_size - 1) // group_size


@Kernel
def reorder(row: int, out: Pointer, x: Pointer, inputs: int, columns: int, order: Pointer) -> None:
    """Put a row's inputs in the order of the weights' columns. `order` is -1 for a column of padding."""
    for column in range(columns):
        out[row * columns + column] = x[row * inputs + order[column]] if order[column] >= 0 else float32(0)


@Kernel
def sum_groups(row: int, group_stats: Pointer, x: Pointer, columns: int, group_size: int) -> None:
    """The `group_stats` of float32 inputs, whose scale is 1."""
    _, groups = columns_and_groups(columns, group_size)
    for group in range(groups):
        sums, end = broadcast(0.0, LANES), min((group + 1) * group_size, columns)
        for column in range(group * group_size, end, LANES):
            sums += load_up_to(x + (row * columns + column), end - column, 0.0)
        stats = group_stats + 2 * (row * groups + group)
        stats[0], stats[1] = 1.0, sum_of_lanes(sums)


@inlined
def _add_group(
    out: Pointer, sums: Tile, x: Pointer, stats: Pointer, groups: int, scales: Pointer, zeros: Pointer, panel: Pointer
) -> None:
    prefetch(scales + 4 * LANES)
    if has_zero_points(panel):
        prefetch(zeros + 8 * LANES)
    for row in range(len(sums)):
        product = from_integer_bits(sums[row]) if bits_of(x) == 16 else sums[row]
        x_scale, x_sum, total = stats[2 * row * groups], stats[2 * row * groups + 1], out + row * LANES
        if has_zero_points(panel):
            product = multiply_add(load(zeros, LANES), -x_sum, product)
        store(total, multiply_add(product * load(scales, LANES), x_scale, load(total, LANES)))


@inlined
def _prefetch_lines(weights: Pointer, rows: int) -> int:
    """How far ahead a single tile prefetches. The distances for one or two rows were measured on Zen 3.

    With 16-bit weights, 16 lines were 6% slower than 4 on two cores. With 4-bit weights, 4 were 10% slower than 32.
    """
    if rows > 2:
        return 16
    return 4 if bits_of(weights) == 16 else 32


@inlined
def _line_size(weights: Pointer) -> int:
    """In elements of the pointer."""
    return 32 if bits_of(weights) == 16 else 64


@specialise_on_rows
def _multiply(
    zero_tile: Tile,
    out: Pointer,
    ahead: Pointer,
    ahead_step: int,
    x: Pointer,
    group_stats: Pointer,
    columns: int,
    group_size: int,
    pairs: int,
    panel: Pointer,
    scales: Pointer,
    zeros: Pointer,
    tables: Pointer,
) -> None:
    """A tile of `x` times a pair of panels. It also prefetches from `ahead` onwards."""
    bits, paired = bits_of(panel), len(zero_tile) <= PAIRED_ROWS
    _, groups = columns_and_groups(columns, group_size)
    per_line, line_size = 32 // bits, _line_size(panel)
    half, half_groups = pairs * (columns // per_line) * line_size, pairs * groups * LANES
    store_tile(out, LANES, zero_tile)
    store_tile(out + TILE_SIZE, LANES, zero_tile)
    for side in range(1 if paired else 2):
        table = tables + side * pairs * _TABLE_SIZE
        for group in range(groups):
            first = second = zero_tile
            for line in range(group * group_size // per_line, min((group + 1) * group_size, columns) // per_line):
                inputs, weights = x + line * per_line, panel + (side * half + line * line_size)
                prefetch(ahead + (side * half + line * ahead_step))
                first = add_line(first, inputs, columns, weights, table)
                if paired:
                    prefetch(ahead + (half + line * ahead_step))
                    second = add_line(second, inputs, columns, weights + half, table + pairs * _TABLE_SIZE)
            stats, offset = group_stats + 2 * group, side * half_groups + group * LANES
            _add_group(out + side * TILE_SIZE, first, x, stats, groups, scales + offset, zeros + offset, panel)
            if paired:
                offset += half_groups
                _add_group(out + TILE_SIZE, second, x, stats, groups, scales + offset, zeros + offset, panel)


@helper
def _add_outliers(
    sums: Pointer,
    outlier: Pointer,
    rows: int,
    columns: int,
    group_size: int,
    pairs: int,
    panel: Pointer,
    scales: Pointer,
    zeros: Pointer,
) -> None:
    """Add one row's outliers, each times its column of a pair of panels, to that row's sums."""
    bits, (_, groups) = bits_of(panel), columns_and_groups(columns, group_size)
    per_line = 32 // bits
    while outlier[0] >= 0:
        column = int(outlier[0])
        for side in range(2):
            line = panel + (side * pairs * columns + column) // per_line * _line_size(panel)
            codes = load_codes(line, column % 2 * 16 + column % per_line // 2 * bits)
            offset, total = (side * pairs * groups + column // group_size) * LANES, sums + side * TILE_SIZE
            if has_zero_points(panel):
                codes -= load(zeros + offset, LANES)
            store(total, multiply_add(codes * load(scales + offset, LANES), outlier[1], load(total, LANES)))
        outlier = outlier + 2 * rows


@Kernel
def grouped_linear(
    task: int,
    out: Pointer,
    out_stride: int,
    rows: int,
    outputs: int,
    epilogue: int,
    bias: Pointer,
    x: Pointer,
    group_stats: Pointer,
    outliers: Pointer,
    inputs: int,
    group_size: int,
    weights: Pointer,
    scales: Pointer,
    zeros: Pointer,
    tables: Pointer,
    row_scales: Pointer,
) -> None:
    """`group_stats` is [rows, groups, 2]: the scale and the sum of each group of `x`.

    `outliers` is [any number, rows, (column, value)]: the inputs that int16 `x` lacks. A column of -1 ends a row's.
    `tables` is [2, pairs, 16, LANES], or the number 0 if there are none. `row_scales` is [2, pairs, LANES].
    It and `zeros` are read only for the kinds of weight that have them.
    """
    (_, pairs), (columns, groups) = split_outputs(outputs), columns_and_groups(inputs, group_size)
    block, pair = divmod(task, pairs)
    line_size, offset = _line_size(weights), pair * groups * LANES
    size = columns * bits_of(weights) // 32 * line_size
    panel = weights + pair * size
    matrix = columns, group_size, pairs, panel, scales + offset, zeros + offset
    first_row, block_rows, tiles = split_block(block, rows)
    sums, distance = stack_floats(TWO_TILES), _prefetch_lines(weights, block_rows)
    for tile in range(tiles):
        start, end = first_row + block_rows * tile // tiles, first_row + block_rows * (tile + 1) // tiles
        ahead = panel + (distance * line_size if tiles == 1 else size + size * tile // tiles)
        tile_inputs = x + start * columns, group_stats + 2 * start * groups
        _multiply(end - start, sums, ahead, -(-line_size // tiles), *tile_inputs, *matrix, tables + pair * _TABLE_SIZE)
        for row in range(start, end):
            if bits_of(x) == 16 and outliers[2 * row] >= 0:
                _add_outliers(sums + (row - start) * LANES, outliers + 2 * row, rows, *matrix)
            for side in range(2 if has_row_scales(weights) else 0):
                total = sums + (side * TILE_SIZE + (row - start) * LANES)
                store(total, load(total, LANES) * load(row_scales + (side * pairs + pair) * LANES, LANES))
        apply_epilogue(out + start * out_stride, out_stride, end - start, sums, bias, pair, outputs, epilogue)
