"""What numba lacks, in LLVM: typed pointers, vectors of float32 of any width, tiles of them, and atomics.

A pointer is indexed and added to as in C. Floats of any size read as float32, and are rounded when written;
bytes read as float32 too. Vectors have `+ - * /` and indexing, and a number in a vector's place stands for every
lane. A tile is a tuple of vectors. Widths and heights are constants, so that tiles live in registers.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from crosswind_cpu.kernels import target

Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Tile: TypeAlias = Any

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_F32, _FP8 = ir.FloatType(), "float8_e4m3fn"
_STORED = {"float32": _F32, "bfloat16": _I16, "float16": _I16, "int16": _I16, "int32": _I32, "int64": _I64}
_STORED |= dict.fromkeys((_FP8, "uint8", "uint4"), _I8)
_BITS = {"uint4": 4, "uint8": 8, _FP8: 8, "int16": 16}


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        self.value = types.int64 if element.startswith("int") else types.float32
        super().__init__(f"{element}*")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


register_model(PointerType)(lambda manager, t: models.PrimitiveModel(manager, t, _STORED[t.element].as_pointer()))
register_model(VectorType)(lambda manager, t: models.PrimitiveModel(manager, t, ir.VectorType(_F32, t.lanes)))


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _every(value: Any, number: float) -> Any:
    return value.type([number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _math(builder: Any, name: str, *args: Any) -> Any:
    return _call(builder, f"llvm.{name}.v{args[0].type.count}f32", args[0].type, *args)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))


def _splat(builder: Any, number: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, 1)(ir.Undefined), number, _I32(0))
    return _shuffle(builder, single, single, [0] * lanes)


def _fp8_over_256(builder: Any, stored: Any) -> Any:
    """That is what its bits are worth, once they are moved into a float16."""
    bits = builder.sext(stored, _like(stored, _I16))
    return _widen(builder, builder.and_(builder.shl(bits, _every(bits, 7)), _every(bits, ~0x4000)), "float16")


def _widen(builder: Any, stored: Any, element: str) -> Any:
    if element == "uint8":
        return builder.uitofp(stored, _like(stored, _F32))
    if element == _FP8:
        small = _fp8_over_256(builder, stored)
        return builder.fmul(small, _every(small, 256.0))
    if element == "float16":
        return builder.fpext(builder.bitcast(stored, _like(stored, ir.HalfType())), _like(stored, _F32))
    if element == "bfloat16":
        bits = builder.zext(stored, _like(stored, _I32))
        return builder.bitcast(builder.shl(bits, _every(bits, 16)), _like(stored, _F32))
    return builder.sext(stored, _I64) if element in ("int16", "int32") else stored


def _round_off(builder: Any, number: Any, places: int) -> Any:
    """A float32's bits without the last few: to nearest, and ties to even."""
    bits = builder.bitcast(number, _I32)
    half = builder.add(builder.and_(builder.lshr(bits, _I32(places)), _I32(1)), _I32((1 << places - 1) - 1))
    return builder.lshr(builder.add(bits, half), _I32(places))


def _narrow(builder: Any, number: Any, element: str) -> Any:
    if element == _FP8:  # it saturates
        size = _call(builder, "llvm.minnum.f32", _F32, _call(builder, "llvm.fabs.f32", _F32, number), _F32(448.0))
        normal = builder.sub(_round_off(builder, size, 20), _I32(120 << 3))
        subnormal = builder.bitcast(builder.fadd(size, _F32(2.0**14)), _I32)  # whose last bit is worth 2 ** -9
        bits = builder.select(builder.fcmp_ordered("<", size, _F32(2.0**-6)), subnormal, normal)
        sign = builder.and_(builder.lshr(builder.bitcast(number, _I32), _I32(24)), _I32(0x80))
        return builder.trunc(builder.or_(bits, sign), _I8)
    if element == "float16":
        return builder.bitcast(builder.fptrunc(number, ir.HalfType()), _I16)
    if element == "bfloat16":
        rounded = builder.trunc(_round_off(builder, number, 16), _I16)
        return builder.select(builder.fcmp_unordered("uno", number, number), _I16(0x7FC0), rounded)
    return builder.trunc(number, _STORED[element]) if element in ("int16", "int32") else number


def _read(builder: Any, pointer: Any, element: Any, lanes: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer()), align=1)


def _lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """The signature and code of an operation on vectors, any of which may be given as a number."""
    vector = next(operand for operand in operands if isinstance(operand, VectorType))

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg if kind == vector else _splat(builder, context.cast(builder, arg, kind, types.float32), vector.lanes)
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return vector(*operands), code


def _define_arithmetic(symbol: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda a, b: next((x for x in (a, b) if isinstance(x, VectorType)), None))
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(symbol, *operands)(lambda c, b, sig, args: _lanewise(emit, *sig.args)[1](c, b, sig, args))


for _name, _emit in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_arithmetic(getattr(operator, _name), getattr(ir.IRBuilder, _emit))
    _define_arithmetic(getattr(operator, f"i{_name}"), getattr(ir.IRBuilder, _emit))


