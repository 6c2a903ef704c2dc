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
from crosswind_cuda.tiles import GATED, Epilogue, matvec_tile


@triton.jit
def _load_dense(
    values: tl.tensor, norm: tl.tensor, rows: tl.tensor, valid: tl.tensor, INPUTS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The rows and the norm's weights, in blocks, because a tensor's length must be a power of two."""
    columns = tl.arange(0, BLOCK)[None, :]
    pointers = values + rows[:, None].to(tl.int64) * INPUTS + columns
    blocks = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for first in tl.static_range(0, INPUTS, BLOCK):
        mask = columns < INPUTS - first
        weights = tl.load(pointers + first, valid[:, None] & mask, 0.0, eviction_policy="evict_first")
        blocks += ((weights, 1.0 if norm is None else tl.load(norm + first + columns, mask, 0.0)),)
    return blocks


@triton.jit
def _dense_products(x: tl.tensor, blocks: tl.tensor, INPUTS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Partial sums of each row's products, and of the inputs' squares."""
    columns = tl.arange(0, BLOCK)[None, :]
    products, squares = tl.zeros(blocks[0][0].shape, tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for first in tl.static_range(0, INPUTS, BLOCK):
        inputs = tl.load(x + first + columns, columns < INPUTS - first, 0.0).to(tl.float32)
        squares += inputs * inputs
        products += blocks[first // BLOCK][0] * (inputs * blocks[first // BLOCK][1])
    return products, squares


@triton.jit
def _matvec(
    x: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    expert_weights: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    SUMMED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For experts, the gated layer has a program for each choice, and the down projection sums over the choices."""
    if experts is not None and is_gated(EPILOGUE):
        wait_for_previous()  # so the down projection, which starts after this, may read `experts` before its own wait
    launch_dependents()
    top = tl.program_id(0) * ROWS
    rows = top + tl.arange(0, ROWS)
    biases = tl.zeros((ROWS,), tl.float32)
    held = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(SUMMED):
        base = 0 if experts is None else tl.load(experts + tl.program_id(1) + index, cache_modifier=".cg") * OUTPUTS
        if KIND == "dense":
            held += (_load_dense(values, norm, base + rows, rows < OUTPUTS, INPUTS, BLOCK),)
        else:
            held += (load_packed(values, scales, base + top, base + OUTPUTS - 1, INPUTS, ROWS, BLOCK, KIND, GROUP),)
        if bias is not None:
            own_bias = tl.load(bias + base + rows, rows < OUTPUTS).to(tl.float32)
            if experts is not None and not is_gated(EPILOGUE):
                own_bias *= tl.load(expert_weights + index, cache_modifier=".cg")
            biases += own_bias
    wait_for_previous()

    residual = tl.load(out + rows, rows < OUTPUTS) if EPILOGUE == "add" else None
    for index in tl.static_range(SUMMED):
        if KIND == "dense":
            products, squares = _dense_products(x + index * INPUTS, held[index], INPUTS, BLOCK)
        else:
            products, squares = packed_products(x + index * INPUTS, norm, held[index], INPUTS, BLOCK, KIND, GROUP)
        if index == 0:
            total = products
        else:
            total += products
    result = tl.sum(total, 1)
    if norm is not None:  # the norm divides every input by the same number, so it can divide the sums instead
        result *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    if bias is not None:
        result += biases
    if EPILOGUE == "add":
        result += residual
    if is_gated(EPILOGUE):
        result = gate(result.reshape(ROWS // 2, 2), EPILOGUE)
        if experts is not None:
            result *= tl.load(expert_weights + tl.program_id(1))
            out += tl.program_id(1) * (OUTPUTS // 2)
    offsets = tl.program_id(0) * result.shape[0] + tl.arange(0, result.shape[0])
    tl.store(out + offsets, result, offsets < (OUTPUTS // 2 if is_gated(EPILOGUE) else OUTPUTS))


def matvec(
    x: Tensor,
    norm: RowNorm | None,
    weight: KernelWeight,
    bias: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    choices: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """For any kind of weight but "table". The norm must be an RMS norm.

    `choices` are a token's experts and their weights. Each has a row of `out` if gated, and otherwise a row of `x`.
    """
    norm_weight, _, eps = norm or (None, None, 0.0)
    outputs, summed = out.shape[1] * (2 if epilogue in GATED else 1), x.shape[0]
    tile = matvec_tile(weight.inputs, weight.kind, epilogue, summed)
    launch(
        _matvec,
        (-(-outputs // tile.rows), out.shape[0]),
        *(x, norm_weight, weight.values, weight.scales, bias, *choices, out, eps, outputs, weight.inputs),
        *(weight.kind, weight.group, epilogue, summed, tile.rows, tile.block),
        num_warps=tile.warps,
    )
    return out
