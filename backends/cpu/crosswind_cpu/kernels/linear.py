"""Linear layers: float32 rows times float weights, summed in float32.

A panel is the weights of `LANES` neighbouring outputs, and a matrix is stored as [2, pairs, inputs, LANES]. A tile of
rows reads a panel once, and keeps its sums in registers. A task takes a pair of panels, one from each half of the
outputs: a core reads two streams of memory faster than one, and an MLP's halves are its gate and up projections.

Each output is summed in the order of its inputs, so a row's result does not depend on the other rows of the batch.
"""

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper, inlined
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, load, prefetch, stack_floats
from crosswind_cpu.kernels.intrinsics.tiles import Tile, add_outer
from crosswind_cpu.kernels.target import LANES, PAIRED_ROWS, TILE_ROWS
from crosswind_cpu.kernels.vectors import activate, load_up_to, specialise_on_rows, store_tile, store_up_to

STORE, ADD = -2, -1
"""Epilogues: store the product, or add it to the output. An activation is one too: the first half gates the second."""

BLOCK_ROWS = 8 * TILE_ROWS  # the rows of one task, which stay in the level 2 cache from one task to the next
PREFETCH_DISTANCE = 512  # in weights
TILE_SIZE = TILE_ROWS * LANES
TWO_TILES = 2 * TILE_SIZE


@inlined
def split_outputs(outputs: int) -> tuple[int, int]:
    """The output at which the second half begins, and the number of panels in each half."""
    middle = (outputs + 1) // 2
    return middle, (middle + LANES - 1) // LANES


@inlined
def locate_output(output: int, outputs: int) -> tuple[int, int]:
    """Its panel and its lane."""
    middle, pairs = split_outputs(outputs)
    return divmod(output // middle * pairs * LANES + output % middle, LANES)


@inlined
def panel_outputs(panel: int, outputs: int) -> tuple[int, int]:
    """A panel's first output, and how many it has. Its other lanes are padding."""
    middle, pairs = split_outputs(outputs)
    first = panel * LANES if panel < pairs else middle + (panel - pairs) * LANES
    return first, min(LANES, (middle if panel < pairs else outputs) - first)


@Kernel
def pack(panel: int, out: Pointer, weight: Pointer, outputs: int, inputs: int) -> None:
    """From [outputs, inputs], into zeroed memory."""
    first, count = panel_outputs(panel, outputs)
    for k in range(inputs):
        for lane in range(count):
            out[(panel * inputs + k) * LANES + lane] = weight[(first + lane) * inputs + k]


@specialise_on_rows
def _multiply(
    zero_tile: Tile,
    out: Pointer,
    x: Pointer,
    x_stride: int,
    inputs: int,
    panel: Pointer,
    half: int,
    ahead: Pointer,
    ahead_step: int,
) -> None:
    """A tile of `x` times a pair of panels, `half` weights apart. It also prefetches from `ahead` onwards."""
    paired = len(zero_tile) <= PAIRED_ROWS
    for side in range(1 if paired else 2):
        first = second = zero_tile
        for k in range(inputs):
            prefetch(ahead + (side * half + k * ahead_step))
            first = add_outer(first, x + k, x_stride, load(panel + (side * half + k * LANES), LANES))
            if paired:
                prefetch(ahead + (half + k * ahead_step))
                second = add_outer(second, x + k, x_stride, load(panel + (half + k * LANES), LANES))
        store_tile(out + side * TILE_SIZE, LANES, first)
        if paired:
            store_tile(out + TILE_SIZE, LANES, second)


@helper
def apply_epilogue(
    out: Pointer, stride: int, rows: int, sums: Pointer, bias: Pointer, pair: int, outputs: int, epilogue: int
) -> None:
    """Add the bias to a pair of panels' sums, [2, TILE_ROWS, LANES], and write them to their columns of `out`."""
    _, pairs = split_outputs(outputs)
    gated = epilogue >= 0
    for side in range(1 if gated else 2):
        first, count = panel_outputs(side * pairs + pair, outputs)
        biases = bias + (side * pairs + pair) * LANES
        for row in range(rows):
            destination, row_sums = out + (row * stride + first), sums + (side * TILE_SIZE + row * LANES)
            result = load(row_sums, LANES) + load(biases, LANES)
            if gated:
                up = load(row_sums + TILE_SIZE, LANES) + load(biases + pairs * LANES, LANES)
                result = activate(result, up, epilogue)
            elif epilogue == ADD:
                result += load_up_to(destination, count, 0.0)
            store_up_to(destination, count, result)


@inlined
def split_block(block: int, rows: int) -> tuple[int, int, int]:
    """A block's first row, its number of rows, and the number of tiles that they are divided into."""
    count = min(BLOCK_ROWS, rows - block * BLOCK_ROWS)
    return block * BLOCK_ROWS, count, (count + TILE_ROWS - 1) // TILE_ROWS


@Kernel
def linear(
    task: int,
    out: Pointer,
    out_stride: int,
    rows: int,
    outputs: int,
    epilogue: int,
    bias: Pointer,
    x: Pointer,
    x_stride: int,
    x_head_stride: int,
    out_head_stride: int,
    inputs: int,
    weight: Pointer,
) -> None:
    """A task is one pair of panels for one block of rows. If there are several heads, each has its own matrix."""
    _, pairs = split_outputs(outputs)
    head, task = divmod(task, (rows + BLOCK_ROWS - 1) // BLOCK_ROWS * pairs)
    block, pair = divmod(task, pairs)
    size = inputs * LANES
    out, x, panel = out + head * out_head_stride, x + head * x_head_stride, weight + (2 * head * pairs + pair) * size
    first_row, block_rows, tiles = split_block(block, rows)
    sums, ahead_step = stack_floats(TWO_TILES), -(-LANES // tiles)
    for tile in range(tiles):
        start, end = first_row + block_rows * tile // tiles, first_row + block_rows * (tile + 1) // tiles
        # A single tile prefetches just ahead of itself. Several tiles each prefetch a part of the next task's panels.
        ahead = panel + (PREFETCH_DISTANCE if tiles == 1 else size + size * tile // tiles)
        _multiply(end - start, sums, x + start * x_stride, x_stride, inputs, panel, pairs * size, ahead, ahead_step)
        apply_epilogue(out + start * out_stride, out_stride, end - start, sums, bias, pair, outputs, epilogue)


@Kernel
def embed(token: int, out: Pointer, ids: Pointer, entries: int, epilogue: int, width: int, weight: Pointer) -> None:
    """Reads the embedding out of its panels, so that a tied head needs no second copy."""
    panel, lane = locate_output(ids[token], entries)
    out, weight = out + token * width, weight + (panel * width * LANES + lane)
    for k in range(width):
        out[k] = weight[k * LANES] + (out[k] if epilogue == ADD else float32(0))
