"""Shorthand for writing LLVM, and for defining operators on our numba types."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()


def like(value: Any, element: Any) -> Any:
    """The type with as many lanes of `element` as `value` has."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def const(value: Any, number: float) -> Any:
    """A constant of the same type as `value`, with `number` in every lane."""
    return value.type([number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def call_named(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def call_math(builder: Any, name: str, *args: Any) -> Any:
    return call_named(builder, f"llvm.{name}.v{args[0].type.count}f32", args[0].type, *args)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def splat(builder: Any, number: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, 1)(ir.Undefined), number, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def read(builder: Any, pointer: Any, element: Any, lanes: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer()), align=1)


def define_operator(symbol: Any, owner: type, signature: Callable[[Any], Any], emit: Callable[..., Any]) -> None:
    """An operator whose first operand is an `owner`. `emit` gets the builder, that operand's type, and the values."""

    def typer(first: Any, second: Any, third: Any = None) -> Any:
        return signature(first) if isinstance(first, owner) else None

    type_callable(symbol)(lambda _: typer if symbol is operator.setitem else lambda a, b: typer(a, b))
    lower_builtin(symbol, owner, types.VarArg(types.Any))(lambda _, b, sig, args: emit(b, sig.args[0], *args))
