"""A linear layer on Hopper's FP8 tensor cores, for weights with a scale for each group of 128 inputs or more.

The accumulator is kept in units of the current group's scale, and is multiplied by the ratio of two scales between
groups. So the tensor cores accumulate in place, and a second accumulator does not halve the tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.kernels.matmul import SplitK, input_descriptor, prefetch_weights, program_tile, store_transposed
from crosswind_cuda.kernels.weights import KernelWeight, scale_offsets
from crosswind_cuda.tiles import Epilogue, MatmulTile


@triton.jit(do_not_specialize=["tokens"])
def _block_fp8_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    split_size: tl.tensor,
    EPILOGUE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    launch_dependents()
    token_tile, output_tile = program_tile(tl.cdiv(tokens, TOKENS), tl.cdiv(outputs, OUTPUTS))
    top, left, start = token_tile * TOKENS, output_tile * OUTPUTS, tl.program_id(1) * split_size
    rows, weight_rows = top + tl.arange(0, ROWS), tl.minimum(left + tl.arange(0, OUTPUTS), outputs - 1)
    end = tl.minimum(start + split_size, INPUTS)
    scale = tl.load(scales + scale_offsets(weight_rows, start, INPUTS, GROUP))
    prefetch_weights(values, left, outputs, OUTPUTS, PREFETCH)
    wait_for_previous()

    # The weights are the left operand, so that a thread holds few outputs and needs few scales. The largest tile is
    # computed in two halves: one is rescaled while the tensor cores work on the other.
    result, second = tl.zeros((OUTPUTS, ROWS), tl.float32), tl.zeros((OUTPUTS, ROWS), tl.float32)
    ratio = tl.full((OUTPUTS, 1), 1, tl.float32)
    for first in tl.range(start, end, BLOCK, num_stages=STAGES):  # with `num_stages` the scales are pipelined too
        next_scale = tl.load(scales + scale_offsets(weight_rows, first + BLOCK, INPUTS, GROUP))
        weights, inputs = weight.load([left, first]), x.load([top, first])
        if ROWS < TOKENS:
            second_inputs = x.load([top + ROWS, first])
        result = tl.dot(weights, inputs.T, result)
        if ROWS < TOKENS:
            second = tl.dot(weights, second_inputs.T, second * ratio)
        ratio, scale = (scale / next_scale)[:, None], next_scale
        result *= ratio
    if ROWS < TOKENS:
        second *= ratio * scale[:, None] * tl.load(x_scales + rows + ROWS, rows + ROWS < tokens, 0.0)[None, :]
        store_transposed(second, bias, out, rows + ROWS, tokens, left, outputs, EPILOGUE)
    result *= scale[:, None] * tl.load(x_scales + rows, rows < tokens, 0.0)[None, :]
    store_transposed(result, bias, out, rows, tokens, left, outputs, EPILOGUE)


def block_fp8_matmul(
    x: Tensor,
    x_scales: Tensor,
    weight: KernelWeight,
    bias: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    tile: MatmulTile,
) -> Tensor:
    """`x` is FP8, with a scale for each row. No weight's scale may be 0."""
    tokens, split = x.shape[0], SplitK(out, weight.inputs, epilogue, tile)
    rows = min(tile.tokens, 128)
    launch(
        _block_fp8_matmul,
        (-(-tokens // tile.tokens) * -(-weight.outputs // tile.outputs), split.count),
        input_descriptor(x, tile._replace(tokens=rows)),
        TensorDescriptor.from_tensor(weight.values.view(torch.float8_e4m3fn), [tile.outputs, tile.inputs]),
        *(weight.values, x_scales, weight.scales, bias, split.target, tokens, weight.outputs, split.size),
        *(split.epilogue, weight.inputs, weight.group, tile.tokens, tile.outputs, tile.inputs, rows, tile.stages),
        split.prefetch(weight.values),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return split.finish()
