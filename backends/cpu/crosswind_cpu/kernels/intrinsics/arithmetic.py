"""Vectors of float32, of any width. They have `+ - * /` and indexing, and a number is broadcast to all lanes."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from crosswind_cpu.kernels.intrinsics.emit import F32, I32, call_math, const, define_operator, like, shuffle, splat

Vector: TypeAlias = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


register_model(VectorType)(lambda manager, t: models.PrimitiveModel(manager, t, ir.VectorType(F32, t.lanes)))


def lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """The signature and code of an operation on vectors, any of which may be given as a number."""
    vector = next(operand for operand in operands if isinstance(operand, VectorType))

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg if kind == vector else splat(builder, context.cast(builder, arg, kind, types.float32), vector.lanes)
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return vector(*operands), code


def _define_arithmetic(symbol: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda a, b: next((x for x in (a, b) if isinstance(x, VectorType)), None))
    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(symbol, *operands)(lambda c, b, sig, args: lanewise(emit, *sig.args)[1](c, b, sig, args))


for _name, _emit in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_arithmetic(getattr(operator, _name), getattr(ir.IRBuilder, _emit))
    _define_arithmetic(getattr(operator, f"i{_name}"), getattr(ir.IRBuilder, _emit))

define_operator(
    operator.getitem,
    VectorType,
    lambda t: types.float32(t, types.int64),
    lambda b, _, vector, lane: b.extract_element(vector, lane),
)


@intrinsic(prefer_literal=True)
def broadcast(_: Any, number: Any, lanes: Any) -> Any:
    count = lanes.literal_value
    return VectorType(count)(types.float32, lanes), lambda _, builder, __, args: splat(builder, args[0], count)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return lanewise(lambda builder, *args: call_math(builder, "fma", *args), a, b, c)


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then if a < b else otherwise`."""
    return lanewise(lambda ir_, a, b, *arms: ir_.select(ir_.fcmp_ordered("<", a, b), *arms), a, b, then, otherwise)


@intrinsic
def nearest_integer(_: Any, vector: Any) -> Any:
    return lanewise(lambda builder, vector: call_math(builder, "rint", vector), vector)


@intrinsic
def shift_into_exponent(_: Any, vector: Any) -> Any:
    """Shift each lane's bits left by 23, which moves the lowest bits into the exponent."""

    def emit(builder: Any, vector: Any) -> Any:
        bits = builder.bitcast(vector, like(vector, I32))
        return builder.bitcast(builder.shl(bits, const(bits, 23)), vector.type)

    return lanewise(emit, vector)


@intrinsic(prefer_literal=True)
def rotate_lanes(_: Any, vector: Any, places: Any) -> Any:
    order = [(lane + places.literal_value) % vector.lanes for lane in range(vector.lanes)]
    return vector(vector, places), lambda _, builder, __, args: shuffle(builder, args[0], args[0], order)


@intrinsic
def from_integer_bits(_: Any, vector: Any) -> Any:
    """Convert lanes that hold int32 values to float32."""
    return lanewise(lambda b, bits: b.sitofp(b.bitcast(bits, like(bits, I32)), bits.type), vector)
