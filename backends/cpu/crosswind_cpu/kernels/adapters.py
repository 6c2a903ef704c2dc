"""LoRA's two small products. Each token uses the matrices of its own slot, and one in slot -1 is passed over."""

from crosswind_cpu.kernels.compiler import Kernel
from crosswind_cpu.kernels.intrinsics import Pointer, broadcast, load, multiply_add, turn_lanes
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import load_up_to, sum_of_lanes

RANKS_AT_ONCE = 8  # every rank is a multiple
OUTPUTS_AT_ONCE = 256


@Kernel
def shrink(
    task: int, out: Pointer, x: Pointer, slots: Pointer, a: Pointer, tokens: int, ranks: int, inputs: int
) -> None:
    """From [tokens, inputs] to [tokens, ranks], by `a` [slots, ranks, inputs]. A task is some ranks of one token."""
    chunk, token = divmod(task, tokens)
    if slots[token] < 0:
        return
    for rank in range(chunk * RANKS_AT_ONCE, (chunk + 1) * RANKS_AT_ONCE, 2):
        first = second = broadcast(0.0, LANES)
        row = a + (slots[token] * ranks + rank) * inputs
        for k in range(0, inputs, LANES):
            values = load_up_to(x + (token * inputs + k), inputs - k, 0.0)
            first = multiply_add(load_up_to(row + k, inputs - k, 0.0), values, first)
            second = multiply_add(load_up_to(row + (inputs + k), inputs - k, 0.0), values, second)
        out[token * ranks + rank], out[token * ranks + rank + 1] = sum_of_lanes(first), sum_of_lanes(second)


@Kernel
def expand(
    task: int,
    out: Pointer,
    narrow: Pointer,
    narrow_stride: int,
    slots: Pointer,
    b: Pointer,
    tokens: int,
    rank: int,
    outputs: int,
    start: int,
    end: int,
) -> None:
    """Add `narrow` times `b` [slots, outputs, rank] to outputs `start` to `end`. A task is some of one token's."""
    chunk, token = divmod(task, tokens)
    if slots[token] < 0:
        return
    first, narrow = start + chunk * OUTPUTS_AT_ONCE, narrow + token * narrow_stride
    for output in range(first, min(first + OUTPUTS_AT_ONCE, end)):
        row, sums = b + (slots[token] * outputs + output) * rank, broadcast(0.0, RANKS_AT_ONCE)
        for k in range(0, rank, RANKS_AT_ONCE):
            sums = multiply_add(load(row + k, RANKS_AT_ONCE), load(narrow + k, RANKS_AT_ONCE), sums)
        sums += turn_lanes(sums, 4)
        sums += turn_lanes(sums, 2)
        out[token * outputs + output] += sums[0] + sums[1]
