"""A matrix in the layout of its kernel: as floats, in fixed point, or quantised."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.runtime import Fp8Weight, IntWeight, TableWeight, pack_codes, unpack_codes
from crosswind_cpu.kernels import fixed_point, linear, quantised
from crosswind_cpu.kernels.compiler import Argument, Kernel
from crosswind_cpu.kernels.quantised import STEPS
from crosswind_cpu.kernels.target import PANEL
from crosswind_cpu.memory import Arena, Workspace
from crosswind_cpu.team import Team

_CODES: dict[int, torch.dtype] = {4: torch.uint4, 8: torch.uint8}  # type: ignore[attr-defined]
"""By their bits. A kernel is compiled for the dtypes that it is given, and so knows how to read them."""


class Panels(ABC):
    kernel: Kernel
    embed: Kernel
    """Only dense matrices have one."""
    weights: tuple[Argument, ...]
    """The last arguments of both."""
    order: Tensor | None = None
    """The input that each column multiplies, if that is not simply its own."""

    def __init__(self, arena: Arena, bias: Tensor) -> None:
        self.outputs = len(bias)
        self.bias = _in_panels(arena, bias.float().unsqueeze(1))
        self.pairs = self.bias.shape[1]

    @abstractmethod
    def prepare(self, team: Team, workspace: Workspace, x: Tensor) -> tuple[Tensor, ...]:
        """The inputs, as the kernel takes them."""

    def _reordered(self, team: Team, workspace: Workspace, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        (rows, inputs), columns = x.shape, len(self.order)
        out = workspace.get("reordered", rows, columns)
        team.launch(quantised.reorder, rows, out, x, inputs, columns, self.order)
        return out


class FloatPanels(Panels):
    kernel, embed = linear.linear, linear.embed

    def __init__(self, team: Team, arena: Arena, weight: Tensor, bias: Tensor) -> None:
        super().__init__(arena, bias)
        inputs = weight.shape[1]
        panels = arena.take((2, self.pairs, inputs, PANEL), weight.dtype)
        team.launch(linear.pack, 2 * self.pairs, panels, weight.contiguous(), *weight.shape)
        self.weights = (inputs, panels)

    def prepare(self, team: Team, workspace: Workspace, x: Tensor) -> tuple[Tensor, ...]:
        return (x,)


class FixedPointPanels(Panels):
    """For bfloat16 weights, or integer codes."""

    kernel, embed = fixed_point.fixed_point_linear, fixed_point.fixed_point_embed

    def __init__(self, team: Team, arena: Arena, weight: Tensor | IntWeight, bias: Tensor) -> None:
        super().__init__(arena, bias)
        if isinstance(weight, Tensor):
            inputs, self.group = weight.shape[1], fixed_point.GROUP
            columns, groups = fixed_point.extent.py_func(inputs, self.group)
            words = arena.take((2, self.pairs, columns, PANEL), torch.int16)
            scales = zeros = arena.take((2, self.pairs, groups, PANEL), torch.float32)
            team.launch(fixed_point.fixed_point_pack, 2 * self.pairs, words, scales, weight.contiguous(), *weight.shape)
        else:
            codes, self.order, self.group = _in_whole_steps(weight, weight.bits, weight.group_size, weight.input_order)
            inputs = codes.shape[1] * 8 // weight.bits
            words = _in_panels(arena, _evens_then_odds(codes.view(torch.int32), weight.bits))
            words = words.view(torch.uint8).view(_CODES[weight.bits])
            scales, zeros = _in_panels(arena, weight.scales), _in_panels(arena, weight.zeros)
        self.columns, self.groups = fixed_point.extent.py_func(inputs, self.group)
        self.weights = (inputs, self.group, words, scales, zeros)

    def prepare(self, team: Team, workspace: Workspace, x: Tensor) -> tuple[Tensor, ...]:
        x = self._reordered(team, workspace, x)
        rows, inputs = x.shape
        integers = workspace.get("integers", rows, self.columns, dtype=torch.int16)
        totals = workspace.get("totals", rows, self.groups, 2)
        team.launch(fixed_point.to_fixed_point, rows, integers, totals, x, inputs, self.group)
        return integers, totals


class QuantisedPanels(Panels):
    kernel = quantised.quantised_linear

    def __init__(self, arena: Arena, weight: IntWeight | Fp8Weight | TableWeight, bias: Tensor) -> None:
        super().__init__(arena, bias)
        tables: Argument = 0
        zeros = order = None
        if isinstance(weight, IntWeight):
            bits, dtype, group, scales = weight.bits, _CODES[weight.bits], weight.group_size, weight.scales
            zeros, order = weight.zeros, weight.input_order
        elif isinstance(weight, Fp8Weight):  # whose codes the kernel takes for 1/256 of their value
            bits, dtype, group, scales = 8, torch.float8_e4m3fn, weight.group_size, weight.scales * 256
        else:
            bits, dtype, group, scales = 4, _CODES[4], weight.shape[1], torch.ones(self.outputs, 1)
            tables = _in_panels(arena, weight.table.float())
        zeros = torch.zeros_like(scales, dtype=torch.uint8) if zeros is None else zeros
        codes, self.order, self.group = _in_whole_steps(weight, bits, group, order)
        columns, self.groups = codes.shape[1] * 8 // bits, scales.shape[1]
        codes = _in_panels(arena, codes.view(torch.int32) if bits == 4 else codes).view(torch.uint8).view(dtype)
        self.weights = (columns, self.group, codes, _in_panels(arena, scales), _in_panels(arena, zeros), tables)

    def prepare(self, team: Team, workspace: Workspace, x: Tensor) -> tuple[Tensor, ...]:
        x = self._reordered(team, workspace, x)
        rows, columns = x.shape
        sums = workspace.get("sums", rows, self.groups)
        team.launch(quantised.sum_groups, rows, sums, x, columns, self.group)
        return x, sums


def _in_panels(arena: Arena, matrix: Tensor) -> Tensor:
    """From [outputs, columns] to [2, pairs, columns, PANEL]."""
    middle, pairs = linear.halves.py_func(len(matrix))
    panels = arena.take((2, pairs, matrix.shape[1], PANEL), matrix.dtype)
    for side, half in zip(panels, (matrix[:middle], matrix[middle:]), strict=True):
        padded = functional.pad(half, (0, 0, 0, pairs * PANEL - len(half)))
        side.copy_(padded.unflatten(0, (pairs, PANEL)).transpose(1, 2))
    return panels


def _in_whole_steps(
    weight: IntWeight | Fp8Weight | TableWeight, bits: int, group: int, order: Tensor | None
) -> tuple[Tensor, Tensor | None, int]:
    """The codes, the inputs' order and the group size, once every group is filled up to a multiple of `STEPS`."""
    columns = weight.codes.shape[1] * 8 // bits
    group = min(group, columns)
    if not group % STEPS and not columns % STEPS:
        return weight.codes.contiguous(), order, group

    def fill(values: Tensor, filler: int) -> Tensor:
        groups = values.split(group, dim=-1)
        return torch.cat([functional.pad(part, (0, -part.shape[-1] % STEPS), value=filler) for part in groups], dim=-1)

    order = torch.arange(columns, dtype=torch.int32) if order is None else order
    return pack_codes(fill(unpack_codes(weight.codes, bits), 0), bits), fill(order, -1), group + -group % STEPS


def _evens_then_odds(words: Tensor, bits: int) -> Tensor:
    """Within each word: at 4 bits the middle two codes of each half change places, and then the middle bytes do."""
    for mask, distance in ((0x00F000F0, 4), (0x0000FF00, 8))[bits == 8 :]:
        difference = (words ^ words >> distance) & mask
        words = words ^ difference ^ difference << distance
    return words
