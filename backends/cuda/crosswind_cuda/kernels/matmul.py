"""A linear layer for many tokens on Hopper's tensor cores, with the gate or the residual after it.

Inputs and weights are both 16-bit, or both FP8 with a scale for each row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.rowwise import add_parts, gate
from crosswind_cuda.tiles import Ending, MatmulTile

BAND = tl.constexpr(16)  # tiles of tokens that run side by side, so that they and the weights are both reused from L2


@triton.jit
def own_tile(token_tiles: tl.tensor, output_tiles: tl.tensor) -> tl.tensor:
    per_band = BAND * output_tiles
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(token_tiles - band * BAND, BAND)
    return band * BAND + within % height, within // height


@triton.jit
def store_tile(
    result: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    left: tl.tensor,
    outputs: tl.tensor,
    ENDING: tl.constexpr,
) -> None:
    """Finish float32 [rows, outputs from `left` on]. Of programs that split the inputs, the first adds the bias."""
    OUTPUTS: tl.constexpr = result.shape[1]
    columns, width = left + tl.arange(0, OUTPUTS), outputs
    if bias is not None:
        result += tl.load(bias + columns, (columns < outputs) & (tl.program_id(1) == 0), 0.0)[None, :]
    if ENDING == "gate":
        result = gate(result.reshape(result.shape[0], OUTPUTS // 2, 2))
        columns, width = left // 2 + tl.arange(0, OUTPUTS // 2), outputs // 2
    places, inside = (
        out + rows[:, None].to(tl.int64) * width + columns[None, :],
        real[:, None] & (columns < width)[None, :],
    )
    if ENDING == "add":
        result += tl.load(places, inside)
    tl.store(places, result, inside)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    ENDING: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    down, across = own_tile(tl.cdiv(tokens, TOKENS), tl.cdiv(outputs, OUTPUTS))
    top, left, start = down * TOKENS, across * OUTPUTS, tl.program_id(1) * share
    wait_for_previous(CHAINED)

    result = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for first in range(start, tl.minimum(start + share, inputs), INPUTS):
        result = tl.dot(x.load([top, first]), weight.load([left, first]).T, result)
    rows, columns = top + tl.arange(0, TOKENS), left + tl.arange(0, OUTPUTS)
    if x_scales is not None:
        result *= tl.load(x_scales + rows, rows < tokens, 0.0)[:, None]
        result *= tl.load(weight_scales + columns, columns < outputs, 0.0)[None, :]
    store_tile(result, bias, out, tl.program_id(1) * tokens + rows, rows < tokens, left, outputs, ENDING)


def divide_inputs(out: Tensor, inputs: int, tile: MatmulTile) -> tuple[int, int, Tensor]:
    """With `tile.splits`, several programs share the inputs of one tile, and `add_parts` then adds up their results.

    Returns the inputs of each, how many they are, and where they write.
    """
    share = -(-inputs // (tile.splits * tile.inputs)) * tile.inputs
    splits = -(-inputs // share)
    return share, splits, out.new_empty((splits, *out.shape), dtype=torch.float32) if splits > 1 else out


def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    ending: Ending,
    tile: MatmulTile,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """`scales` are those of the rows of `x` and of `weight`."""
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    share, splits, target = divide_inputs(out, inputs, tile)
    # TMA reads rows of garbage, whose results are dropped, much faster than it fills missing rows with zeros.
    readable = (x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()) // inputs
    launch(
        _matmul,
        (-(-tokens // tile.tokens) * -(-outputs // tile.outputs), splits),
        TensorDescriptor(x, [readable, inputs], [inputs, 1], [tile.tokens, tile.inputs]),
        TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs]),
        *(*scales, bias, target, tokens, outputs, inputs, share),
        "store" if splits > 1 else ending,
        *(tile.tokens, tile.outputs, tile.inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        add_parts(out, target)
    return out
