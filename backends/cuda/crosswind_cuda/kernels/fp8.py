"""FP8 (e4m3) stored as bytes. Ampere has no FP8 instructions, so it converts with integer operations."""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """From float32. It saturates, and rounds to the nearest even."""
    # This factor maps e4m3's exponents, subnormals included, onto the lowest exponents of float32.
    bits = (tl.minimum(tl.abs(values), FP8_MAX) * 2.0**-120).to(tl.int32, bitcast=True)
    signs = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | signs).to(tl.uint8)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """To float16, exactly."""
    if tl.target_info.cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000  # the sign was extended over that bit
        values = bits.to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def load_cached(source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From a KV cache that is either in FP8 or in `dtype`."""
    stored = tl.load(source, mask, 0)
    return from_fp8(stored).to(dtype) if stored.dtype == tl.uint8 else stored
