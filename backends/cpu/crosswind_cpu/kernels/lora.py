"""LoRA's two small products. Each token uses the matrices of its own slot. A token with slot -1 is skipped."""

from crosswind_cpu.kernels.compiler import Kernel
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast, multiply_add, rotate_lanes
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, load
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import load_up_to, sum_of_lanes

LORA_RANK_MULTIPLE = 8  # adapters are padded to a multiple of this
OUTPUTS_PER_TASK = 256


@Kernel
def shrink(
    task: int, out: Pointer, x: Pointer, slots: Pointer, a: Pointer, tokens: int, width: int, inputs: int
) -> None:
    """From [tokens, inputs] to [tokens, width], by `a` [slots, width, inputs]. A task is 8 outputs of one token."""
    chunk, token = divmod(task, tokens)
    if slots[token] < 0:
        return
    for output in range(chunk * LORA_RANK_MULTIPLE, (chunk + 1) * LORA_RANK_MULTIPLE, 2):
        first = second = broadcast(0.0, LANES)
        row = a + (slots[token] * width + output) * inputs
        for k in range(0, inputs, LANES):
            values = load_up_to(x + (token * inputs + k), inputs - k, 0.0)
            first = multiply_add(load_up_to(row + k, inputs - k, 0.0), values, first)
            second = multiply_add(load_up_to(row + (inputs + k), inputs - k, 0.0), values, second)
        out[token * width + output], out[token * width + output + 1] = sum_of_lanes(first), sum_of_lanes(second)


@Kernel
def expand(
    task: int,
    out: Pointer,
    shrunk: Pointer,
    shrunk_stride: int,
    slots: Pointer,
    b: Pointer,
    tokens: int,
    lora_rank: int,
    outputs: int,
    start: int,
    end: int,
) -> None:
    """Add `shrunk` times `b` [slots, outputs, lora_rank] to the outputs from `start` to `end`."""
    chunk, token = divmod(task, tokens)
    if slots[token] < 0:
        return
    first, shrunk = start + chunk * OUTPUTS_PER_TASK, shrunk + token * shrunk_stride
    for output in range(first, min(first + OUTPUTS_PER_TASK, end)):
        row, sums = b + (slots[token] * outputs + output) * lora_rank, broadcast(0.0, LORA_RANK_MULTIPLE)
        for k in range(0, lora_rank, LORA_RANK_MULTIPLE):
            sums = multiply_add(load(row + k, LORA_RANK_MULTIPLE), load(shrunk + k, LORA_RANK_MULTIPLE), sums)
        sums += rotate_lanes(sums, 4)
        sums += rotate_lanes(sums, 2)
        out[token * outputs + output] += sums[0] + sums[1]