def _define(symbol: Any, owner: type, signature: Callable[[Any], Any], emit: Callable[..., Any]) -> None:
    """An operator whose first operand is an `owner`. `emit` gets the builder, that operand's type, and the values."""

    def typer(first: Any, second: Any, third: Any = None) -> Any:
        return signature(first) if isinstance(first, owner) else None

    type_callable(symbol)(lambda _: typer if symbol is operator.setitem else lambda a, b: typer(a, b))
    lower_builtin(symbol, owner, types.VarArg(types.Any))(lambda _, b, sig, args: emit(b, sig.args[0], *args))


_define(operator.add, PointerType, lambda t: t(t, types.int64), lambda b, _, pointer, index: b.gep(pointer, [index]))
_define(
    operator.getitem,
    PointerType,
    lambda t: t.value(t, types.int64),
    lambda b, t, pointer, index: _widen(b, b.load(b.gep(pointer, [index])), t.element),
)
_define(
    operator.setitem,
    PointerType,
    lambda t: types.none(t, types.int64, t.value),
    lambda b, t, pointer, index, value: b.store(_narrow(b, value, t.element), b.gep(pointer, [index])),
)
_define(
    operator.getitem,
    VectorType,
    lambda t: types.float32(t, types.int64),
    lambda b, _, vector, lane: b.extract_element(vector, lane),
)

# Memory


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Any:
    """Scratch that lasts until the function returns. In a loop, `count` must be a constant."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        constant = isinstance(count, types.IntegerLiteral)
        floats = cgutils.alloca_once(builder, _F32, count.literal_value) if constant else builder.alloca(_F32, args[0])
        floats.align = 64
        return floats

    return PointerType("float32")(count), code


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, lanes: Any) -> Any:
    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _widen(builder, _read(builder, args[0], _STORED[pointer.element], lanes.literal_value), pointer.element)

    return VectorType(lanes.literal_value)(pointer, lanes), code


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def code(_: Any, builder: Any, __: Any, args: Any) -> None:
        place, value = args
        if pointer.element == "int16":  # adding 1.5 * 2 ** 23 leaves the nearest integer in a float's lowest bits
            bits = builder.bitcast(builder.fadd(value, _every(value, 1.5 * 2**23)), _like(value, _I32))
            value = builder.trunc(bits, _like(bits, _I16))
        builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)

    return (types.none(pointer, vector), code) if pointer.element in ("float32", "int16") else None


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask for a cache line. Any address will do: it cannot fault."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> None:
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))

    return types.none(pointer), code


# Arithmetic


@intrinsic(prefer_literal=True)
def broadcast(_: Any, number: Any, lanes: Any) -> Any:
    count = lanes.literal_value
    return VectorType(count)(types.float32, lanes), lambda _, builder, __, args: _splat(builder, args[0], count)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(lambda builder, *args: _math(builder, "fma", *args), a, b, c)


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a < b else otherwise`."""
    return _lanewise(lambda ir_, a, b, *arms: ir_.select(ir_.fcmp_ordered("<", a, b), *arms), a, b, then, otherwise)


@intrinsic
def nearest_integer(_: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, vector: _math(builder, "rint", vector), vector)


@intrinsic
def shift_into_exponent(_: Any, vector: Any) -> Any:
    """Each lane's bits, 23 places to the left."""

    def emit(builder: Any, vector: Any) -> Any:
        bits = builder.bitcast(vector, _like(vector, _I32))
        return builder.bitcast(builder.shl(bits, _every(bits, 23)), vector.type)

    return _lanewise(emit, vector)


@intrinsic(prefer_literal=True)
def turn_lanes(_: Any, vector: Any, places: Any) -> Any:
    order = [(lane + places.literal_value) % vector.lanes for lane in range(vector.lanes)]
    return vector(vector, places), lambda _, builder, __, args: _shuffle(builder, args[0], args[0], order)


# Steps of a matrix product. Each row of a tile has its inputs `stride` after those of the row before.


def _each_row(builder: Any, sums: Any, x: Any, stride: Any, update: Callable[[Any, Any], Any]) -> Any:
    for row in range(sums.type.count):
        inputs = builder.gep(x, [builder.mul(stride, _I64(row))])
        sums = builder.insert_value(sums, update(builder.extract_value(sums, row), inputs), row)
    return sums


def _add_outer(builder: Any, sums: Any, x: Any, stride: Any, weights: Any) -> Any:
    def update(before: Any, inputs: Any) -> Any:
        return _math(builder, "fma", _splat(builder, builder.load(inputs), weights.type.count), weights, before)

    return _each_row(builder, sums, x, stride, update)


@intrinsic
def add_outer(_: Any, tile: Any, x: Any, stride: Any, weights: Any) -> Any:
    """The tile, with one input times a vector of weights added to each row."""
    return tile(tile, PointerType("float32"), types.int64, weights), lambda _, b, __, args: _add_outer(b, *args)


@intrinsic
def bits_of(_: Any, weights: Any) -> Any:
    return types.int64(weights), lambda *_: _I64(_BITS[weights.element])


