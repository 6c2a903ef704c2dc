"""A linear layer for many tokens on the tensor cores, with the gate or the residual after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crosswind.runtime import Linear
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.rowwise import add_parts, gate
from crosswind_cuda.tiles import Ending, MatmulTile

BAND = tl.constexpr(16)  # tiles of tokens that run side by side, so that they and the weights are both reused from L2


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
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
    per_band = BAND * tl.cdiv(outputs, OUTPUTS)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band * BAND, BAND)
    top, left = (band * BAND + within % height) * TOKENS, within // height * OUTPUTS
    start = tl.program_id(1) * share
    wait_for_previous(CHAINED)

    result = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for first in range(start, tl.minimum(start + share, inputs), INPUTS):
        result = tl.dot(x.load([top, first]), weight.load([left, first]).T, result)
    rows, columns = top + tl.arange(0, TOKENS), left + tl.arange(0, OUTPUTS)
    if bias is not None:
        result += tl.load(bias + columns, (columns < outputs) & (start == 0), 0.0)[None, :]

    width = outputs
    if ENDING == "gate":
        result = gate(result.reshape(TOKENS, OUTPUTS // 2, 2))
        columns, width = left // 2 + tl.arange(0, OUTPUTS // 2), outputs // 2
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
    # TMA reads rows of garbage, whose results are dropped, much faster than it fills missing rows with zeros.
    readable = (x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()) // inputs
    launch(
        _matmul,
        (-(-tokens // tile.tokens) * -(-outputs // tile.outputs), splits),
        TensorDescriptor(x, [readable, inputs], [inputs, 1], [tile.tokens, tile.inputs]),
        TensorDescriptor.from_tensor(weight, [tile.outputs, tile.inputs]),
        *(linear.bias, target, tokens, outputs, inputs, share),
        "store" if splits > 1 else ending,
        *(tile.tokens, tile.outputs, tile.inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        add_parts(out, target)
