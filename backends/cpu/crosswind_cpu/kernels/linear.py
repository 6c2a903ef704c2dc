"""Linear layers: float32 rows times packed weights, summed in float32.

Weights lie in panels, [2, pairs, inputs, PANEL]. A tile of rows walks down a panel once, and keeps its sums in
registers. A task takes one panel from each half, for two reasons: a core reads two streams of memory faster than
one, and the halves of an MLP's first matrix are the gate and what it gates.

Each output is summed in the order of its inputs, so a row's result does not depend on the rows beside it.
"""

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.intrinsics import Pointer, Tile, add_outer, load, load_panel, prefetch, stack_floats, store
from crosswind_cpu.kernels.target import LANES, PANEL, TILE_ROWS
from crosswind_cpu.kernels.vectors import exp, for_any_height, load_up_to, store_tile

STORE, ADD, GATE = range(3)
"""What becomes of a product: it is the output, is added to the output, or gives `silu(first half) * second half`."""

BLOCK_ROWS = 8 * TILE_ROWS  # the rows of one task, which stay in the level 2 cache from one task to the next
PAIRED_ROWS = 2  # so few rows wait for memory, and have the registers to walk down both panels at once
PREFETCH_AHEAD = 512  # in weights
_TILE = TILE_ROWS * PANEL
_TWO_TILES = 2 * _TILE


@Kernel
def pack(panel: int, out: Pointer, weight: Pointer, rows: int, inputs: int, pairs: int, middle: int, mix: int) -> None:
    """From [rows, inputs], whose second half begins at `middle`. `mix` asks for `load_panel`'s order of bfloat16."""
    side, pair = divmod(panel, pairs)
    first, end = side * middle + pair * PANEL, rows if side else middle
    for k in range(inputs):
        for lane in range(PANEL):
            row = first + (lane // 2 + lane % 2 * (PANEL // 2) if mix else lane)
            out[(panel * inputs + k) * PANEL + lane] = weight[row * inputs + k] if row < end else float32(0)


@for_any_height(PANEL)
def _multiply(
    zeros: Tile, out: Pointer, x: Pointer, inputs: int, panel: Pointer, half: int, ahead: Pointer, pace: int
) -> None:
    """A tile of `x` times a pair of panels, `half` weights apart. Meanwhile it fetches from `ahead` at that pace."""
    if len(zeros) <= PAIRED_ROWS:
        first = second = zeros
        for k in range(inputs):
            prefetch(ahead + k * pace)
            prefetch(ahead + (half + k * pace))
            first = add_outer(first, x + k, inputs, load_panel(panel + k * PANEL))
            second = add_outer(second, x + k, inputs, load_panel(panel + (half + k * PANEL)))
        store_tile(out, PANEL, first)
        store_tile(out + _TILE, PANEL, second)
    else:
        for side in range(2):
            sums = zeros
            for k in range(inputs):
                prefetch(ahead + (side * half + k * pace))
                sums = add_outer(sums, x + k, inputs, load_panel(panel + (side * half + k * PANEL)))
            store_tile(out + side * _TILE, PANEL, sums)


@helper
def _finish(out: Pointer, count: int, sums: Pointer, bias: Pointer, up_bias: Pointer, ending: int) -> None:
    """One row of one panel, of which `count` outputs exist."""
    for column in range(0, min(count, PANEL), LANES):
        result = load(sums + column, LANES) + load(bias + column, LANES)
        if ending == GATE:
            up = load(sums + (_TILE + column), LANES) + load(up_bias + column, LANES)
            result = result * up / (1.0 + exp(0.0 - result))
        elif ending == ADD:
            result += load_up_to(out + column, count - column, 0.0)
        if column + LANES <= count:
            store(out + column, result)
        else:
            for lane in range(count - column):
                out[column + lane] = result[lane]


@Kernel
def linear(
    task: int,
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: int,
    inputs: int,
    outputs: int,
    pairs: int,
    ending: int,
) -> None:
    """A task is one pair of panels for one block of rows."""
    block, pair = divmod(task, pairs)
    size = inputs * PANEL
    panel = weight + pair * size
    first_row = block * BLOCK_ROWS
    block_rows = min(BLOCK_ROWS, rows - first_row)
    tiles = (block_rows + TILE_ROWS - 1) // TILE_ROWS
    sums = stack_floats(_TWO_TILES)
    for tile in range(tiles):
        start, end = first_row + block_rows * tile // tiles, first_row + block_rows * (tile + 1) // tiles
        # A lone tile fetches just ahead of itself. Several share out the fetching of the next task's panels.
        ahead = panel + (PREFETCH_AHEAD if tiles == 1 else size + size * tile // tiles)
        _multiply(end - start, sums, x + start * inputs, inputs, panel, pairs * size, ahead, -(-PANEL // tiles))
        for side in range(1 if ending == GATE else 2):
            column = (side * pairs + pair) * PANEL
            for row in range(start, end):
                place, row_sums = out + (row * outputs + column), sums + (side * _TILE + (row - start) * PANEL)
                _finish(place, outputs - column, row_sums, bias + column, bias + (pairs * PANEL + column), ending)


@Kernel
def embed(token: int, out: Pointer, input_ids: Pointer, weight: Pointer, width: int) -> None:
    """Reads the embedding out of its panels, so that a tied head needs no second copy."""
    panel, lane = divmod(input_ids[token], PANEL)
    for k in range(width):
        out[token * width + k] = load_panel(weight + (panel * width + k) * PANEL)[lane]
