"""Kernels that treat each token's row by itself."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.fp8 import LARGEST, to_fp8
from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous
from crosswind_cuda.tiles import MOST_SPLITS

SPAN = 1024
ROW_PADDING = 64


class RowNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    """With one it is a layer norm, and without an RMS norm."""
    eps: float


def new_rows(like: Tensor, rows: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with memory to spare after its last row. `matmul` is faster on such an input."""
    return like.new_empty(-(-rows // ROW_PADDING) * ROW_PADDING, *shape, dtype=dtype)[:rows]


@triton.jit
def _gather_rows(
    table: tl.tensor, indices: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    let_next_start(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    wait_for_previous(CHAINED)
    source = tl.load(indices + row).to(tl.int64)
    tl.store(out + row * WIDTH + columns, tl.load(table + source * WIDTH + columns, columns < WIDTH), columns < WIDTH)


def gather_rows(table: Tensor, indices: Tensor, out: Tensor | None = None) -> Tensor:
    rows, width = indices.shape[0], table.shape[1]
    out = table.new_empty(rows, width) if out is None else out
    launch(_gather_rows, (rows, -(-width // SPAN)), table, indices, out, width, SPAN)
    return out


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    columns = tl.arange(0, SPAN)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    if weight is not None:
        gain = tl.load(weight + columns, inside, 0.0)
    wait_for_previous(CHAINED)
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    if weight is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + EPS) * gain
    if bias is not None:
        row += tl.load(bias + columns, inside, 0.0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)), 1e-20) / LARGEST + tl.sum(row * 0)  # a NaN must live on in the scale
        tl.store(scales + tl.program_id(0), scale)
        row = to_fp8(row * (1 / scale))
    tl.store(out + places, row, inside)


def normalise(x: Tensor, norm: RowNorm | None) -> Tensor:
    return x if norm is None else _launch_normalise(x, norm, new_rows(x, *x.shape), None)


def normalise_to_fp8(x: Tensor, norm: RowNorm | None) -> tuple[Tensor, Tensor]:
    """The rows in FP8, and the scale of each."""
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    out = _launch_normalise(x, norm, new_rows(x, *x.shape, dtype=torch.uint8), scales)
    return out.view(torch.float8_e4m3fn), scales


def _launch_normalise(x: Tensor, norm: RowNorm | None, out: Tensor, scales: Tensor | None) -> Tensor:
    (rows, width), (weight, bias, eps) = x.shape, norm or (None, None, 0.0)
    span = 1 << (width - 1).bit_length()
    warps = 4 if span <= 2048 else 8 if span <= 8192 else 16
    launch(_normalise, (rows,), x, weight, bias, out, scales, eps, width, span, num_warps=warps)
    return out


@triton.jit
def gate(pairs: tl.tensor) -> tl.tensor:
    """From [..., 2] of (gate, up) in float32 to silu(gate) * up."""
    gates, ups = tl.split(pairs)
    return gates * tl.sigmoid(gates) * ups


@triton.jit
def _silu_multiply(
    pairs: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    let_next_start(CHAINED)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN
    inputs, outputs = 2 * first + tl.arange(0, 2 * SPAN), first + tl.arange(0, SPAN)
    wait_for_previous(CHAINED)
    values = tl.load(pairs + row * 2 * WIDTH + inputs, inputs < 2 * WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + outputs, gate(values.reshape(SPAN, 2)), outputs < WIDTH)


def silu_multiply(pairs: Tensor) -> Tensor:
    """Gate and up alternate along each row."""
    rows, width = pairs.shape[0], pairs.shape[1] // 2
    out = new_rows(pairs, rows, width)
    launch(_silu_multiply, (rows, -(-width // SPAN)), pairs, out, width, SPAN)
    return out


@triton.jit(do_not_specialize=["count", "rows"])
def _add_parts(
    hidden: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    places, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    wait_for_previous(CHAINED)
    total = tl.load(hidden + places, inside).to(tl.float32)
    for part in tl.static_range(MOST):  # unrolled, so that all the loads are in flight together
        total += tl.load(parts + part * rows * WIDTH + places, inside & (part < count), 0.0)
    tl.store(hidden + places, total, inside)


def add_parts(hidden: Tensor, parts: Tensor) -> None:
    """`hidden += parts.sum(0)`, always in the same order."""
    count, rows, width = parts.shape
    launch(_add_parts, (rows, -(-width // SPAN)), hidden, parts, count, rows, width, max(count, MOST_SPLITS), SPAN)
