"""A linear layer for one token, with the norm before it and the gate or the residual after it.

One token leaves nothing to do but stream the weights. Each program takes a few whole rows into its registers before
it waits for its input, so the stream does not stop between layers.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda import card
from crosswind_cuda.kernels.codes import Codes, load_scales, scale_and_zero
from crosswind_cuda.kernels.fp8 import from_fp8
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.rowwise import RowNorm, gate
from crosswind_cuda.tiles import Ending, MatvecTile


@triton.jit
def _quarters(values: tl.tensor) -> tl.tensor:
    even, odd = tl.split(values.reshape(values.shape[0], values.shape[1], 2, 2))
    return tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1]


@triton.jit
def _int4_products(words: tl.tensor, scales: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """[rows, runs], from words [rows, 4 * runs], scales [rows, runs] and float32 inputs [1, 32 * runs].

    A masked word, read as a float32, is a subnormal: its code times a power of two, which the input makes up for.
    So a weight costs one AND and one multiply-add.
    """
    RUNS: tl.constexpr = scales.shape[1]
    words, vector = words.reshape(words.shape[0], RUNS, 4), vector.reshape(RUNS, 4, 4, 2)
    low, high = tl.split(vector.permute(0, 2, 1, 3))
    inputs = _quarters(low) + _quarters(high)
    sums, totals = tl.zeros(words.shape, tl.float32), tl.zeros((RUNS, 4), tl.float32)
    for field in tl.static_range(8):
        if field < 6:
            codes, factor = words & (15 << 4 * field), 2.0 ** (96 - 4 * field)
        else:  # these two would reach into the exponent
            codes, factor = words >> 8 & (15 << 4 * field - 8), 2.0 ** (104 - 4 * field)
        sums += codes.to(tl.float32, bitcast=True) * (inputs[field] * factor)[None, :, :]
        totals += inputs[field]
    scale, zero = scale_and_zero(scales)
    return (tl.sum(sums, 2) * 2.0**53 - zero * tl.sum(totals, 1)[None, :]) * scale


@triton.jit
def _matvec(
    x: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ENDING: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    PACKING: tl.constexpr = 8 if KIND == "int4" else 1
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SPAN)[None, :]
    real, packed = rows < OUTPUTS, tl.arange(0, SPAN // PACKING)[None, :]
    places = values + rows[:, None].to(tl.int64) * (INPUTS // PACKING) + packed
    # Rows are held in spans, because a tensor's length must be a power of two and a row's need not be.
    weights = ()  # type: tuple[tl.tensor, ...]
    gains = ()  # type: tuple[tl.tensor, ...]
    steps = ()  # type: tuple[tl.tensor, ...]
    for first in tl.static_range(0, INPUTS, SPAN):
        inside = real[:, None] & (packed < (INPUTS - first) // PACKING)
        weights += (tl.load(places + first // PACKING, inside, 0, eviction_policy="evict_first"),)
        if KIND == "int4":
            runs = first + tl.arange(0, SPAN // 32) * 32
            steps += (load_scales(scales, tl.minimum(rows, OUTPUTS - 1), runs, INPUTS, GROUP),)
        if norm is not None:
            gains += (tl.load(norm + first + columns, columns < INPUTS - first, 0.0),)
    if KIND == "fp8":
        row_scales = tl.load(scales + rows, real)
    if bias is not None:
        offset = tl.load(bias + rows, real)
    wait_for_previous(CHAINED)

    if ENDING == "add":
        residual = tl.load(out + rows, real)
    products = tl.zeros((ROWS, SPAN // 32 if KIND == "int4" else SPAN), tl.float32)
    squares = tl.zeros((1, SPAN), tl.float32)
    for first in tl.static_range(0, INPUTS, SPAN):
        vector = tl.load(x + first + columns, columns < INPUTS - first, 0.0).to(tl.float32)
        if norm is not None:
            squares += vector * vector
            vector *= gains[first // SPAN]
        if KIND == "int4":
            products += _int4_products(weights[first // SPAN], steps[first // SPAN], vector)
        elif KIND == "fp8":
            products += from_fp8(weights[first // SPAN], NATIVE_FP8) * vector
        else:
            products += weights[first // SPAN] * vector
    result = tl.sum(products, 1)
    if KIND == "fp8":
        result *= row_scales
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    if bias is not None:
        result += offset
    if ENDING == "gate":
        pairs = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        tl.store(out + pairs, gate(result.reshape(ROWS // 2, 2)), pairs < OUTPUTS // 2)
    else:
        tl.store(out + rows, result + residual if ENDING == "add" else result, real)


def matvec(
    x: Tensor, norm: RowNorm | None, codes: Codes, bias: Tensor | None, out: Tensor, ending: Ending, tile: MatvecTile
) -> Tensor:
    """For dense and int4 weights, and FP8 with one scale a row. The norm must be an RMS norm."""
    gain, _, eps = norm or (None, None, 0.0)
    launch(
        _matvec,
        (-(-codes.outputs // tile.rows),),
        *(x, gain, codes.values, codes.scales, bias, out, eps, codes.outputs, codes.inputs, codes.kind, codes.group),
        *(ending, tile.rows, tile.span, card.current().fp8),
        num_warps=tile.warps,
    )
    return out
