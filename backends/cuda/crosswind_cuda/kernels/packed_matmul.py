"""A linear layer whose weights are unpacked on their way to the tensor cores; and unpacking alone, for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda import card
from crosswind_cuda.kernels.codes import Codes, weight_tile
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.matmul import divide_inputs, own_tile, store_tile
from crosswind_cuda.kernels.rowwise import add_parts
from crosswind_cuda.tiles import Ending, MatmulTile

UNPACKED_AT_ONCE = (32, 256)


@triton.jit
def tile_product(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    x_rows: tl.tensor,
    weight_rows: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> tl.tensor:
    """float32 [x rows, weight rows], over the inputs from `start` to `end`. All those rows must exist."""
    # The weights are the left operand, because only that one can go from registers to Hopper's tensor cores.
    result = tl.zeros((weight_rows.shape[0], x_rows.shape[0]), tl.float32)
    for step in range(start // SPAN, tl.cdiv(end, SPAN)):
        columns = step * SPAN + tl.arange(0, SPAN)[None, :]
        places = x + x_rows[:, None].to(tl.int64) * INPUTS + columns
        inputs = tl.load(places) if INPUTS % SPAN == 0 else tl.load(places, columns < INPUTS, 0.0)
        tile = weight_tile(
            values, scales, weight_rows, step * SPAN, x.dtype.element_ty, KIND, INPUTS, GROUP, SPAN, NATIVE_FP8
        )
        result = tl.dot(tile, inputs.T, result, input_precision="ieee")
    return result.T


@triton.jit(do_not_specialize=["tokens"])
def _packed_matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    share: tl.tensor,
    ENDING: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    down, across = own_tile(tl.cdiv(tokens, TOKENS), tl.cdiv(outputs, OUTPUTS))
    rows, left, start = down * TOKENS + tl.arange(0, TOKENS), across * OUTPUTS, tl.program_id(1) * share
    x_rows, weight_rows = tl.minimum(rows, tokens - 1), tl.minimum(left + tl.arange(0, OUTPUTS), outputs - 1)
    end = tl.minimum(start + share, INPUTS)
    wait_for_previous(CHAINED)
    result = tile_product(x, values, scales, x_rows, weight_rows, start, end, KIND, INPUTS, GROUP, SPAN, NATIVE_FP8)
    store_tile(result, bias, out, tl.program_id(1) * tokens + rows, rows < tokens, left, outputs, ENDING)


def packed_matmul(
    x: Tensor, codes: Codes, bias: Tensor | None, out: Tensor, ending: Ending, tile: MatmulTile
) -> Tensor:
    tokens = x.shape[0]
    share, splits, target = divide_inputs(out, codes.inputs, tile)
    launch(
        _packed_matmul,
        (-(-tokens // tile.tokens) * -(-codes.outputs // tile.outputs), splits),
        *(x, codes.values, codes.scales, bias, target, tokens, codes.outputs, share),
        *("store" if splits > 1 else ending, codes.kind, codes.inputs, codes.group),
        *(tile.tokens, tile.outputs, tile.inputs, card.current().fp8),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        add_parts(out, target)
    return out


@triton.jit
def _unpack(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    rows, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * SPAN
    tile = weight_tile(
        values,
        scales,
        tl.minimum(rows, outputs - 1),
        first,
        out.dtype.element_ty,
        KIND,
        INPUTS,
        GROUP,
        SPAN,
        NATIVE_FP8,
    )
    columns = first + tl.arange(0, SPAN)[None, :]
    wait_for_previous(CHAINED)
    tl.store(out + rows[:, None].to(tl.int64) * INPUTS + columns, tile, (rows < outputs)[:, None] & (columns < INPUTS))


def unpack(codes: Codes, like: Tensor) -> Tensor:
    out, (rows, span) = like.new_empty(codes.outputs, codes.inputs), UNPACKED_AT_ONCE
    launch(
        _unpack,
        (-(-codes.outputs // rows), -(-codes.inputs // span)),
        *(codes.values, codes.scales, out, codes.outputs, codes.kind, codes.inputs, codes.group),
        *(rows, span, card.current().fp8),
    )
    return out
