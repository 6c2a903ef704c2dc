"""`matvec` for packed weights. They stream in so fast that every instruction spent on a weight shows.

A thread holds one *run*, 16 bytes, of each row. Every tensor here has the shape that leaves a run's inputs and scale
in that same thread, so nothing passes through shared memory before the final sum.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda import card
from crosswind_cuda.kernels.codes import Codes, centred, scale_and_zero, scale_places
from crosswind_cuda.kernels.fp8 import from_fp8
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.matvec import finish
from crosswind_cuda.kernels.rowwise import RowNorm
from crosswind_cuda.tiles import Ending, MatvecTile


@triton.jit
def _int4_products(words: tl.tensor, scales: tl.tensor, eights: tl.tensor) -> tl.tensor:
    """A masked word, read as a float32, is a subnormal: its code times a power of two, which the input makes up for.

    So a weight costs one AND and one multiply-add.
    """
    RUNS: tl.constexpr = words.shape[1]
    sums, totals = tl.zeros(words.shape, tl.float32), tl.zeros((1, RUNS, 4), tl.float32)
    for field in tl.static_range(8):
        inputs = tl.split(eights[field % 4].reshape(1, RUNS, 4, 2))[field // 4]
        if field < 6:
            codes, factor = words & (15 << 4 * field), 2.0 ** (96 - 4 * field)
        else:  # these two would reach into the exponent
            codes, factor = words >> 8 & (15 << 4 * field - 8), 2.0 ** (104 - 4 * field)
        sums += codes.to(tl.float32, bitcast=True) * (inputs * factor)
        totals += inputs
    scale, zero = scale_and_zero(scales)
    return (tl.sum(sums, 2) * 2.0**53 - zero * tl.sum(totals, 2)) * scale


@triton.jit
def _byte_products(
    codes: tl.tensor, scales: tl.tensor, eights: tl.tensor, KIND: tl.constexpr, NATIVE_FP8: tl.constexpr
) -> tl.tensor:
    if KIND == "int8":
        scales, zero = scale_and_zero(scales)
        weights = centred(codes, zero[:, :, None])
    else:
        weights = from_fp8(codes, NATIVE_FP8)
    early, late = tl.split(weights.reshape(codes.shape[0], codes.shape[1], 2, 8).permute(0, 1, 3, 2))
    return tl.sum(early * eights[0] + late * eights[1], 2) * scales


@triton.jit
def _packed_matvec(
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
    RUN: tl.constexpr = 32 if KIND == "int4" else 16
    STORED: tl.constexpr = 4 if KIND == "int4" else 16
    RUNS: tl.constexpr = SPAN // RUN
    WIDTH: tl.constexpr = INPUTS // RUN * STORED
    top, runs, flat = tl.program_id(0) * ROWS, tl.arange(0, RUNS)[:, None], tl.arange(0, ROWS * RUNS)
    rows, stored = tl.minimum(top + tl.arange(0, ROWS), OUTPUTS - 1), tl.arange(0, RUNS * STORED)[None, :]
    places = values + rows[:, None].to(tl.int64) * WIDTH + stored
    held = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for first in tl.static_range(0, INPUTS, SPAN):
        skipped = first // RUN * STORED
        codes = tl.load(places + skipped, stored < WIDTH - skipped, 0, eviction_policy="evict_first")
        if GROUP:  # loaded flat, or neighbouring threads would take different rows
            flat_rows = tl.minimum(top + flat // RUNS, OUTPUTS - 1)
            steps = tl.load(scales + scale_places(flat_rows, first + flat % RUNS * RUN, INPUTS, GROUP)).reshape(
                ROWS, RUNS
            )
        else:
            steps = tl.load(scales + rows[:, None])
        held += ((codes.reshape(ROWS, RUNS, STORED), steps),)
    offset = None if bias is None else tl.load(bias + rows)
    wait_for_previous(CHAINED)

    residual = tl.load(out + rows) if ENDING == "add" else None
    products, squares = tl.zeros((ROWS, RUNS), tl.float32), tl.zeros((RUNS, 8), tl.float32)
    for first in tl.static_range(0, INPUTS, SPAN):
        eights = ()  # type: tuple[tl.tensor, ...]
        for within in tl.static_range(0, RUN, 8):
            columns, inside = first + runs * RUN + within + tl.arange(0, 8), runs < (INPUTS - first) // RUN
            inputs = tl.load(x + columns, inside, 0.0).to(tl.float32)
            if norm is not None:
                squares += inputs * inputs
                inputs *= tl.load(norm + columns, inside, 0.0)
            eights += (inputs.reshape(1, RUNS, 8),)
        codes, steps = held[first // SPAN]
        if KIND == "int4":
            products += _int4_products(codes, steps, eights)
        else:
            products += _byte_products(codes, steps, eights, KIND, NATIVE_FP8)
    finish(tl.sum(products, 1), None if norm is None else squares, offset, residual, out, EPS, OUTPUTS, INPUTS, ENDING)


def packed_matvec(
    x: Tensor, norm: RowNorm | None, codes: Codes, bias: Tensor | None, out: Tensor, ending: Ending, tile: MatvecTile
) -> Tensor:
    """For any kind but "table". The norm must be an RMS norm."""
    gain, _, eps = norm or (None, None, 0.0)
    launch(
        _packed_matvec,
        (-(-codes.outputs // tile.rows),),
        *(x, gain, codes.values, codes.scales, bias, out, eps, codes.outputs, codes.inputs, codes.kind, codes.group),
        *(ending, tile.rows, tile.span, card.current().fp8),
        num_warps=tile.warps,
    )
    return out
