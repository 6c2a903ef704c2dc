"""The steps of a matrix product. A tile is a tuple of vectors, whose size is a constant so that it lives in registers.

Each row of a tile has its inputs `stride` after those of the row before.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from crosswind_cpu.kernels import target
from crosswind_cpu.kernels.intrinsics.emit import F32, I8, I16, I32, I64, call_math, every, like, read, shuffle, splat
from crosswind_cpu.kernels.intrinsics.formats import BITS, FP8, fp8_over_256, widen
from crosswind_cpu.kernels.intrinsics.pointers import PointerType


def _each_row(builder: Any, sums: Any, x: Any, stride: Any, update: Callable[[Any, Any], Any]) -> Any:
    for row in range(sums.type.count):
        inputs = builder.gep(x, [builder.mul(stride, I64(row))])
        sums = builder.insert_value(sums, update(builder.extract_value(sums, row), inputs), row)
    return sums


def _add_outer(builder: Any, sums: Any, x: Any, stride: Any, weights: Any) -> Any:
    def update(before: Any, inputs: Any) -> Any:
        return call_math(builder, "fma", splat(builder, builder.load(inputs), weights.type.count), weights, before)

    return _each_row(builder, sums, x, stride, update)


@intrinsic
def add_outer(_: Any, tile: Any, x: Any, stride: Any, weights: Any) -> Any:
    """The tile, with one input times a vector of weights added to each row."""
    return tile(tile, PointerType("float32"), types.int64, weights), lambda _, b, __, args: _add_outer(b, *args)


@intrinsic
def bits_of(_: Any, weights: Any) -> Any:
    return types.int64(weights), lambda *_: I64(BITS[weights.element])


@intrinsic
def add_codes(_: Any, tile: Any, x: Any, stride: Any, codes: Any, tables: Any) -> Any:
    """`add_outer` for eight inputs. Their weights are bytes, [8, PANEL], or half bytes in one word for each lane.

    FP8 counts for 1/256 of its value. If `tables` is a pointer, to [16, PANEL], half bytes pick weights from it.
    """

    def weights(builder: Any, source: Any, table: Any, step: int) -> Any:
        lanes = target.PANEL
        if codes.element != "uint4":
            stored = read(builder, builder.gep(source, [I32(step * lanes)]), I8, lanes)
            return fp8_over_256(builder, stored) if codes.element == FP8 else widen(builder, stored, codes.element)
        words = read(builder, source, I32, lanes)
        values = builder.and_(builder.lshr(words, every(words, 4 * step)), every(words, 15))
        result = builder.sitofp(values, like(words, F32))
        if isinstance(tables, PointerType):
            places = builder.add(builder.mul(values, every(words, lanes)), words.type(list(range(lanes))))
            for lane in map(I32, range(lanes)):
                weight = builder.load(builder.gep(table, [builder.extract_element(places, lane)]))
                result = builder.insert_element(result, weight, lane)
        return result

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        sums, x, stride, source, table = args
        for step in range(8):
            decoded = weights(builder, source, table, step)
            sums = _add_outer(builder, sums, builder.gep(x, [I32(step)]), stride, decoded)
        return sums

    return tile(tile, x, types.int64, codes, tables), code


@intrinsic
def add_words(_: Any, tile: Any, x: Any, stride: Any, weights: Any) -> Any:
    """`add_outer` for int16 inputs, on a tile whose bits are int32 sums. Each lane has a word of 2, 4 or 8 weights.

    The even inputs' weights fill a word's low half, and the odd ones' its high half.
    """

    def add_pair(builder: Any, factors: Any, before: Any, inputs: Any) -> Any:
        pair = splat(builder, builder.load(builder.bitcast(inputs, I32.as_pointer()), align=2), target.PANEL)
        wide = ir.VectorType(I32, 2 * target.PANEL)
        products = builder.mul(builder.sext(builder.bitcast(pair, factors.type), wide), builder.sext(factors, wide))
        even, odd = (shuffle(builder, products, products, list(range(first, wide.count, 2))) for first in (0, 1))
        return builder.bitcast(builder.add(builder.bitcast(before, even.type), builder.add(even, odd)), before.type)

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        (sums, x, stride, source), bits = args, BITS[weights.element]
        halves = read(builder, source, I16, 2 * target.PANEL)
        for step in range(16 // bits):
            factors = builder.and_(builder.lshr(halves, every(halves, bits * step)), every(halves, 2**bits - 1))
            inputs = builder.gep(x, [I32(2 * step)])
            sums = _each_row(builder, sums, inputs, stride, partial(add_pair, builder, factors))
        return sums

    return tile(tile, PointerType("int16"), types.int64, weights), code
