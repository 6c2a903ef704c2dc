"""Kernels that take one token at a time: the norm, and RoPE."""

import math

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.intrinsics import Pointer, broadcast, multiply_add
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import load_up_to, sum_of_lanes


@helper
def _normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = broadcast(0.0, LANES)
    for start in range(0, width, LANES):
        values = load_up_to(x + start, width - start, 0.0)
        squares = multiply_add(values, values, squares)
    scale = float32(1 / math.sqrt(sum_of_lanes(squares) / width + eps))
    for index in range(width):
        out[index] = x[index] * scale * weight[index]


@Kernel
def rms_norm(token: int, out: Pointer, x: Pointer, weight: Pointer, width: int, eps: Pointer) -> None:
    _normalise(out + token * width, x + token * width, weight, width, eps[0])


@Kernel
def norm_heads(token: int, x: Pointer, stride: int, heads: int, head_size: int, weight: Pointer, eps: Pointer) -> None:
    """In place, on each of a token's first `heads` heads."""
    for head in range(heads):
        values = x + (token * stride + head * head_size)
        _normalise(values, values, weight, head_size, eps[0])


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
