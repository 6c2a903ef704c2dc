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
_MASK_AND_SET = tl.constexpr("{ .reg .b32 t; lop3.b32 t, $2, 0x000F000F, $3, 0xEA; mov.b32 {$0, $1}, t; }")

Kind = Literal["dense", "int4", "int8", "table", "fp8"]


class KernelWeight(NamedTuple):
    kind: Kind
    values: Tensor
    """[outputs, ...]: int32 words for "int4" and "table", bytes for "int8" and "fp8"."""
    scales: Tensor | None
    """float32 [outputs, groups], with any zero point in the lowest byte. For "table", each row's 16 values."""
    inputs: int
    group: int
    """The inputs that share a scale: a power of two from `CHUNK` up, or 0 for the whole row."""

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
def _pairs(words: tl.tensor, SHIFT: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    if tl.target_info.is_cuda():  # the compiler would take four instructions for this one
        operands = [words >> SHIFT, tl.full((1, 1), HIGH * 0x10001, tl.int32)]
        halves = tl.inline_asm_elementwise(_MASK_AND_SET, "=h,=h,r,r", operands, (tl.int16, tl.int16), True, pack=1)
    else:
        pairs = words >> SHIFT & 0x000F000F | HIGH * 0x10001
        halves = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return tl.join(halves[0], halves[1])


@triton.jit
def _fields(words: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """From [rows, words] to int16 [rows, inputs], with the bits of `HIGH` set above each code."""
    ROWS: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[1] // 4
    low = tl.join(_pairs(words, 0, HIGH), _pairs(words, 4, HIGH))
    high = tl.join(_pairs(words, 8, HIGH), _pairs(words, 12, HIGH))
    return tl.join(low, high).reshape(ROWS, CHUNKS, 8, 2, 2).permute(0, 1, 4, 3, 2).reshape(ROWS, CHUNKS * 32)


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
    """The weights [rows, BLOCK] from input `first` on. All rows must exist. Columns past the end are finite."""
    if KIND == "dense":
        tile = _load(values, rows, first, INPUTS, BLOCK)
    elif KIND == "table":
        codes = _fields(_load(values, rows, tl.multiple_of(first // 8, BLOCK // 8), INPUTS // 8, BLOCK // 8), 0)
        tile = tl.load(scales + rows[:, None] * 16 + codes).to(DTYPE)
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
            codes = _fields(words, HIGH).reshape(GROUPED).to(HALF, bitcast=True)
            tile = (codes - (zero | HIGH).to(tl.int16).to(HALF, bitcast=True)).to(DTYPE) * scale.to(DTYPE)
        tile = tile.to(DTYPE).reshape(rows.shape[0], BLOCK)
    return tile
