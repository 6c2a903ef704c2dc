"""How each dtype is stored, and its conversions to and from float32 or int64."""

from typing import Any

from llvmlite import ir

from crosswind_cpu.kernels.intrinsics.emit import F32, I8, I16, I32, I64, call_named, const, like, shuffle

FP8, FP4, E8M0 = "float8_e4m3fn", "float4_e2m1fn_x2", "float8_e8m0fnu"
STORED = {"float32": F32, "bfloat16": I16, "float16": I16, "int16": I16, "int32": I32, "int64": I64}
STORED |= dict.fromkeys((FP8, FP4, E8M0, "uint8", "uint4"), I8)
BITS = {"uint4": 4, FP4: 4, "uint8": 8, FP8: 8, "int16": 16, "float32": 32}


def fp8_over_256(builder: Any, stored: Any) -> Any:
    """FP8's bits, moved into a float16, have 1/256 of their value."""
    bits = builder.sext(stored, like(stored, I16))
    return widen(builder, builder.and_(builder.shl(bits, const(bits, 7)), const(bits, ~0x4000)), "float16")


def fp4_times_512(builder: Any, codes: Any) -> Any:
    """From e2m1 codes in int32 lanes to floats. The factor is that of `fp4_to_int16`."""
    magnitude = builder.and_(codes, const(codes, 7))
    bits = builder.add(builder.shl(magnitude, const(codes, 22)), const(codes, (126 + 9) << 23))
    subnormal = builder.mul(magnitude, const(codes, (127 + 8) << 23))  # the codes 0 and 1 stand for 0 and 0.5
    bits = builder.select(builder.icmp_unsigned("<", magnitude, const(codes, 2)), subnormal, bits)
    sign = builder.shl(builder.lshr(codes, const(codes, 3)), const(codes, 31))
    return builder.bitcast(builder.or_(bits, sign), like(codes, F32))


def fp4_to_int16(builder: Any, codes: Any) -> Any:
    """From e2m1 codes in 32 int16 lanes to 512 times their values. It is x86's byte lookup, on each high byte."""
    doubled = [0, 1, 2, 3, 4, 6, 8, 12]
    table = ir.VectorType(I8, 32)([*doubled, *(-value for value in doubled)] * 2)
    indices = builder.bitcast(builder.shl(codes, const(codes, 8)), ir.VectorType(I8, 64))
    halves = (shuffle(builder, indices, indices, list(range(start, start + 32))) for start in (0, 32))
    low, high = (call_named(builder, "llvm.x86.avx2.pshuf.b", table.type, table, half) for half in halves)
    return builder.bitcast(shuffle(builder, low, high, list(range(64))), codes.type)


def widen(builder: Any, stored: Any, element: str) -> Any:
    if element == "uint8":
        return builder.uitofp(stored, like(stored, F32))
    if element == FP8:
        small = fp8_over_256(builder, stored)
        return builder.fmul(small, const(small, 256.0))
    if element == E8M0:
        exponent = builder.zext(stored, like(stored, I32))
        return builder.bitcast(builder.shl(exponent, const(exponent, 23)), like(stored, F32))
    if element == "float16":
        return builder.fpext(builder.bitcast(stored, like(stored, ir.HalfType())), like(stored, F32))
    if element == "bfloat16":
        bits = builder.zext(stored, like(stored, I32))
        return builder.bitcast(builder.shl(bits, const(bits, 16)), like(stored, F32))
    return builder.sext(stored, I64) if element in ("int16", "int32") else stored


def _round_off(builder: Any, number: Any, places: int) -> Any:
    """A float32's bits without the last `places`, rounded to nearest with ties to even."""
    bits = builder.bitcast(number, I32)
    half = builder.add(builder.and_(builder.lshr(bits, I32(places)), I32(1)), I32((1 << places - 1) - 1))
    return builder.lshr(builder.add(bits, half), I32(places))


def narrow(builder: Any, number: Any, element: str) -> Any:
    if element == FP8:  # it saturates
        magnitude = call_named(builder, "llvm.fabs.f32", F32, number)
        magnitude = call_named(builder, "llvm.minnum.f32", F32, magnitude, F32(448.0))
        normal = builder.sub(_round_off(builder, magnitude, 20), I32(120 << 3))
        subnormal = builder.bitcast(builder.fadd(magnitude, F32(2.0**14)), I32)  # whose last bit is worth 2 ** -9
        bits = builder.select(builder.fcmp_ordered("<", magnitude, F32(2.0**-6)), subnormal, normal)
        sign = builder.and_(builder.lshr(builder.bitcast(number, I32), I32(24)), I32(0x80))
        return builder.trunc(builder.or_(bits, sign), I8)
    if element == "float16":
        return builder.bitcast(builder.fptrunc(number, ir.HalfType()), I16)
    if element == "bfloat16":
        rounded = builder.trunc(_round_off(builder, number, 16), I16)
        return builder.select(builder.fcmp_unordered("uno", number, number), I16(0x7FC0), rounded)
    return builder.trunc(number, STORED[element]) if element in ("int16", "int32") else number
