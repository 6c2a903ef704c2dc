"""A linear layer for one token, with the norm before it and the gate or the residual after it.

One token leaves nothing to do but stream the weights. Each program takes a few whole rows into its registers before it
waits for its input, so the stream does not stop between layers.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosswind.runtime import Linear
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.kernels.rowwise import gate
from crosswind_cuda.tiles import Ending, matvec_tile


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
    real, inside = rows < OUTPUTS, columns < INPUTS
    places = rows[:, None].to(tl.int64) * INPUTS + columns
    weights = tl.load(weight + places, real[:, None] & inside, 0.0, eviction_policy="evict_first")
    if norm is not None:
        gain = tl.load(norm + columns, inside, 0.0)
    if bias is not None:
        offset = tl.load(bias + rows, real)
    wait_for_previous(CHAINED)

    if ENDING == "add":
        residual = tl.load(out + rows, real)
    vector = tl.load(x + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        result = tl.sum(weights * (vector * gain), 1) * tl.rsqrt(tl.sum(vector * vector) / INPUTS + EPS)
    else:
        result = tl.sum(weights * vector, 1)
    if bias is not None:
        result += offset
    if ENDING == "gate":
        pairs = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        tl.store(out + pairs, gate(result.reshape(ROWS // 2, 2)), pairs < OUTPUTS // 2)
    elif ENDING == "add":
        tl.store(out + rows, result + residual, real)
    else:
        tl.store(out + rows, result, real)


def matvec(x: Tensor, norm: Tensor | None, eps: float, linear: Linear, out: Tensor, ending: Ending) -> None:
    outputs, inputs = linear.weight.shape
    rows, span, warps = matvec_tile(outputs, inputs, ending)
    arguments = (x, norm, linear.weight, linear.bias, out, eps, outputs, inputs, ending, rows, span)
    launch(_matvec, (-(-outputs // rows),), *arguments, num_warps=warps)
