"""Typed pointers, which are indexed and added to as in C.

Floats of any size read as float32, and are rounded when written. Bytes read as float32 too, and integers as int64.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from crosswind_cpu.kernels.intrinsics.arithmetic import VectorType
from crosswind_cpu.kernels.intrinsics.emit import F32, I16, I32, I64, call_named, const, define_operator, like, read
from crosswind_cpu.kernels.intrinsics.formats import STORED, narrow, widen

Pointer: TypeAlias = Any


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        self.value = types.int64 if element.startswith("int") else types.float32
        super().__init__(f"{element}*")


register_model(PointerType)(lambda manager, t: models.PrimitiveModel(manager, t, STORED[t.element].as_pointer()))

define_operator(
    operator.add, PointerType, lambda t: t(t, types.int64), lambda b, _, pointer, index: b.gep(pointer, [index])
)
define_operator(
    operator.getitem,
    PointerType,
    lambda t: t.value(t, types.int64),
    lambda b, t, pointer, index: widen(b, b.load(b.gep(pointer, [index])), t.element),
)
define_operator(
    operator.setitem,
    PointerType,
    lambda t: types.none(t, types.int64, t.value),
    lambda b, t, pointer, index, value: b.store(narrow(b, value, t.element), b.gep(pointer, [index])),
)


@intrinsic
def int64_pointer(_: Any, address: Any) -> Any:
    return PointerType("int64")(types.int64), lambda _, builder, __, args: builder.inttoptr(args[0], I64.as_pointer())


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Any:
    """Stack memory that lasts until the function returns. In a loop, `count` must be a constant."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        constant = isinstance(count, types.IntegerLiteral)
        floats = cgutils.alloca_once(builder, F32, count.literal_value) if constant else builder.alloca(F32, args[0])
        floats.align = 64
        return floats

    return PointerType("float32")(count), code


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, lanes: Any) -> Any:
    def code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return widen(builder, read(builder, args[0], STORED[pointer.element], lanes.literal_value), pointer.element)

    return VectorType(lanes.literal_value)(pointer, lanes), code


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def code(_: Any, builder: Any, __: Any, args: Any) -> None:
        address, value = args
        if pointer.element == "int16":  # adding 1.5 * 2 ** 23 leaves the nearest integer in a float's lowest bits
            bits = builder.bitcast(builder.fadd(value, const(value, 1.5 * 2**23)), like(value, I32))
            value = builder.trunc(bits, like(bits, I16))
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    return (types.none(pointer, vector), code) if pointer.element in ("float32", "int16") else None


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Prefetch a cache line. An invalid address does no harm."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> None:
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        call_named(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    return types.none(pointer), code