@intrinsic
def add_codes(_: Any, tile: Any, x: Any, stride: Any, codes: Any, tables: Any) -> Any:
    """`add_outer` for eight inputs. Their weights are bytes, [8, PANEL], or half bytes in one word for each lane.

    FP8 counts for 1/256 of its value. If `tables` is a pointer, to [16, PANEL], half bytes pick weights from it.
    """

    def weights(builder: Any, source: Any, table: Any, step: int) -> Any:
        lanes = target.PANEL
        if codes.element != "uint4":
            stored = _read(builder, builder.gep(source, [_I32(step * lanes)]), _I8, lanes)
            return _fp8_over_256(builder, stored) if codes.element == _FP8 else _widen(builder, stored, codes.element)
        words = _read(builder, source, _I32, lanes)
        values = builder.and_(builder.lshr(words, _every(words, 4 * step)), _every(words, 15))
        result = builder.sitofp(values, _like(words, _F32))
        if isinstance(tables, PointerType):
            places = builder.add(builder.mul(values, _every(words, lanes)), words.type(list(range(lanes))))
            for lane in map(_I32, range(lanes)):
                weight = builder.load(builder.gep(table, [builder.extract_element(places, lane)]))
                result = builder.insert_element(result, weight, lane)
        return result

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        sums, x, stride, source, table = args
        for step in range(8):
            decoded = weights(builder, source, table, step)
            sums = _add_outer(builder, sums, builder.gep(x, [_I32(step)]), stride, decoded)
        return sums

    return tile(tile, x, types.int64, codes, tables), code


@intrinsic
def add_words(_: Any, tile: Any, x: Any, stride: Any, weights: Any) -> Any:
    """`add_outer` for int16 inputs, on a tile whose bits are int32 sums. Each lane has a word of 2, 4 or 8 weights.

    The even inputs' weights fill a word's low half, and the odd ones' its high half.
    """

    def add_pair(builder: Any, factors: Any, before: Any, inputs: Any) -> Any:
        pair = _splat(builder, builder.load(builder.bitcast(inputs, _I32.as_pointer()), align=2), target.PANEL)
        wide = ir.VectorType(_I32, 2 * target.PANEL)
        products = builder.mul(builder.sext(builder.bitcast(pair, factors.type), wide), builder.sext(factors, wide))
        even, odd = (_shuffle(builder, products, products, list(range(first, wide.count, 2))) for first in (0, 1))
        return builder.bitcast(builder.add(builder.bitcast(before, even.type), builder.add(even, odd)), before.type)

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        (sums, x, stride, source), bits = args, _BITS[weights.element]
        halves = _read(builder, source, _I16, 2 * target.PANEL)
        for step in range(16 // bits):
            factors = builder.and_(builder.lshr(halves, _every(halves, bits * step)), _every(halves, 2**bits - 1))
            inputs = builder.gep(x, [_I32(2 * step)])
            sums = _each_row(builder, sums, inputs, stride, partial(add_pair, builder, factors))
        return sums

    return tile(tile, PointerType("int16"), types.int64, weights), code


@intrinsic
def from_integer_bits(_: Any, vector: Any) -> Any:
    return _lanewise(lambda b, bits: b.sitofp(b.bitcast(bits, _like(bits, _I32)), bits.type), vector)


# Threads


@intrinsic
def atomic_read(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _, builder, __, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def atomic_write(_: Any, word: Any, value: Any) -> Any:
    return types.none(word, types.int64), lambda _, b, __, args: b.store_atomic(args[1], args[0], "release", 8)


@intrinsic
def atomic_add(_: Any, word: Any, value: Any) -> Any:
    """Returns what the word held before."""
    return types.int64(word, types.int64), lambda _, builder, __, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def atomic_replace(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Write `new` if the word still holds `old`, and say whether it did."""
    signature = types.boolean(word, types.int64, types.int64)
    return signature, lambda _, b, __, args: b.extract_value(b.cmpxchg(*args, "acq_rel", "acquire"), 1)


@intrinsic
def pause(_: Any) -> Any:
    """Some tens of nanoseconds of rest, for a thread that spins."""

    def code(_: Any, builder: Any, *__: Any) -> None:
        name, *args = ("llvm.aarch64.isb", _I32(15)) if target.IS_ARM else ("llvm.x86.sse2.pause",)
        _call(builder, name, ir.VoidType(), *args)

    return types.none(), code


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    return PointerType("int64")(types.int64), lambda _, builder, __, args: builder.inttoptr(args[0], _I64.as_pointer())


@intrinsic(prefer_literal=True)
def call(_: Any, address: Any, first: Any, words: Any, count: Any) -> Any:
    """Call a C function with `first` and `count` more words. It may take fewer: the caller clears the stack."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> None:
        values = [args[1], *(builder.load(builder.gep(args[2], [_I64(i)])) for i in range(count.literal_value))]
        function = ir.FunctionType(ir.VoidType(), [_I64] * len(values))
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.none(types.int64, types.int64, words, count), code
