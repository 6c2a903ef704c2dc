"""A linear layer for many tokens on the tensor cores, with the gate or the residual after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind.runtime import Linear
from crosswind_cuda.kernels.launch import launch, let_next_start, prefetch, wait_for_previous
from crosswind_cuda.kernels.rowwise import add_parts, gate
from crosswind_cuda.tiles import Ending, MatmulTile

BAND = tl.constexpr(16)  # tiles of tokens that run side by side, so that they and the weights are both reused from L2


@triton.jit(do_not_specialize=["tokens", "ahead"])
def _matmul(
    x: tl.tensor,
    x_tiles: tl.tensor,
    weight: tl.tensor,
    weight_tiles: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    ahead: tl.tensor,
    ENDING: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    band, within = (
        tl.program_id(0) // (BAND * tl.cdiv(outputs, OUTPUTS)),
        tl.program_id(0) % (BAND * tl.cdiv(outputs, OUTPUTS)),
    )
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band * BAND, BAND)
    top, left = (band * BAND + within % height) * TOKENS, within // height * OUTPUTS
    rows, columns, steps = top + tl.arange(0, TOKENS), left + tl.arange(0, OUTPUTS), tl.arange(0, INPUTS)
    start = tl.program_id(1) * share
    end = tl.minimum(start + share, inputs)
    weights = weight + tl.minimum(columns, outputs - 1)[:, None].to(tl.int64) * inputs
    if top == 0:
        for first in range(start, tl.minimum(end, start + ahead), 1024):
            prefetch(weights + tl.minimum(first + 64 * tl.arange(0, 16), end - 1)[None, :], CHAINED)
    wait_for_previous(CHAINED)

    result = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for first in range(start, end, INPUTS):
        if x_tiles is not None:
            a, b = x_tiles.load([top, first]), weight_tiles.load([left, first])
        else:
            at = (first + steps)[None, :]
            a = tl.load(x + rows[:, None].to(tl.int64) * inputs + at, (rows < tokens)[:, None] & (at < inputs), 0.0)
            b = tl.load(weights + at, at < inputs, 0.0)
        result = tl.dot(a, b.T, result)
    if bias is not None:
        result += tl.load(bias + columns, (columns < outputs) & (start == 0), 0.0)[None, :]

    width = outputs
    if ENDING == "gate":
        result = gate(result.reshape(TOKENS, OUTPUTS // 2, 2))
        columns, width = left // 2 + tl.arange(0, OUTPUTS // 2), tl.multiple_of(outputs // 2, 8)
        columns = tl.max_contiguous(tl.multiple_of(columns, OUTPUTS // 2), OUTPUTS // 2)
    places = out + (tl.program_id(1) * tokens + rows)[:, None].to(tl.int64) * width + columns[None, :]
    inside = (rows < tokens)[:, None] & (columns < width)[None, :]
    if ENDING == "add":
        result += tl.load(places, inside)
    tl.store(places, result, inside)


def matmul(x: Tensor, linear: Linear, out: Tensor, ending: Ending, tile: MatmulTile) -> None:
    """With `tile.splits`, several programs share the inputs of one tile, and a second kernel adds up their parts."""
    weight, tokens = linear.weight, x.shape[0]
    outputs, inputs = weight.shape
    share = -(-inputs // (tile.splits * tile.inputs)) * tile.inputs
    splits = -(-inputs // share)
    target = x.new_empty((splits, tokens, outputs), dtype=torch.float32) if splits > 1 else out
    x_tiles = TensorDescriptor.from_tensor(x, [tile.tokens, tile.inputs]) if tile.tma else None
    weight_tiles = TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs]) if tile.tma else None
    launch(
        _matmul,
        (-(-tokens // tile.tokens) * -(-outputs // tile.outputs), splits),
        *(x, x_tiles, weight, weight_tiles, linear.bias, target, tokens, outputs, inputs, share),
        tile.ahead // (outputs * splits * 2),
        "store" if splits > 1 else ending,
        *(tile.tokens, tile.outputs, tile.inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        add_parts(out, target)
