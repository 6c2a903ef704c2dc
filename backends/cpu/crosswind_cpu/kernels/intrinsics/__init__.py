"""What numba lacks, in LLVM: typed pointers, vectors, tiles of them, and atomics. Kernels import all from here."""

from typing import Any, TypeAlias

from crosswind_cpu.kernels.intrinsics.arithmetic import (
    broadcast,
    from_integer_bits,
    multiply_add,
    nearest_integer,
    shift_into_exponent,
    turn_lanes,
    where_less,
)
from crosswind_cpu.kernels.intrinsics.pointers import PointerType, load, prefetch, stack_floats, store
from crosswind_cpu.kernels.intrinsics.threads import (
    atomic_add,
    atomic_read,
    atomic_replace,
    atomic_write,
    call,
    pause,
    words_at,
)
from crosswind_cpu.kernels.intrinsics.tiles import add_codes, add_outer, add_words, bits_of

Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Tile: TypeAlias = Any

__all__ = [
    "Pointer",
    "PointerType",
    "Tile",
    "Vector",
    "add_codes",
    "add_outer",
    "add_words",
    "atomic_add",
    "atomic_read",
    "atomic_replace",
    "atomic_write",
    "bits_of",
    "broadcast",
    "call",
    "from_integer_bits",
    "load",
    "multiply_add",
    "nearest_integer",
    "pause",
    "prefetch",
    "shift_into_exponent",
    "stack_floats",
    "store",
    "turn_lanes",
    "where_less",
    "words_at",
]
