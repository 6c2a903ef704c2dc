"""The layout in which the kernels read a weight matrix of any format, and how they dequantise a tile of it.

Rows are outputs. With 4 bits, each chunk of 32 inputs takes four int32 words, and field `j + 4e` of word `t` holds
input `8j + 2t + e`. One shift and one mask then give each thread the pair that the tensor cores expect.
"""

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.fp8 import from_fp8

CHUNK = 32
BF16_FP4_FACTOR = tl.constexpr(2.0**26)
"""A bfloat16 tile of FP4 weights is too small by this factor, which saves a multiplication for each weight."""
_MASK_AND_SET = tl.constexpr("{ .reg .b32 t; lop3.b32 t, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, t; }")

Kind = Literal["dense", "int4", "int8", "table", "fp8", "mxfp4", "nvfp4"]


class KernelWeight(NamedTuple):
    kind: Kind
    values: Tensor
    """[outputs, ...]: int32 words for the kinds of 4 bits, bytes for "int8" and "fp8"."""
    scales: Tensor | None
    """float32 [outputs, groups], with any zero point in the lowest byte. For "table", each row's 16 values.

    For FP4, int32 words of four one-byte scales, and then a word with the row's float32 scale.
    """
    inputs: int
    group: int
    """The inputs that share a scale: a power of two from `CHUNK` up (for FP4, 8 to 32), or 0 for the whole row."""

    @property
    def outputs(self) -> int:
        return self.values.shape[0]


@triton.jit
def scale_and_zero(scales: tl.tensor) -> tl.tensor:
    bits = scales.to(tl.int32, bitcast=True)
    return (bits & ~0xFF).to(tl.float32, bitcast=True), bits & 0xFF


