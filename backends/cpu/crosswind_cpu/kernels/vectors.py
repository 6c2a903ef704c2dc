"""Vector arithmetic that several kernels share."""

import math
from collections.abc import Callable
from typing import Any

from crosswind_cpu.kernels.compiler import helper, inlined
from crosswind_cpu.kernels.intrinsics.arithmetic import (
    Vector,
    broadcast,
    multiply_add,
    nearest_integer,
    rotate_lanes,
    shift_into_exponent,
    where_less,
)
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, load, stack_floats, store
from crosswind_cpu.kernels.intrinsics.tiles import Tile
from crosswind_cpu.kernels.target import LANES

GATED_SILU, GATED_GELU, CLAMPED_SWIGLU, GATED_SIGMOID = range(4)
"""Activations. Each combines a gate with the values that it gates."""

_LN2_HIGH = 355 / 512  # short enough that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_BIAS = 2.0**23 + 127  # added to a small integer n, it leaves the exponent field of 2 ** n in the lowest bits


@inlined
def exp(x: Vector) -> Vector:
    """Relative error 3e-7. It is 0 below -69, which avoids slow subnormals, and constant above 88. NaN stays NaN."""
    capped = where_less(88.0, x, 88.0, x)
    exponent = nearest_integer(capped * (1 / math.log(2)))
    r = multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, capped))
    series = multiply_add(multiply_add(multiply_add(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = multiply_add(multiply_add(multiply_add(series, r, 1 / 2), r, 1.0), r, 1.0)
    return where_less(x, -69.0, 0.0, series * shift_into_exponent(exponent + _BIAS))


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inlined
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def activate(gate: Vector, up: Vector, activation: int) -> Vector:
    if activation == GATED_SILU:
        return silu(gate) * up
    if activation == GATED_GELU:  # the tanh form, in which (1 + tanh(y)) / 2 is the sigmoid of 2y
        return gate * sigmoid(multiply_add(gate * gate, 0.044715, 1.0) * gate * math.sqrt(8 / math.pi)) * up
    if activation == CLAMPED_SWIGLU:
        gate, up = where_less(7.0, gate, 7.0, gate), where_less(7.0, up, 7.0, where_less(up, -7.0, -7.0, up))
        return gate * sigmoid(gate * 1.702) * (up + 1.0)
    return sigmoid(gate) * up


@inlined
def soft_cap(x: Vector, cap: float) -> Vector:
    """`cap * tanh(x / cap)`, with an absolute error below 3e-7 times the cap."""
    return cap - 2 * cap / (exp(x * (2 / cap)) + 1.0)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    """`a` where `b` is NaN."""
    return where_less(a, b, b, a)


@inlined
def sum_of_lanes(x: Vector) -> float:
    x += rotate_lanes(x, 8)
    x += rotate_lanes(x, 4)
    x += rotate_lanes(x, 2)
    return x[0] + x[1]


@inlined
def largest_lane(x: Vector) -> float:
    x = maximum(x, rotate_lanes(x, 8))
    x = maximum(x, rotate_lanes(x, 4))
    x = maximum(x, rotate_lanes(x, 2))
    return max(x[0], x[1])


@inlined
def load_up_to(source: Pointer, count: int, padding: float) -> Vector:
    """Load a vector, but read at most `count` floats. The other lanes are `padding`."""
    if count >= LANES:
        return load(source, LANES)
    lanes = stack_floats(LANES)
    for lane in range(LANES):
        lanes[lane] = source[lane] if lane < count else padding
    return load(lanes, LANES)


@inlined
def store_up_to(destination: Pointer, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(destination, vector)
    else:
        for lane in range(count):
            destination[lane] = vector[lane]


@inlined
def store_tile(destination: Pointer, stride: int, tile: Tile) -> None:
    for row in range(len(tile)):
        store(destination + row * stride, tile[row])


def specialise_on_rows(function: Callable[..., None]) -> Any:
    """Turns `function(tile, ...)` into `function(rows, ...)`, which passes it a tile of that many rows of zeros.

    Each number of rows up to `TILE_ROWS` is compiled separately, so a short tile does no wasted work.
    """
    on_tile = helper(function)

    def on_rows(rows: int, *arguments: Any) -> None:
        zero = broadcast(0.0, LANES)
        if rows == 1:
            on_tile((zero,), *arguments)
        elif rows == 2:
            on_tile((zero, zero), *arguments)
        elif rows == 3:
            on_tile((zero, zero, zero), *arguments)
        elif rows == 4:
            on_tile((zero, zero, zero, zero), *arguments)
        elif rows == 5:
            on_tile((zero, zero, zero, zero, zero), *arguments)
        else:
            on_tile((zero, zero, zero, zero, zero, zero), *arguments)

    on_rows.__qualname__ = f"{function.__name__}_on_rows"
    return helper(on_rows)
