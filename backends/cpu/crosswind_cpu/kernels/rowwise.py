"""Kernels that take one token at a time: norms, RoPE, activations, and other element-wise steps."""

import math

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast, multiply_add
from crosswind_cpu.kernels.intrinsics.pointers import Pointer
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import gelu, load_up_to, silu, soft_cap, store_up_to, sum_of_lanes


@helper
def _normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = broadcast(0.0, LANES)
    for start in range(0, width, LANES):
        values = load_up_to(x + start, width - start, 0.0)
        squares = multiply_add(values, values, squares)
    factor = float32(1 / math.sqrt(sum_of_lanes(squares) / width + eps))
    for index in range(width):
        out[index] = x[index] * factor * weight[index]


@Kernel
def rms_norm(
    token: int, out: Pointer, x: Pointer, stride: int, count: int, width: int, weight: Pointer, eps: Pointer
) -> None:
    """On each of a token's first `count` vectors: its heads, or its one hidden state. `out` may be `x`."""
    for start in range(token * stride, token * stride + count * width, width):
        _normalise(out + start, x + start, weight, width, eps[0])


@Kernel
def layer_norm(token: int, out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, width: int, eps: Pointer) -> None:
    out, x, sums = out + token * width, x + token * width, broadcast(0.0, LANES)
    for start in range(0, width, LANES):
        sums += load_up_to(x + start, width - start, 0.0)
    mean = float32(sum_of_lanes(sums) / width)
    for index in range(width):
        out[index] = x[index] - mean
    _normalise(out, out, weight, width, eps[0])
    for index in range(width):
        out[index] += bias[index]


@Kernel
def activate(token: int, out: Pointer, x: Pointer, width: int, gated: int, is_gelu: int) -> None:
    """GELU or SiLU of the first `width` inputs. If it is gated, that is multiplied by the next `width`."""
    out, x = out + token * width, x + token * width * (1 + gated)
    for start in range(0, width, LANES):
        count = width - start
        values = load_up_to(x + start, count, 0.0)
        result = gelu(values) if is_gelu else silu(values)
        store_up_to(out + start, count, result * load_up_to(x + (width + start), count, 0.0) if gated else result)


@Kernel
def add(token: int, out: Pointer, x: Pointer, width: int) -> None:
    for index in range(token * width, (token + 1) * width):
        out[index] += x[index]


@Kernel
def scale(token: int, x: Pointer, width: int, factor: Pointer) -> None:
    for index in range(token * width, (token + 1) * width):
        x[index] *= factor[0]


@Kernel
def cap_logits(token: int, x: Pointer, width: int, cap: Pointer) -> None:
    end = (token + 1) * width
    for start in range(token * width, end, LANES):
        store_up_to(x + start, end - start, soft_cap(load_up_to(x + start, end - start, 0.0), cap[0]))


@Kernel
def rotate(token: int, x: Pointer, stride: int, heads: int, head_size: int, table: Pointer, positions: Pointer) -> None:
    """RoPE in place, on each of a token's first `heads` heads."""
    half = head_size // 2
    cos = table + positions[token] * head_size
    sin = cos + half
    for head in range(heads):
        first = x + (token * stride + head * head_size)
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
