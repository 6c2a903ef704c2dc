"""A weight matrix in the layout of its kernel: as floats, in fixed point, or quantised."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.runtime import Fp4Weight, Fp8Weight, IntWeight, TableWeight, pack_codes, unpack_codes
from crosswind_cpu.kernels import fixed_point, grouped_linear, linear, target
from crosswind_cpu.kernels.compiler import Argument, Kernel
from crosswind_cpu.kernels.grouped_linear import GROUP_MULTIPLE, columns_and_groups
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.memory import Arena, Workspace
from crosswind_cpu.thread_pool import ThreadPool

_CODE_DTYPES: dict[int, torch.dtype] = {4: torch.uint4, 8: torch.uint8}  # type: ignore[attr-defined]
"""By their bits. A kernel is compiled for the dtypes of its arguments, which tell it how to read the codes."""
_SCALE_DTYPES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}

QuantisedWeight = IntWeight | Fp8Weight | Fp4Weight | TableWeight


class CpuMatrix:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    """The kernel's last arguments."""
    embed_kernel: Kernel
    embed_arguments: tuple[Argument, ...]
    """Only dense matrices have these two."""

    def __init__(self, arena: Arena, bias: Tensor) -> None:
        self.outputs = len(bias)
        self.bias = _to_panels(arena, bias.float().unsqueeze(1))
        self.pairs = self.bias.shape[1]

    def prepare_inputs(self, pool: ThreadPool, workspace: Workspace, x: Tensor) -> tuple[Argument, ...]:
        """The inputs, as the kernel takes them."""
        return x, x.stride(0), 0, 0

    def write_bias(self, start: int, values: Tensor) -> None:
        middle, _ = linear.split_outputs.py_func(self.outputs)
        outputs = torch.arange(start, start + len(values))
        self.bias.view(2, -1)[outputs // middle, outputs % middle] = values.float()

    def copy_weight(self, source: "CpuMatrix") -> None:
        """From a dense matrix of the same class and shape."""
        for own, other in zip(self.embed_arguments, source.embed_arguments, strict=True):
            if isinstance(own, Tensor) and isinstance(other, Tensor):
                own.copy_(other)


class CpuFloatMatrix(CpuMatrix):
    """From [outputs, inputs], or from [heads, outputs, inputs] for a matrix for each head."""

    kernel, embed_kernel = linear.linear, linear.embed

    def __init__(self, pool: ThreadPool, arena: Arena, weight: Tensor, bias: Tensor) -> None:
        super().__init__(arena, bias)
        *heads, outputs, inputs = weight.shape
        # Every processor gets this layout. Panels twice as wide, for AVX-512, make decode a third slower on a Zen 4.
        panels = arena.zeros((*heads, 2, self.pairs, inputs, LANES), weight.dtype)
        for packed, matrix in zip(panels, weight, strict=True) if heads else [(panels, weight)]:
            pool.launch(linear.pack, 2 * self.pairs, packed, matrix, outputs, inputs)
        self.arguments = self.embed_arguments = (inputs, panels)


class CpuGroupedMatrix(CpuMatrix):
    kernel = grouped_linear.grouped_linear
    group_size: int
    integer_inputs = True
    input_order: Tensor | None = None
    """Column j multiplies input `input_order[j]`."""
    column_scales: Tensor
    """The columns were divided by these, so integer inputs are multiplied by them."""

    def prepare_inputs(self, pool: ThreadPool, workspace: Workspace, x: Tensor) -> tuple[Argument, ...]:
        rows, inputs = x.shape
        if self.input_order is not None:
            reordered = workspace.get("reordered", rows, len(self.input_order))
            pool.launch(grouped_linear.reorder, rows, reordered, x, inputs, len(self.input_order), self.input_order)
            x, inputs = reordered, len(self.input_order)
        columns, groups = columns_and_groups.py_func(inputs, self.group_size)
        group_stats = workspace.get("group_stats", rows, groups, 2)
        if not self.integer_inputs:
            pool.launch(grouped_linear.sum_groups, rows, group_stats, x, columns, self.group_size)
            return x, group_stats, group_stats  # the kernel reads no outliers for float inputs
        integers = workspace.get("integers", rows, columns, dtype=torch.int16)
        converted = integers, group_stats, workspace.get("outliers", inputs + 1, rows, 2)
        pool.launch(fixed_point.convert_inputs, rows, *converted, x, self.column_scales, rows, inputs, self.group_size)
        return converted


class CpuFixedPointMatrix(CpuGroupedMatrix):
    """bfloat16 weights, stored as 16-bit integers."""

    group_size, embed_kernel = fixed_point.GROUP_SIZE, fixed_point.embed_fixed_point

    def __init__(self, pool: ThreadPool, arena: Arena, weight: Tensor, bias: Tensor, column_scales: Tensor) -> None:
        super().__init__(arena, bias)
        inputs = weight.shape[1]
        columns, groups = columns_and_groups.py_func(inputs, self.group_size)
        self.column_scales = arena.zeros((inputs,), torch.bfloat16).copy_(column_scales)  # exact for powers of two
        panels = arena.zeros((2, self.pairs, columns, LANES), torch.int16)
        scales = arena.zeros((2, self.pairs, groups, LANES), torch.float32)
        pool.launch(fixed_point.pack_weights, 2 * self.pairs, panels, scales, weight, 1 / column_scales, *weight.shape)
        self.arguments = (inputs, self.group_size, panels, scales, scales, 0, self.bias)
        self.embed_arguments = (inputs, panels, scales, self.column_scales)


class CpuQuantisedMatrix(CpuGroupedMatrix):
    def __init__(self, arena: Arena, weight: QuantisedWeight, bias: Tensor, integer_inputs: bool) -> None:
        super().__init__(arena, bias)
        self.integer_inputs = integer_inputs
        tables: Argument = 0
        zeros = row_scales = self.bias  # a stand-in, for the kinds of weight whose kernel does not read them
        order = None
        if isinstance(weight, IntWeight):
            dtype, group_size, order = _CODE_DTYPES[weight.bits], weight.group_size, weight.input_order
            scales, zeros = _to_panels(arena, weight.scales), _to_panels(arena, weight.zeros)
        elif isinstance(weight, Fp8Weight):  # the kernel reads its codes as 1/256 of their value
            dtype, group_size, scales = torch.float8_e4m3fn, weight.group_size, _to_panels(arena, weight.scales * 256)
        elif isinstance(weight, Fp4Weight):  # and these as 512 times their value
            dtype, group_size = torch.float4_e2m1fn_x2, weight.group_size
            scales = _to_panels(arena, weight.scales).view(_SCALE_DTYPES[weight.scale_format])
            row_scales = _to_panels(arena, weight.row_scales / 512)
        else:
            dtype, group_size, tables = _CODE_DTYPES[4], weight.shape[1], _to_panels(arena, weight.table.float())
            scales, zeros = (_to_panels(arena, torch.full((self.outputs, 1), value)) for value in (1.0, 0.0))
        bits = 8 if dtype in (torch.uint8, torch.float8_e4m3fn) else 4
        codes, self.input_order, self.group_size = _pad_groups(weight.codes, bits, group_size, order)
        lines = codes if isinstance(weight, Fp8Weight) else _evens_then_odds(codes.view(torch.int32), bits)
        panels, columns = _to_panels(arena, lines).view(torch.uint8).view(dtype), codes.shape[1] * 8 // bits
        self.column_scales = _ones(columns)
        self.arguments = (columns, self.group_size, panels, scales, zeros, tables, row_scales)


def pack_dense(pool: ThreadPool, arena: Arena, weight: Tensor, bias: Tensor) -> CpuMatrix:
    """In fixed point if that is faster here, and if it keeps the weights' precision."""
    weight = weight.contiguous()
    if target.FIXED_POINT and weight.dtype == torch.bfloat16:
        groups = -(-weight.shape[1] // fixed_point.GROUP_SIZE)
        column_scales, fits = torch.zeros(weight.shape[1], dtype=torch.float32), torch.zeros(groups, dtype=torch.int32)
        pool.launch(fixed_point.find_column_scales, groups, column_scales, weight, *weight.shape)
        pool.launch(fixed_point.check_weights, groups, fits, weight, 1 / column_scales, *weight.shape)
        if fits.all():
            return CpuFixedPointMatrix(pool, arena, weight, bias, column_scales)
    return CpuFloatMatrix(pool, arena, weight, bias)


@functools.cache
def _ones(size: int) -> Tensor:
    """Shared between matrices, so that it stays in the processor's caches."""
    return torch.ones(size, dtype=torch.bfloat16)


def _to_panels(arena: Arena, matrix: Tensor) -> Tensor:
    """From [outputs, columns] to [2, pairs, columns, LANES]."""
    middle, pairs = linear.split_outputs.py_func(len(matrix))
    panels = arena.zeros((2, pairs, matrix.shape[1], LANES), matrix.dtype)
    for side, half in zip(panels, (matrix[:middle], matrix[middle:]), strict=True):
        padded = functional.pad(half, (0, 0, 0, pairs * LANES - len(half)))
        side.copy_(padded.unflatten(0, (pairs, LANES)).transpose(1, 2))
    return panels


def _pad_groups(codes: Tensor, bits: int, group_size: int, order: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
    """The codes, the inputs' order and the group size, with every group padded to a multiple of `GROUP_MULTIPLE`."""
    columns = codes.shape[1] * 8 // bits
    group_size = min(group_size, columns)
    if not group_size % GROUP_MULTIPLE and not columns % GROUP_MULTIPLE:
        return codes.contiguous(), order, group_size

    def pad(values: Tensor, filler: int) -> Tensor:
        groups = values.split(group_size, dim=-1)
        return torch.cat([functional.pad(g, (0, -g.shape[-1] % GROUP_MULTIPLE), value=filler) for g in groups], dim=-1)

    order = torch.arange(columns, dtype=torch.int32) if order is None else order
    padded_size = group_size + -group_size % GROUP_MULTIPLE
    return pack_codes(pad(unpack_codes(codes, bits), 0), bits), pad(order, -1), padded_size


def _evens_then_odds(words: Tensor, bits: int) -> Tensor:
    """Reorder each word's codes: at 4 bits, swap the middle two codes of each half; then swap the middle bytes."""
    for mask, distance in ((0x00F000F0, 4), (0x0000FF00, 8))[bits == 8 :]:
        difference = (words ^ words >> distance) & mask
        words = words ^ difference ^ difference << distance
    return words
