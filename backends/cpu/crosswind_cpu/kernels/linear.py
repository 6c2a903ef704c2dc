"""Linear layers: float32 rows times float weights, summed in float32.

Weights lie in panels, [2, pairs, inputs, PANEL]. A tile of rows walks down a panel once, and keeps its sums in
registers. A task takes one panel from each half of the outputs, for two reasons: a core reads two streams of memory
faster than one, and the halves of an MLP's first matrix are the gate and what it gates.

Each output is summed in the order of its inputs, so a row's result does not depend on the rows beside it.
"""

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper, inlined
from crosswind_cpu.kernels.intrinsics import Pointer, Tile, add_outer, load, prefetch, stack_floats
from crosswind_cpu.kernels.target import LANES, PANEL, TILE_ROWS
from crosswind_cpu.kernels.vectors import for_any_height, load_up_to, silu, store_tile, store_up_to

STORE, ADD, GATE = range(3)
"""What becomes of a product: it is the output, is added to the output, or gives `silu(first half) * second half`."""

BLOCK_ROWS = 8 * TILE_ROWS  # the rows of one task, which stay in the level 2 cache from one task to the next
PAIRED_ROWS = 2  # so few rows wait for memory, and have the registers to walk down both panels at once
PREFETCH_AHEAD = 512  # in weights
TILE = TILE_ROWS * PANEL
TWO_TILES = 2 * TILE


@inlined
def halves(outputs: int) -> tuple[int, int]:
    """The output at which the second half begins, and the number of panels in each half."""
    middle = (outputs + 1) // 2
    return middle, (middle + PANEL - 1) // PANEL


@Kernel
def pack(panel: int, out: Pointer, weight: Pointer, outputs: int, inputs: int) -> None:
    """From [outputs, inputs]."""
    middle, pairs = halves(outputs)
    side, pair = divmod(panel, pairs)
    first, end = side * middle + pair * PANEL, outputs if side else middle
    for k in range(inputs):
        for lane in range(PANEL):
            row = first + lane
            out[(panel * inputs + k) * PANEL + lane] = weight[row * inputs + k] if row < end else float32(0)


@for_any_height(PANEL)
def _multiply(
    blank: Tile, out: Pointer, x: Pointer, inputs: int, panel: Pointer, half: int, ahead: Pointer, pace: int
) -> None:
    """A tile of `x` times a pair of panels, `half` weights apart. Meanwhile it fetches from `ahead` at that pace."""
    if len(blank) <= PAIRED_ROWS:
        first = second = blank
        for k in range(inputs):
            prefetch(ahead + k * pace)
            prefetch(ahead + (half + k * pace))
            first = add_outer(first, x + k, inputs, load(panel + k * PANEL, PANEL))
            second = add_outer(second, x + k, inputs, load(panel + (half + k * PANEL), PANEL))
        store_tile(out, PANEL, first)
        store_tile(out + TILE, PANEL, second)
    else:
        for side in range(2):
            sums = blank
            for k in range(inputs):
                prefetch(ahead + (side * half + k * pace))
                sums = add_outer(sums, x + k, inputs, load(panel + (side * half + k * PANEL), PANEL))
            store_tile(out + side * TILE, PANEL, sums)


@helper
def finish(
    out: Pointer, stride: int, rows: int, sums: Pointer, bias: Pointer, pair: int, outputs: int, ending: int
) -> None:
    """Write some rows' sums for a pair of panels, [2, TILE_ROWS, PANEL], to their places in those rows of `out`."""
    middle, pairs = halves(outputs)
    for side in range(1 if ending == GATE else 2):
        first, end = side * middle + pair * PANEL, outputs if side else middle
        for lane in range(0, min(end - first, PANEL), LANES):
            count, biases = end - first - lane, bias + ((side * pairs + pair) * PANEL + lane)
            for row in range(rows):
                place, row_sums = out + (row * stride + first + lane), sums + (side * TILE + row * PANEL + lane)
                result = load(row_sums, LANES) + load(biases, LANES)
                if ending == GATE:
                    result = silu(result) * (load(row_sums + TILE, LANES) + load(biases + pairs * PANEL, LANES))
                elif ending == ADD:
                    result += load_up_to(place, count, 0.0)
                store_up_to(place, count, result)


@inlined
def tiles_of(block: int, rows: int) -> tuple[int, int, int]:
    """A block's first row, its number of rows, and the number of tiles that share them out evenly."""
    count = min(BLOCK_ROWS, rows - block * BLOCK_ROWS)
    return block * BLOCK_ROWS, count, (count + TILE_ROWS - 1) // TILE_ROWS


@Kernel
def linear(
    task: int,
    out: Pointer,
    out_stride: int,
    rows: int,
    outputs: int,
    ending: int,
    bias: Pointer,
    x: Pointer,
    inputs: int,
    weight: Pointer,
) -> None:
    """A task is one pair of panels for one block of rows."""
    _, pairs = halves(outputs)
    block, pair = divmod(task, pairs)
    size = inputs * PANEL
    panel = weight + pair * size
    first_row, block_rows, tiles = tiles_of(block, rows)
    sums = stack_floats(TWO_TILES)
    for tile in range(tiles):
        start, end = first_row + block_rows * tile // tiles, first_row + block_rows * (tile + 1) // tiles
        # A lone tile fetches just ahead of itself. Several share out the fetching of the next task's panels.
        ahead = panel + (PREFETCH_AHEAD if tiles == 1 else size + size * tile // tiles)
        _multiply(end - start, sums, x + start * inputs, inputs, panel, pairs * size, ahead, -(-PANEL // tiles))
        finish(out + start * out_stride, out_stride, end - start, sums, bias, pair, outputs, ending)


@Kernel
def embed(token: int, out: Pointer, ids: Pointer, entries: int, ending: int, width: int, weight: Pointer) -> None:
    """Reads the embedding out of its panels, so that a tied head needs no second copy."""
    middle, pairs = halves(entries)
    side, within = divmod(ids[token], middle)
    pair, lane = divmod(within, PANEL)
    out, panel = out + token * width, weight + (side * pairs + pair) * width * PANEL
    for k in range(width):
        out[k] = panel[k * PANEL + lane] + (out[k] if ending == ADD else float32(0))
