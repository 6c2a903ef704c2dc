"""Kernels that take one token at a time: norms, RoPE, activations, and other element-wise steps."""

import math

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast, multiply_add
from crosswind_cpu.kernels.intrinsics.pointers import Pointer
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import activate, load_up_to, soft_cap, store_up_to, sum_of_lanes


@helper
def dot(a: Pointer, b: Pointer, width: int) -> float:
    sums = broadcast(0.0, LANES)
    for start in range(0, width, LANES):
        sums = multiply_add(load_up_to(a + start, width - start, 0.0), load_up_to(b + start, width - start, 0.0), sums)
    return sum_of_lanes(sums)


@helper
def _normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    factor = float32(1 / math.sqrt(dot(x, x, width) / width + eps))
    for start in range(0, width, LANES):
        count = width - start
        store_up_to(
            out + start, count, load_up_to(x + start, count, 0.0) * factor * load_up_to(weight + start, count, 0.0)
        )


@Kernel
def rms_norm(
    token: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    stride: int,
    count: int,
    width: int,
    weight: Pointer,
    eps: Pointer,
) -> None:
    """On each of a token's `count` vectors: its heads, or its one hidden state. `out` may be `x`."""
    for start in range(0, count * width, width):
        _normalise(out + (token * out_stride + start), x + (token * stride + start), weight, width, eps[0])


@Kernel
def layer_norm(
    token: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    stride: int,
    count: int,
    width: int,
    weight: Pointer,
    eps: Pointer,
    bias: Pointer,
) -> None:
    for start in range(0, count * width, width):
        result, values, sums = out + (token * out_stride + start), x + (token * stride + start), broadcast(0.0, LANES)
        for index in range(0, width, LANES):
            sums += load_up_to(values + index, width - index, 0.0)
        mean = float32(sum_of_lanes(sums) / width)
        for index in range(width):
            result[index] = values[index] - mean
        _normalise(result, result, weight, width, eps[0])
        for index in range(width):
            result[index] += bias[index]


@Kernel
def apply_gate(
    token: int, out: Pointer, width: int, gate: Pointer, gate_stride: int, up: Pointer, up_stride: int, activation: int
) -> None:
    out, gate, up = out + token * width, gate + token * gate_stride, up + token * up_stride
    for start in range(0, width, LANES):
        count = width - start
        result = activate(load_up_to(gate + start, count, 0.0), load_up_to(up + start, count, 0.0), activation)
        store_up_to(out + start, count, result)


@Kernel
def apply_scalar_gate(token: int, out: Pointer, width: int, x: Pointer, inputs: int, weight: Pointer) -> None:
    """Multiply a row of `out` by the sigmoid of its row of `x` times `weight`."""
    factor = float32(1 / (1 + math.exp(-dot(x + token * inputs, weight, inputs))))
    for index in range(token * width, (token + 1) * width):
        out[index] *= factor


@Kernel
def add(token: int, out: Pointer, x: Pointer, width: int) -> None:
    for index in range(token * width, (token + 1) * width):
        out[index] += x[index]


@Kernel
def copy(
    token: int,
    out: Pointer,
    out_stride: int,
    out_head_stride: int,
    x: Pointer,
    stride: int,
    head_stride: int,
    heads: int,
    width: int,
) -> None:
    for head in range(heads):
        for index in range(width):
            out[token * out_stride + head * out_head_stride + index] = x[token * stride + head * head_stride + index]


@Kernel
def scale(token: int, x: Pointer, width: int, factor: Pointer) -> None:
    for index in range(token * width, (token + 1) * width):
        x[index] *= factor[0]


@Kernel
def scale_by_position(
    token: int, x: Pointer, stride: int, width: int, positions: Pointer, period: int, strength: Pointer
) -> None:
    factor = float32(1 + strength[0] * math.log1p(positions[token] // period))
    for index in range(token * stride, token * stride + width):
        x[index] *= factor


@Kernel
def cap_logits(token: int, x: Pointer, width: int, cap: Pointer) -> None:
    end = (token + 1) * width
    for start in range(token * width, end, LANES):
        store_up_to(x + start, end - start, soft_cap(load_up_to(x + start, end - start, 0.0), cap[0]))


@Kernel
def rotate(
    token: int, x: Pointer, stride: int, head_stride: int, heads: int, width: int, table: Pointer, positions: Pointer
) -> None:
    """RoPE in place, on the first `width` dimensions of each of a token's heads."""
    half = width // 2
    cos = table + positions[token] * width
    sin = cos + half
    for head in range(heads):
        first = x + (token * stride + head * head_stride)
        second = first + half
        for j in range(half):
            first[j], second[j] = first[j] * cos[j] - second[j] * sin[j], second[j] * cos[j] + first[j] * sin[j]


@Kernel
def sum_experts(
    token: int, out: Pointer, rows: Pointer, indices: Pointer, weights: Pointer, count: int, width: int
) -> None:
    """Add the outputs of a token's `count` experts to its row of `out`, each times its routing weight."""
    out = out + token * width
    for choice in range(token * count, (token + 1) * count):
        row, weight = rows + indices[choice] * width, weights[choice]
        for index in range(width):
            out[index] += row[index] * weight