@triton.jit
def scale_offsets(rows: tl.tensor, inputs: tl.tensor, INPUTS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """An input past the end gets the row's last scale."""
    WIDTH: tl.constexpr = GROUP if GROUP else INPUTS
    return rows * ((INPUTS + WIDTH - 1) // WIDTH) + tl.minimum(inputs, INPUTS - 1) // WIDTH


@triton.constexpr_function
def is_fp4(kind: str) -> bool:
    return kind.endswith("fp4")


@triton.jit
def fp4_scale_words(
    scales: tl.tensor, rows: tl.tensor, inputs: tl.tensor, INPUTS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Pointers to the words that hold these inputs' scales, and to the rows' scales."""
    WORDS: tl.constexpr = (INPUTS + 4 * GROUP - 1) // (4 * GROUP)
    starts = scales + rows * (WORDS + 1)
    return starts + tl.minimum(inputs // (4 * GROUP), WORDS - 1), starts + WORDS


@triton.jit
def fp4_scale(words: tl.tensor, groups: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The float32 scales of these groups, without the row's."""
    bits = words >> groups % 4 * 8 & 0xFF
    return (bits << 23).to(tl.float32, bitcast=True) if KIND == "mxfp4" else from_fp8(bits.to(tl.uint8)).to(tl.float32)


@triton.jit
def subtract_zero(codes: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """`codes - zero` in float32. Adding to the bits of 1.5 * 2**23 avoids a slow integer conversion."""
    return (codes + (0x4B400000 - zero)).to(tl.float32, bitcast=True) - 1.5 * 2.0**23


@triton.jit
def _load(values: tl.tensor, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = first + tl.arange(0, BLOCK)[None, :]
    pointers = values + rows[:, None].to(tl.int64) * WIDTH + columns
    return tl.load(pointers) if WIDTH % BLOCK == 0 else tl.load(pointers, columns < WIDTH, 0)


@triton.jit
def _pairs(words: tl.tensor, SHIFT: tl.constexpr, HIGH: tl.constexpr, FP4_SHIFT: tl.constexpr) -> tl.tensor:
    words = words >> SHIFT
    if FP4_SHIFT:  # one copy of a code gives the sign, and the other the exponent and the mantissa
        codes = words & 0x000F000F
        words = codes * 0x1040 if FP4_SHIFT == 6 else codes << 12 | codes << FP4_SHIFT
    mask = tl.full((1, 1), -0x7FFF8000 | 0x70007 << FP4_SHIFT if FP4_SHIFT else 0x000F000F, tl.int32)
    high = tl.full((1, 1), HIGH * 0x10001, tl.int32)
    if tl.target_info.is_cuda():  # the compiler would take four instructions for this one
        operands = [words, mask, high]
        halves = tl.inline_asm_elementwise(_MASK_AND_SET, "=h,=h,r,r,r", operands, (tl.int16, tl.int16), True, pack=1)
    else:
        halves = (words & mask | high).to(tl.int16), ((words & mask | high) >> 16).to(tl.int16)
    return tl.join(halves[0], halves[1])


@triton.jit
def _fields(words: tl.tensor, HIGH: tl.constexpr, FP4_SHIFT: tl.constexpr) -> tl.tensor:
    """From [rows, words] to int16 [rows, inputs], with the bits of `HIGH` set above each code.

    With `FP4_SHIFT`, a code's sign moves to the top bit, and its other bits move up by that many.
    """
    ROWS: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[1] // 4
    low = tl.join(_pairs(words, 0, HIGH, FP4_SHIFT), _pairs(words, 4, HIGH, FP4_SHIFT))
    high = tl.join(_pairs(words, 8, HIGH, FP4_SHIFT), _pairs(words, 12, HIGH, FP4_SHIFT))
    return tl.join(low, high).reshape(ROWS, CHUNKS, 8, 2, 2).permute(0, 1, 4, 3, 2).reshape(ROWS, CHUNKS * 32)


@triton.jit
def _fp4_tile(words: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """As the low bits of a wider float's exponent and the top of its mantissa, a code is off by a power of two."""
    ROWS: tl.constexpr = words.shape[0]
    GROUPED: tl.constexpr = (ROWS, scale.shape[1], GROUP)
    if DTYPE.is_bf16():
        codes = _fields(words, 0, 6).reshape(GROUPED).to(tl.bfloat16, bitcast=True)
        tile = codes * (scale * (2.0**126 / BF16_FP4_FACTOR)).to(tl.bfloat16)
    else:
        tile = _fields(words, 0, 9).reshape(GROUPED).to(tl.float16, bitcast=True) * (scale * 2.0**14)
    return tile.to(DTYPE).reshape(ROWS, words.shape[1] * 8)


@triton.jit
def restore_scale(result: tl.tensor, DTYPE: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Call it on a `weight_tile`, or on a sum of products with such tiles."""
    return result * BF16_FP4_FACTOR if is_fp4(KIND) and DTYPE.is_bf16() else result


@triton.jit
def weight_tile(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    DTYPE: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weights [rows, BLOCK] from input `first` on, before `restore_scale`. Columns past the end are finite."""
    if KIND == "dense":
        tile = _load(values, rows, first, INPUTS, BLOCK)
    elif KIND == "table":
        codes = _fields(_load(values, rows, tl.multiple_of(first // 8, BLOCK // 8), INPUTS // 8, BLOCK // 8), 0, 0)
        tile = tl.load(scales + rows[:, None] * 16 + codes).to(DTYPE)
    elif is_fp4(KIND):
        PER_WORD: tl.constexpr = 4 if BLOCK >= 4 * GROUP else BLOCK // GROUP
        starts = first + tl.arange(0, BLOCK // GROUP // PER_WORD)[None, :] * (4 * GROUP)
        pointers, row_scales = fp4_scale_words(scales, rows[:, None], starts, INPUTS, GROUP)
        bits = tl.load(pointers)
        # Without `arange`, which would make Triton pass the whole tile through shared memory.
        if PER_WORD == 4:
            bits = tl.join(bits, bits >> 16)
        else:
            bits >>= first // GROUP % 4 * 8
        if PER_WORD > 1:
            bits = tl.join(bits, bits >> 8)
        scale = fp4_scale(bits.reshape(rows.shape[0], BLOCK // GROUP), 0, KIND)
        if KIND == "nvfp4":
            scale *= tl.load(row_scales).to(tl.float32, bitcast=True)
        words = _load(values, rows, tl.multiple_of(first // 8, BLOCK // 8), (INPUTS + 31) // 32 * 4, BLOCK // 8)
        tile = _fp4_tile(words, scale[:, :, None], DTYPE, GROUP)
    else:
        PER_SCALE: tl.constexpr = GROUP if GROUP and GROUP < BLOCK else BLOCK
        GROUPED: tl.constexpr = (rows.shape[0], BLOCK // PER_SCALE, PER_SCALE)
        groups = first + tl.arange(0, BLOCK // PER_SCALE)[None, :] * PER_SCALE
        scale = tl.load(scales + scale_offsets(rows[:, None], groups, INPUTS, GROUP))[:, :, None]
        if KIND == "fp8":
            tile = from_fp8(_load(values, rows, first, INPUTS, BLOCK)).reshape(GROUPED) * scale
        elif KIND == "int8":
            scale, zero = scale_and_zero(scale)
            tile = subtract_zero(_load(values, rows, first, INPUTS, BLOCK).reshape(GROUPED), zero) * scale
        else:
            # As `subtract_zero`, but in 16 bits, two at a time.
            HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
            HIGH: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
            scale, zero = scale_and_zero(scale)
            words = _load(values, rows, tl.multiple_of(first // 8, BLOCK // 8), INPUTS // 8, BLOCK // 8)
            codes = _fields(words, HIGH, 0).reshape(GROUPED).to(HALF, bitcast=True)
            tile = (codes - (zero | HIGH).to(tl.int16).to(HALF, bitcast=True)).to(DTYPE) * scale.to(DTYPE)
        tile = tile.to(DTYPE).reshape(rows.shape[0], BLOCK)
    return tile
