"""The inner steps of a matrix product. A tile is a tuple of vectors, whose fixed length keeps it in registers.

The inputs of a tile's rows lie `stride` elements apart.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from crosswind_cpu.kernels.intrinsics.arithmetic import VectorType
from crosswind_cpu.kernels.intrinsics.emit import F32, I8, I16, I32, I64, call_math, const, like, read, shuffle, splat
from crosswind_cpu.kernels.intrinsics.formats import BITS, FP4, FP8, fp4_times_512, fp4_to_int16, fp8_over_256
from crosswind_cpu.kernels.intrinsics.pointers import PointerType
from crosswind_cpu.kernels.target import LANES, VNNI_LANES

Tile: TypeAlias = Any


def _each_row(builder: Any, sums: Any, x: Any, stride: Any, update: Callable[[Any, Any], Any]) -> Any:
    for row in range(sums.type.count):
        inputs = builder.gep(x, [builder.mul(stride, I64(row))])
        sums = builder.insert_value(sums, update(builder.extract_value(sums, row), inputs), row)
    return sums


def _add_floats(builder: Any, weights: Any, sums: Any, inputs: Any) -> Any:
    return call_math(builder, "fma", splat(builder, builder.load(inputs), LANES), weights, sums)


def _add_integer_pairs(builder: Any, weights: Any, sums: Any, inputs: Any) -> Any:
    """Each lane adds two products of int16 to an int32. LLVM recognises this as x86's `pmaddwd`."""
    pair = splat(builder, builder.load(builder.bitcast(inputs, I32.as_pointer()), align=2), LANES)
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(builder.bitcast(pair, weights.type), wide), builder.sext(weights, wide))
    even, odd = (shuffle(builder, products, products, list(range(first, wide.count, 2))) for first in (0, 1))
    return builder.bitcast(builder.add(builder.bitcast(sums, even.type), builder.add(even, odd)), sums.type)


def _add_integer_pairs_vnni(builder: Any, weights: Any, sums: Any, inputs: Any) -> Any:
    """The same in one instruction. It is assembly because LLVM splits that in two for Intel's newer processors.

    The split shortens the chain of dependent additions, which helps only a tile with few rows.
    """
    binding.initialize_native_asmparser()
    pair = splat(builder, builder.load(builder.bitcast(inputs, I32.as_pointer()), align=2), LANES)
    operands = [builder.bitcast(vector, pair.type) for vector in (sums, weights, pair)]
    register = ir.VectorType(I32, VNNI_LANES)
    prefix, constraints = ("", "=v,0,v,v") if VNNI_LANES == LANES else ("{vex} ", "=x,0,x,x")
    instruction = ir.FunctionType(register, [register] * 3), prefix + "vpdpwssd $3, $2, $0", constraints
    results = []
    for start in range(0, LANES, VNNI_LANES):
        parts = [shuffle(builder, vector, vector, list(range(start, start + VNNI_LANES))) for vector in operands]
        results.append(builder.asm(*instruction, parts, side_effect=False))
        results[-1].attributes.add("readnone")  # or LLVM loads each input again for the second panel
    return builder.bitcast(shuffle(builder, results[0], results[-1], list(range(LANES))), sums.type)


def _bit_field(builder: Any, values: Any, start: int, bits: int) -> Any:
    return builder.and_(builder.lshr(values, const(values, start)), const(values, 2**bits - 1))


def _codes_to_floats(builder: Any, codes: Any, element: str) -> Any:
    return fp4_times_512(builder, codes) if element == FP4 else builder.sitofp(codes, like(codes, F32))


def _float_weights(builder: Any, line: Any, element: str, table: Any, index: int) -> Any:
    """The weights of one of a line's inputs."""
    if element == FP8:
        return fp8_over_256(builder, read(builder, builder.gep(line, [I32(index * LANES)]), I8, LANES))
    bits = BITS[element]
    codes = _bit_field(builder, read(builder, line, I32, LANES), index % 2 * 16 + index // 2 * bits, bits)
    weights = _codes_to_floats(builder, codes, element)
    if table is not None:
        offsets = builder.add(builder.mul(codes, const(codes, LANES)), codes.type(list(range(LANES))))
        for lane in map(I32, range(LANES)):
            weight = builder.load(builder.gep(table, [builder.extract_element(offsets, lane)]))
            weights = builder.insert_element(weights, weight, lane)
    return weights


@intrinsic
def add_outer(_: Any, tile: Any, x: Any, stride: Any, weights: Any) -> Any:
    """The tile plus an outer product: each row adds its one input times the vector of weights."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        sums, inputs, stride, vector = args
        return _each_row(builder, sums, inputs, stride, partial(_add_floats, builder, vector))

    return tile(tile, PointerType("float32"), types.int64, weights), code


@intrinsic
def add_products(_: Any, tile: Any, x: Any, stride: Any, vector: Any) -> Any:
    """Each row of the tile adds a vector of its inputs times `vector`, lane by lane."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        def update(sums: Any, inputs: Any) -> Any:
            return call_math(builder, "fma", read(builder, inputs, F32, LANES), args[3], sums)

        return _each_row(builder, args[0], args[1], args[2], update)

    return tile(tile, PointerType("float32"), types.int64, vector), code


@intrinsic
def add_line(_: Any, tile: Any, x: Any, stride: Any, line: Any, table: Any) -> Any:
    """`add_outer` for the 2, 4 or 8 inputs whose weights fill a 64-byte line. With int16 inputs, the sums are int32.

    Integer weights take a 32-bit word for each lane: even inputs' in its low half, and odd inputs' in its high half.
    If `table` is a pointer, to [16, LANES], they are indices into it. FP8 is [4, LANES], read as 1/256 of its value.
    FP4 lies as integers do, and is read as 512 times its value.
    """

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        (sums, inputs, stride, source, entries), bits = args, BITS[line.element]
        entries = entries if isinstance(table, PointerType) else None
        add_pairs = _add_integer_pairs_vnni if VNNI_LANES and len(tile) > 2 else _add_integer_pairs
        for index in range(0, 32 // bits, 2 if x.element == "int16" else 1):
            if x.element == "int16":
                weights = _bit_field(builder, read(builder, source, I16, 2 * LANES), index // 2 * bits, bits)
                update = partial(add_pairs, builder, fp4_to_int16(builder, weights) if line.element == FP4 else weights)
            else:
                update = partial(_add_floats, builder, _float_weights(builder, source, line.element, entries, index))
            sums = _each_row(builder, sums, builder.gep(inputs, [I32(index)]), stride, update)
        return sums

    return tile(tile, x, types.int64, line, table), code


@intrinsic
def load_codes(_: Any, line: Any, first_bit: Any) -> Any:
    """The integer weights that start at this bit of each of a line's words, as floats. Only int16 has a sign."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        words, unused = read(builder, args[0], I32, LANES), 32 - BITS[line.element]
        at_top = builder.shl(words, splat(builder, builder.sub(I32(unused), args[1]), LANES))
        codes = (builder.ashr if line.element == "int16" else builder.lshr)(at_top, const(words, unused))
        return _codes_to_floats(builder, codes, line.element)

    return VectorType(LANES)(line, types.int32), code


@intrinsic
def bits_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda *_: I64(BITS[pointer.element])


@intrinsic
def has_zero_points(_: Any, weights: Any) -> Any:
    return types.boolean(weights), lambda *_: ir.IntType(1)(weights.element in ("uint4", "uint8"))


@intrinsic
def has_row_scales(_: Any, weights: Any) -> Any:
    return types.boolean(weights), lambda *_: ir.IntType(1)(weights.element == FP4)
