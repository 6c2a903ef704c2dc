"""A linear layer for many tokens on Hopper's tensor cores, fused with its epilogue.

Inputs and weights are both 16-bit, or both FP8 with a scale for each row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind_cuda.kernels.launch import launch, launch_dependents, prefetch_each, wait_for_previous
from crosswind_cuda.kernels.rowwise import gate, is_gated, sum_parts
from crosswind_cuda.tiles import GATED, Epilogue, MatmulTile, prefetched_bytes

TILE_GROUP = tl.constexpr(16)  # tiles of tokens that run together, so that L2 serves both them and the weights


@triton.jit
def program_tile(token_tiles: tl.tensor, output_tiles: tl.tensor) -> tl.tensor:
    per_group = TILE_GROUP * output_tiles
    group, within = tl.program_id(0) // per_group, tl.program_id(0) % per_group
    height = tl.minimum(token_tiles - group * TILE_GROUP, TILE_GROUP)
    return group * TILE_GROUP + within % height, within // height


@triton.jit
def prefetch_weights(
    values: tl.tensor, left: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr, PREFETCH: tl.constexpr
) -> None:
    """The start of this split's part of the rows from `left` on. `PREFETCH` is from `SplitK.prefetch`."""
    ROW: tl.constexpr = PREFETCH[0]
    if PREFETCH[2] > 0:
        rows, first = left + tl.arange(0, OUTPUTS if OUTPUTS > 128 else 128), tl.program_id(1) * PREFETCH[1]
        starts = values.to(tl.pointer_type(tl.uint8)) + rows.to(tl.int64) * ROW + first
        is_own = rows < tl.minimum(left + OUTPUTS, outputs)
        prefetch_each(starts, tl.where(is_own, tl.minimum(PREFETCH[2], ROW - first), 0))


@triton.jit
def store_tile(
    result: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    left: tl.tensor,
    outputs: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """The bias and the epilogue, on float32 [rows, outputs from `left` on]. Only the first split adds the bias."""
    OUTPUTS: tl.constexpr = result.shape[1]
    columns, width = left + tl.arange(0, OUTPUTS), outputs
    if bias is not None:
        result += tl.load(bias + columns, (columns < outputs) & (tl.program_id(1) == 0), 0.0)[None, :]
    if is_gated(EPILOGUE):
        result = gate(result.reshape(result.shape[0], OUTPUTS // 2, 2), EPILOGUE)
        columns, width = left // 2 + tl.arange(0, OUTPUTS // 2), outputs // 2
    pointers = out + rows[:, None].to(tl.int64) * width + columns[None, :]
    mask = valid[:, None] & (columns < width)[None, :]
    if EPILOGUE == "add":
        result += tl.load(pointers, mask)
    tl.store(pointers, result, mask)


@triton.jit
def _transpose(result: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Rounding to the type of `out` first halves what the transposition moves through shared memory."""
    return result.to(out.dtype.element_ty).T.to(tl.float32)


@triton.jit
def store_transposed(
    result: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    left: tl.tensor,
    outputs: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """`store_tile` for [outputs, rows]."""
    result = _transpose(result, out)
    store_tile(result, bias, out, tl.program_id(1) * tokens + rows, rows < tokens, left, outputs, EPILOGUE)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    split_size: tl.tensor,
    EPILOGUE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    launch_dependents()
    token_tile, output_tile = program_tile(tl.cdiv(tokens, TOKENS), tl.cdiv(outputs, OUTPUTS))
    top, left, start = token_tile * TOKENS, output_tile * OUTPUTS, tl.program_id(1) * split_size
    prefetch_weights(values, left, outputs, OUTPUTS, PREFETCH)
    wait_for_previous()

    result = tl.zeros((OUTPUTS, TOKENS) if TRANSPOSED else (TOKENS, OUTPUTS), tl.float32)
    for first in range(start, tl.minimum(start + split_size, inputs), INPUTS):
        if TRANSPOSED:
            result = tl.dot(weight.load([left, first]), x.load([top, first]).T, result)
        else:
            result = tl.dot(x.load([top, first]), weight.load([left, first]).T, result)
    if TRANSPOSED:
        result = _transpose(result, out)
    rows, columns = top + tl.arange(0, TOKENS), left + tl.arange(0, OUTPUTS)
    if x_scales is not None:
        result *= tl.load(x_scales + rows, rows < tokens, 0.0)[:, None]
        result *= tl.load(weight_scales + columns, columns < outputs, 0.0)[None, :]
    store_tile(result, bias, out, tl.program_id(1) * tokens + rows, rows < tokens, left, outputs, EPILOGUE)


class SplitK:
    """With `tile.splits`, several programs divide the inputs of one tile, and another kernel sums their results."""

    def __init__(self, out: Tensor, inputs: int, epilogue: Epilogue, tile: MatmulTile) -> None:
        self._out, self._epilogue, self._tile = out, epilogue, tile
        self.size = -(-inputs // (tile.splits * tile.inputs)) * tile.inputs
        self.count = -(-inputs // self.size)
        self.target, self.epilogue = out, epilogue
        if self.count > 1:
            shape = (self.count, out.shape[0], out.shape[1] * (2 if epilogue in GATED else 1))
            self.target, self.epilogue = out.new_empty(shape, dtype=torch.float32), "store"

    def prefetch(self, values: Tensor) -> tuple[int, int, int]:
        """In bytes: a row of these weights, a split's part of it, and how much of that part is prefetched."""
        row = values.stride(0) * values.element_size()
        part = self.size // 2 if values.dtype == torch.int32 else self.size * values.element_size()
        programs = -(-len(values) // self._tile.outputs) * self.count
        return row, part, min(part, prefetched_bytes(len(self._out), self._tile, programs, row))

    def finish(self) -> Tensor:
        return sum_parts(self._out, self.target, self._epilogue) if self.count > 1 else self._out


def input_descriptor(x: Tensor, tile: MatmulTile) -> TensorDescriptor:
    """It includes the spare rows after `x`: TMA reads those much faster than it fills missing rows with zeros."""
    inputs = x.shape[1]
    readable = (x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()) // inputs
    return TensorDescriptor(x, [readable, inputs], [inputs, 1], [tile.tokens, tile.inputs])


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    tile: MatmulTile,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """`scales` are those of the rows of `x` and of `weight`."""
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    split = SplitK(out, inputs, epilogue, tile)
    launch(
        _matmul,
        (-(-tokens // tile.tokens) * -(-outputs // tile.outputs), split.count),
        *(input_descriptor(x, tile), TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs])),
        *(weight, *scales, bias, split.target, tokens, outputs, inputs, split.size),
        *(split.epilogue, tile.tokens, tile.outputs, tile.inputs, tile.transposed, split.prefetch(weight)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return split.finish()
