"""What `dispatch` needs: atomics on int64 words, a pause, and calls through an address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from crosswind_cpu.kernels import target
from crosswind_cpu.kernels.intrinsics.emit import I32, I64, call_named


@intrinsic
def atomic_load(_: Any, word: Any) -> Any:
    return types.int64(word), lambda _, builder, __, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def atomic_store(_: Any, word: Any, value: Any) -> Any:
    return types.none(word, types.int64), lambda _, b, __, args: b.store_atomic(args[1], args[0], "release", 8)


@intrinsic
def atomic_add(_: Any, word: Any, value: Any) -> Any:
    """Returns what the word held before."""
    return types.int64(word, types.int64), lambda _, builder, __, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def compare_swap(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Store `new` if the word still holds `old`, and return whether it did."""
    signature = types.boolean(word, types.int64, types.int64)
    return signature, lambda _, b, __, args: b.extract_value(b.cmpxchg(*args, "acq_rel", "acquire"), 1)


@intrinsic
def pause(_: Any) -> Any:
    """The processor's hint for a spin loop, which waits some tens of nanoseconds."""

    def code(_: Any, builder: Any, *__: Any) -> None:
        name, *args = ("llvm.aarch64.isb", I32(15)) if target.IS_ARM else ("llvm.x86.sse2.pause",)
        call_named(builder, name, ir.VoidType(), *args)

    return types.none(), code


@intrinsic(prefer_literal=True)
def call(_: Any, address: Any, first: Any, words: Any, count: Any) -> Any:
    """Call a C function with `first` and `count` more words. It may take fewer, since the caller pops the stack."""

    def code(_: Any, builder: Any, __: Any, args: Any) -> None:
        values = [args[1], *(builder.load(builder.gep(args[2], [I64(i)])) for i in range(count.literal_value))]
        function = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.none(types.int64, types.int64, words, count), code
