"""A linear layer for one token, with the norm before it and the gate or the residual after it.

One token leaves nothing to do but stream the weights. Each program takes a few whole rows into its registers before
it waits for its input, so the stream does not stop between layers.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.rowwise import RowNorm, gate
from crosswind_cuda.tiles import Ending, MatvecTile


@triton.jit
def finish(
    result: tl.tensor,
    squares: tl.tensor,
    offset: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ENDING: tl.constexpr,
) -> None:
    """A norm's divisor is the same for every input, so it can wait until the products are summed."""
    if squares is not None:
        result *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    if offset is not None:
        result += offset
    if residual is not None:
        result += residual
    if ENDING == "gate":
        result = gate(result.reshape(result.shape[0] // 2, 2))
    places = tl.program_id(0) * result.shape[0] + tl.arange(0, result.shape[0])
    tl.store(out + places, result, places < (OUTPUTS // 2 if ENDING == "gate" else OUTPUTS))


@triton.jit
def _matvec(
    x: tl.tensor,
    norm: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ENDING: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SPAN)[None, :]
    real, places = rows < OUTPUTS, weight + rows[:, None].to(tl.int64) * INPUTS + columns
    # Rows are held in spans, because a tensor's length must be a power of two and a row's need not be.
    weights = ()  # type: tuple[tl.tensor, ...]
    gains = ()  # type: tuple[tl.tensor, ...]
    for first in tl.static_range(0, INPUTS, SPAN):
        inside = columns < INPUTS - first
        weights += (tl.load(places + first, real[:, None] & inside, 0.0, eviction_policy="evict_first"),)
        if norm is not None:
            gains += (tl.load(norm + first + columns, inside, 0.0),)
    offset = None if bias is None else tl.load(bias + rows, real)
    wait_for_previous(CHAINED)

    residual = tl.load(out + rows, real) if ENDING == "add" else None
    products, squares = tl.zeros((ROWS, SPAN), tl.float32), tl.zeros((1, SPAN), tl.float32)
    for first in tl.static_range(0, INPUTS, SPAN):
        vector = tl.load(x + first + columns, columns < INPUTS - first, 0.0).to(tl.float32)
        if norm is not None:
            squares += vector * vector
            vector *= gains[first // SPAN]
        products += weights[first // SPAN] * vector
    finish(tl.sum(products, 1), None if norm is None else squares, offset, residual, out, EPS, OUTPUTS, INPUTS, ENDING)


def matvec(
    x: Tensor, norm: RowNorm | None, weight: Tensor, bias: Tensor | None, out: Tensor, ending: Ending, tile: MatvecTile
) -> Tensor:
    """The norm must be an RMS norm."""
    (outputs, inputs), (gain, _, eps) = weight.shape, norm or (None, None, 0.0)
    arguments = (x, gain, weight, bias, out, eps, outputs, inputs, ending)
    launch(_matvec, (-(-outputs // tile.rows),), *arguments, tile.rows, tile.span, num_warps=tile.warps)
    return out
