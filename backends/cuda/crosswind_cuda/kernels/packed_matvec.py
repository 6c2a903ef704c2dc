"""The parts of `matvec` for quantised weights. These arrive so fast that every instruction spent on one matters.

A thread holds one 16-byte chunk of each row. The tensors' shapes keep a chunk's inputs and scale in that same thread,
so nothing passes through shared memory before the final sum.
"""

import triton
import triton.language as tl

from crosswind_cuda.kernels.fp8 import from_fp8
from crosswind_cuda.kernels.weights import (
    fp4_scale,
    fp4_scale_words,
    is_fp4,
    scale_and_zero,
    scale_offsets,
    subtract_zero,
)


@triton.jit
def _int4_products(words: tl.tensor, scales: tl.tensor, vectors: tl.tensor) -> tl.tensor:
    """A masked word, read as a float32, is a subnormal number: the code times a power of two.

    The input is scaled by the inverse power, so a weight costs one AND and one multiply-add.
    """
    CHUNKS: tl.constexpr = words.shape[1]
    sums, totals = tl.zeros(words.shape, tl.float32), tl.zeros((1, CHUNKS, 4), tl.float32)
    for field in tl.static_range(8):
        inputs = tl.split(vectors[field % 4].reshape(1, CHUNKS, 4, 2))[field // 4]
        if field < 6:
            codes, factor = words & (15 << 4 * field), 2.0 ** (96 - 4 * field)
        else:  # these two would reach into the exponent
            codes, factor = words >> 8 & (15 << 4 * field - 8), 2.0 ** (104 - 4 * field)
        sums += codes.to(tl.float32, bitcast=True) * (inputs * factor)
        totals += inputs
    scale, zero = scale_and_zero(scales)
    return (tl.sum(sums, 2) * 2.0**53 - zero * tl.sum(totals, 2)) * scale


@triton.jit
def _fp4_products(
    words: tl.tensor, scales: tl.tensor, vectors: tl.tensor, groups: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """A multiplication and a mask turn a code into a float32 that is 2**-126 times its value."""
    CHUNKS: tl.constexpr = words.shape[1]
    products, sums = tl.zeros(scales[0].shape, tl.float32), tl.zeros(words.shape, tl.float32)
    for index in tl.static_range(4):
        pairs, inputs = words >> 4 * index & 0x000F000F, tl.split(vectors[index].reshape(1, CHUNKS, 4, 2) * 2.0**96)
        sums += (pairs * 0x10400000 & -0x7E400000).to(tl.float32, bitcast=True) * inputs[0]
        sums += (pairs * 0x1040 & -0x7E400000).to(tl.float32, bitcast=True) * inputs[1]
        if (index + 1) * 8 % GROUP == 0:
            products += tl.sum(sums, 2) * (fp4_scale(scales[0], groups + index * 8 // GROUP, KIND) * 2.0**30)
            sums = tl.zeros(words.shape, tl.float32)
    return products * scales[1].to(tl.float32, bitcast=True) if KIND == "nvfp4" else products


@triton.jit
def _byte_products(codes: tl.tensor, scales: tl.tensor, vectors: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "int8":
        scales, zero = scale_and_zero(scales)
        weights = subtract_zero(codes, zero[:, :, None])
    else:
        weights = from_fp8(codes)
    low, high = tl.split(weights.reshape(codes.shape[0], codes.shape[1], 2, 8).permute(0, 1, 3, 2))
    return tl.sum(low * vectors[0] + high * vectors[1], 2) * scales


@triton.jit
def load_packed(
    values: tl.tensor,
    scales: tl.tensor,
    top: tl.tensor,
    last_row: tl.tensor,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """For each block of the rows from `top` on: the codes [rows, chunks, elements], and each chunk's scale."""
    CHUNK: tl.constexpr = 32 if values.dtype.element_ty == tl.int32 else 16
    ELEMENTS: tl.constexpr = 4 if CHUNK == 32 else 16
    CHUNKS: tl.constexpr = BLOCK // CHUNK
    WIDTH: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK * ELEMENTS
    rows, columns = tl.minimum(top + tl.arange(0, ROWS), last_row), tl.arange(0, CHUNKS * ELEMENTS)[None, :]
    pointers, flat = values + rows[:, None].to(tl.int64) * WIDTH + columns, tl.arange(0, ROWS * CHUNKS)
    blocks = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for first in tl.static_range(0, INPUTS, BLOCK):
        skipped = first // CHUNK * ELEMENTS
        codes = tl.load(pointers + skipped, columns < WIDTH - skipped, 0, eviction_policy="evict_first")
        # Scales are loaded as one dimension, or neighbouring threads would get different rows.
        flat_rows, flat_inputs = tl.minimum(top + flat // CHUNKS, last_row), first + flat % CHUNKS * CHUNK
        if is_fp4(KIND):
            words, row_scales = fp4_scale_words(scales, flat_rows, flat_inputs, INPUTS, GROUP)
            chunk_scales = tl.load(words).reshape(ROWS, CHUNKS), tl.load(row_scales).reshape(ROWS, CHUNKS)
        elif GROUP:
            chunk_scales = tl.load(scales + scale_offsets(flat_rows, flat_inputs, INPUTS, GROUP)).reshape(ROWS, CHUNKS)
        else:
            chunk_scales = tl.load(scales + rows[:, None])
        blocks += ((codes.reshape(ROWS, CHUNKS, ELEMENTS), chunk_scales),)
    return blocks


@triton.jit
def packed_products(
    x: tl.tensor,
    norm: tl.tensor,
    blocks: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Partial sums of each row's products, and of the inputs' squares. `blocks` are from `load_packed`."""
    CHUNKS: tl.constexpr = blocks[0][0].shape[1]
    CHUNK: tl.constexpr = BLOCK // CHUNKS
    products, squares = tl.zeros((blocks[0][0].shape[0], CHUNKS), tl.float32), tl.zeros((CHUNKS, 8), tl.float32)
    chunks = tl.arange(0, CHUNKS)[:, None]
    for first in tl.static_range(0, INPUTS, BLOCK):
        vectors = ()  # type: tuple[tl.tensor, ...]
        for within in tl.static_range(0, CHUNK, 8):
            columns, mask = (
                first + chunks * CHUNK + within + tl.arange(0, 8),
                chunks < (INPUTS - first - within + CHUNK - 1) // CHUNK,
            )
            inputs = tl.load(x + columns, mask, 0.0).to(tl.float32)
            if norm is not None:
                squares += inputs * inputs
                inputs *= tl.load(norm + columns, mask, 0.0)
            vectors += (inputs.reshape(1, CHUNKS, 8),)
        codes, scales = blocks[first // BLOCK]
        if KIND == "int4":
            products += _int4_products(codes, scales, vectors)
        elif is_fp4(KIND):
            groups = (first + tl.arange(0, CHUNKS)[None, :] * CHUNK) // GROUP
            products += _fp4_products(codes, scales, vectors, groups, KIND, GROUP)
        else:
            products += _byte_products(codes, scales, vectors, KIND)
    return products, squares
