"""Vector arithmetic that several kernels share."""

import math
from collections.abc import Callable
from typing import Any

from crosswind_cpu.kernels.compiler import helper, inlined
from crosswind_cpu.kernels.intrinsics import (
    Pointer,
    Tile,
    Vector,
    broadcast,
    load,
    multiply_add,
    nearest_integer,
    shift_into_exponent,
    stack_floats,
    store,
    turn_lanes,
    where_less,
)
from crosswind_cpu.kernels.target import LANES

_LN2_HIGH = 355 / 512  # short enough that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_BIAS = 2.0**23 + 127  # added to a small integer, it leaves that power of two's exponent in the lowest bits


@inlined
def exp(x: Vector) -> Vector:
    """Within 3e-7. It is 0 below -69, so that no product is a slow subnormal, and levels off at 88. NaN stays NaN."""
    capped = where_less(88.0, x, 88.0, x)
    twos = nearest_integer(capped * (1 / math.log(2)))
    rest = multiply_add(twos, -_LN2_LOW, multiply_add(twos, -_LN2_HIGH, capped))
    series = multiply_add(multiply_add(multiply_add(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = multiply_add(multiply_add(multiply_add(series, rest, 1 / 2), rest, 1.0), rest, 1.0)
    return where_less(x, -69.0, 0.0, series * shift_into_exponent(twos + _BIAS))


@inlined
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@inlined
def gelu(x: Vector) -> Vector:
    """The tanh form, in which (1 + tanh(y)) / 2 is the logistic function of 2y."""
    return x / (1.0 + exp(multiply_add(x * x, 0.044715, 1.0) * x * -math.sqrt(8 / math.pi)))


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    """`a` where `b` is NaN."""
    return where_less(a, b, b, a)


@inlined
def sum_of_lanes(x: Vector) -> float:
    x += turn_lanes(x, 8)
    x += turn_lanes(x, 4)
    x += turn_lanes(x, 2)
    return x[0] + x[1]


@inlined
def largest_lane(x: Vector) -> float:
    x = maximum(x, turn_lanes(x, 8))
    x = maximum(x, turn_lanes(x, 4))
    x = maximum(x, turn_lanes(x, 2))
    return max(x[0], x[1])


@inlined
def load_up_to(source: Pointer, count: int, padding: float) -> Vector:
    """A vector from the next `count` floats, without a read past them."""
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


def for_any_height(lanes: int) -> Callable[[Callable[..., None]], Any]:
    """Turns `function(tile, ...)` into `function(rows, ...)`, which hands it a tile of that many rows of zeros.

    Each height up to `TILE_ROWS` is compiled apart, and spends nothing on the rows that it lacks.
    """

    def decorate(function: Callable[..., None]) -> Any:
        on_tile = helper(function)

        def on_rows(rows: int, *arguments: Any) -> None:
            zero = broadcast(0.0, lanes)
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

    return decorate
