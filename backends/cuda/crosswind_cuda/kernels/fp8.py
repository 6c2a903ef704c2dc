"""FP8 (e4m3) held in bytes. Ampere has no instructions for it, so there is a way by bits as well."""

import triton
import triton.language as tl

LARGEST = tl.constexpr(448.0)


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """From float32, saturating, and to the nearest even."""
    # So small a factor puts e4m3's exponents, its subnormals included, at the bottom of float32's.
    bits = (tl.minimum(tl.abs(values), LARGEST) * 2.0**-120).to(tl.int32, bitcast=True)
    signs = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | signs).to(tl.uint8)


@triton.jit
def from_fp8(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """To float16, exactly."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000  # the sign was extended over that bit
        values = bits.to(tl.float16, bitcast=True) * 256
    return values
