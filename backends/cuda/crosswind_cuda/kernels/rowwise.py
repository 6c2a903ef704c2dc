"""Kernels that work on each token's row separately: norms, activations, gathers and sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.fp8 import FP8_MAX, to_fp8
from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.tiles import MAX_SPLITS, Epilogue

COLUMNS = tl.constexpr(1024)
ROW_PADDING = 256


class RowNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    """A layer norm has a bias. An RMS norm has none."""
    eps: float


def empty_padded(like: Tensor, rows: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with spare memory after its last row. `matmul` is faster on such an input."""
    return like.new_empty(-(-rows // ROW_PADDING) * ROW_PADDING, *shape, dtype=dtype)[:rows]


@triton.jit
def _gather_rows(table: tl.tensor, indices: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    launch_dependents()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_previous()
    source = tl.load(indices + row).to(tl.int64)
    tl.store(out + row * WIDTH + columns, tl.load(table + source * WIDTH + columns, columns < WIDTH), columns < WIDTH)


def gather_rows(table: Tensor, indices: Tensor, out: Tensor | None = None) -> Tensor:
    rows, width = indices.shape[0], table.shape[1]
    out = table.new_empty(rows, width) if out is None else out
    launch(_gather_rows, (rows, -(-width // COLUMNS.value)), table, indices, out, width)
    return out


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    if weight is not None:
        norm_weight = tl.load(weight + columns, mask, 0.0)
    wait_for_previous()
    row = tl.load(x + tl.program_id(0).to(tl.int64) * STRIDE + columns, mask, 0.0).to(tl.float32)
    residual = tl.load(out + offsets, mask) if ADD else None
    if bias is not None:
        row = tl.where(mask, row - tl.sum(row) / WIDTH, 0.0)
    if weight is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + EPS) * norm_weight
    if bias is not None:
        row += tl.load(bias + columns, mask, 0.0)
    if ADD:
        row += residual
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)), 1e-20) / FP8_MAX + tl.sum(row * 0)  # a NaN must reach the scale
        tl.store(scales + tl.program_id(0), scale)
        row = to_fp8(row * (1 / scale))
    tl.store(out + offsets, row, mask)


def normalise(x: Tensor, norm: RowNorm | None) -> Tensor:
    return x if norm is None else _launch_normalise(x, norm, empty_padded(x, *x.shape), None)


def add_norm(hidden: Tensor, x: Tensor, norm: RowNorm) -> Tensor:
    """`hidden += norm(x)`"""
    return _launch_normalise(x, norm, hidden, None, add=True)


def normalise_to_fp8(x: Tensor, norm: RowNorm | None) -> tuple[Tensor, Tensor]:
    """The rows in FP8, and the scale of each."""
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    out = _launch_normalise(x, norm, empty_padded(x, *x.shape, dtype=torch.uint8), scales)
    return out.view(torch.float8_e4m3fn), scales


def _launch_normalise(x: Tensor, norm: RowNorm | None, out: Tensor, scales: Tensor | None, add: bool = False) -> Tensor:
    (rows, width), (weight, bias, eps) = x.shape, norm or (None, None, 0.0)
    block = 1 << (width - 1).bit_length()
    warps = 4 if block <= 2048 else 8 if block <= 8192 else 16
    launch(_normalise, (rows,), x, weight, bias, out, scales, eps, add, width, x.stride(0), block, num_warps=warps)
    return out


@triton.constexpr_function
def is_gated(epilogue: str) -> bool:
    return epilogue not in ("store", "add")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def gate(pairs: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    """From [..., 2] of (gate, up) in float32 to activation(gate) * up. GELU's tanh form is a sigmoid too."""
    gates, ups = tl.split(pairs)
    if EPILOGUE == "gated_gelu":
        result = gates * tl.sigmoid(1.5957691216057308 * gates * (1 + 0.044715 * gates * gates)) * ups
    elif EPILOGUE == "clamped_swiglu":  # not `minimum`, which would hide a NaN
        gates, ups = tl.where(gates > 7, 7, gates), tl.where(ups > 7, 7, tl.where(ups < -7, -7, ups))
        result = gates * tl.sigmoid(1.702 * gates) * (ups + 1)
    else:
        result = gates * tl.sigmoid(gates) * ups
    return result


@triton.jit
def _gated_activation(pairs: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, EPILOGUE: tl.constexpr) -> None:
    launch_dependents()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    inputs, outputs = 2 * first + tl.arange(0, 2 * COLUMNS), first + tl.arange(0, COLUMNS)
    wait_for_previous()
    values = tl.load(pairs + row * 2 * WIDTH + inputs, inputs < 2 * WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + outputs, gate(values.reshape(COLUMNS, 2), EPILOGUE), outputs < WIDTH)


def gated_activation(pairs: Tensor, epilogue: Epilogue) -> Tensor:
    """Gate and up are interleaved along each row."""
    rows, width = pairs.shape[0], pairs.shape[1] // 2
    out = empty_padded(pairs, rows, width)
    launch(_gated_activation, (rows, -(-width // COLUMNS.value)), pairs, out, width, epilogue)
    return out


@triton.jit
def _rescale(x: tl.tensor, factor: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr) -> None:
    launch_dependents()
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pointers, mask = x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    wait_for_previous()
    values = tl.load(pointers, mask).to(tl.float32) * factor
    tl.store(pointers, values if CAP is None else CAP * tanh(values), mask)


def rescale(x: Tensor, factor: float, cap: float | None = None) -> Tensor:
    """`factor * x`, or with a cap `cap * tanh(factor * x)`, in place."""
    launch(_rescale, (x.shape[0], -(-x.shape[1] // COLUMNS.value)), x, float(factor), cap, x.shape[1])
    return x


@triton.jit
def _sigmoid_gate(
    inner: tl.tensor, x: tl.tensor, weight: tl.tensor, INNER: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    launch_dependents()
    row, inputs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns, weights = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.load(weight + inputs, inputs < WIDTH, 0.0)
    wait_for_previous()
    factor = tl.sigmoid(tl.sum(tl.load(x + row * WIDTH + inputs, inputs < WIDTH, 0.0) * weights))
    pointers = inner + row * INNER + columns
    tl.store(pointers, tl.load(pointers, columns < INNER) * factor, columns < INNER)


def sigmoid_gate(inner: Tensor, x: Tensor, weight: Tensor) -> None:
    """`inner *= sigmoid(x @ weight.T)`, for a float32 weight of one row."""
    (rows, size), width = inner.shape, x.shape[1]
    grid = (rows, -(-size // COLUMNS.value))
    launch(_sigmoid_gate, grid, inner, x, weight, size, width, triton.next_power_of_2(width))


@triton.jit(do_not_specialize=["count", "rows"])
def _sum_parts(
    out: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    launch_dependents()
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    wait_for_previous()
    total = tl.load(out + offsets, mask).to(tl.float32) if EPILOGUE == "add" else tl.zeros((COLUMNS,), tl.float32)
    for part in tl.static_range(MAX_PARTS):  # unrolled, so that all the loads are in flight together
        total += tl.load(parts + part * rows * WIDTH + offsets, mask & (part < count), 0.0)
    if is_gated(EPILOGUE):
        total = gate(total.reshape(COLUMNS // 2, 2), EPILOGUE)
        columns = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        offsets, mask = tl.program_id(0).to(tl.int64) * (WIDTH // 2) + columns, columns < WIDTH // 2
    tl.store(out + offsets, total, mask)


def sum_parts(out: Tensor, parts: Tensor, epilogue: Epilogue) -> Tensor:
    """Apply the epilogue to `parts.sum(0)`, which is always summed in the same order."""
    count, rows, width = parts.shape
    unrolled = max(count, MAX_SPLITS)
    launch(_sum_parts, (rows, -(-width // COLUMNS.value)), out, parts, count, rows, width, unrolled, epilogue)
    return out
