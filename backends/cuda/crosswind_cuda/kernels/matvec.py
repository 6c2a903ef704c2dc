"""A linear layer for one token, fused with the norm before it and the epilogue after it.

With one token the only cost is reading the weights. Each program loads a few whole rows into registers before it waits
for its input, so that the reads continue from one layer to the next without a pause.
"""

import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.kernels.packed_matvec import load_packed, packed_products
from crosswind_cuda.kernels.rowwise import RowNorm, gate, is_gated
from crosswind_cuda.kernels.weights import KernelWeight
from crosswind_cuda.tiles import Epilogue, matvec_tile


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
    EPILOGUE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    valid, pointers = rows < OUTPUTS, values + rows[:, None].to(tl.int64) * INPUTS + columns
    # A row is held as several blocks, because a tensor's length must be a power of two.
    blocks = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for first in tl.static_range(0, INPUTS, BLOCK):
        if KIND == "dense":
            mask = columns < INPUTS - first
            weights = tl.load(pointers + first, valid[:, None] & mask, 0.0, eviction_policy="evict_first")
            blocks += ((weights, 1.0 if norm is None else tl.load(norm + first + columns, mask, 0.0)),)
        else:
            blocks += (load_packed(values, scales, first, OUTPUTS, INPUTS, ROWS, BLOCK, KIND, GROUP),)
    biases = None if bias is None else tl.load(bias + rows, valid)
    wait_for_previous()

    residual = tl.load(out + rows, valid) if EPILOGUE == "add" else None
    if KIND == "dense":
        products, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
        for first in tl.static_range(0, INPUTS, BLOCK):
            inputs = tl.load(x + first + columns, columns < INPUTS - first, 0.0).to(tl.float32)
            squares += inputs * inputs
            products += blocks[first // BLOCK][0] * (inputs * blocks[first // BLOCK][1])
    else:
        products, squares = packed_products(x, norm, blocks, INPUTS, BLOCK, KIND)
    result = tl.sum(products, 1)
    if norm is not None:  # the norm divides every input by the same number, so it can divide the sums instead
        result *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    if bias is not None:
        result += biases
    if EPILOGUE == "add":
        result += residual
    if is_gated(EPILOGUE):
        result = gate(result.reshape(ROWS // 2, 2), EPILOGUE)
    offsets = tl.program_id(0) * result.shape[0] + tl.arange(0, result.shape[0])
    tl.store(out + offsets, result, offsets < (OUTPUTS // 2 if is_gated(EPILOGUE) else OUTPUTS))


def matvec(
    x: Tensor, norm: RowNorm | None, weight: KernelWeight, bias: Tensor | None, out: Tensor, epilogue: Epilogue
) -> Tensor:
    """For any kind of weight but "table". The norm must be an RMS norm."""
    norm_weight, _, eps = norm or (None, None, 0.0)
    tile = matvec_tile(weight.inputs, weight.kind, epilogue)
    launch(
        _matvec,
        (-(-weight.outputs // tile.rows),),
        *(x, norm_weight, weight.values, weight.scales, bias, out, eps, weight.outputs, weight.inputs),
        *(weight.kind, weight.group, epilogue, tile.rows, tile.block),
        num_warps=tile.warps,
    )
    return out
