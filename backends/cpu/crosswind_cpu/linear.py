"""A linear layer's weights in the kernels' panels, and its product as launches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.runtime import Adapters, Fp8Weight, IntWeight, Stacked, TableWeight, Weight, pack_codes, unpack_codes
from crosswind_cpu.kernels import adapters as adapter_kernels
from crosswind_cpu.kernels import linear as kernels
from crosswind_cpu.kernels import quantised
from crosswind_cpu.kernels.compiler import Argument
from crosswind_cpu.kernels.quantised import STEPS
from crosswind_cpu.kernels.target import PANEL
from crosswind_cpu.memory import Arena, Workspace
from crosswind_cpu.team import Team

# What undoes the excess of `load_codes`.
_NO_FACTORS = torch.ones(STEPS, dtype=torch.float32, device="cpu")
_HALF_BYTE_FACTORS = torch.tensor([16.0**-step for step in range(STEPS - 1)] + [1], dtype=torch.float32, device="cpu")


@dataclass(slots=True)
class Panels:
    """One matrix, as its kernel takes it."""

    outputs: int
    columns: int
    bias: Tensor
    weights: tuple[Argument, ...]
    arrangement: tuple[int, Tensor, Tensor] | None = None
    """For quantised weights, the group size, order and factors with which to arrange the inputs."""


Matrix = Sequence[Panels]
"""One above the other. There are several only where the parts of a layer are quantised in different ways."""


class Products:
    """Packs matrices and multiplies by them. Activations are contiguous float32."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.arena = Arena()
        self.workspace = Workspace()

    def pack(self, weight: Weight, bias: Tensor | None) -> Matrix:
        parts = weight.parts if isinstance(weight, Stacked) else (weight,)
        bias = torch.zeros(weight.shape[0]) if bias is None else bias
        biases = bias.float().unsqueeze(1).split([part.shape[0] for part in parts])
        return [self._pack_part(part, self._in_panels(bias)) for part, bias in zip(parts, biases, strict=True)]

    def multiply(self, out: Tensor, x: Tensor, matrix: Matrix, ending: int) -> Tensor:
        """Returns `out`. Only a matrix of one part can end in `GATE`."""
        (rows, inputs), start = x.shape, 0
        for part in matrix:
            kernel, source = kernels.linear, x
            if part.arrangement:
                kernel, groups = quantised.quantised_linear, -(-part.columns // part.arrangement[0])
                source = self.workspace.get("arranged", rows, part.columns + groups)
                self.team.launch(quantised.arrange, rows, source, x, inputs, part.columns, *part.arrangement)
            tasks = -(-rows // kernels.BLOCK_ROWS) * part.bias.shape[1]
            shape = (rows, part.columns, part.outputs)
            place = out[:, start:] if start else out
            self.team.launch(kernel, tasks, place, out.shape[1], source, *shape, ending, part.bias, *part.weights)
            start += part.outputs
        return out

    def add_adapters(self, out: Tensor, x: Tensor, adapters: Adapters, slots: Tensor) -> None:
        (tokens, inputs), ranks, (_, outputs, rank) = x.shape, adapters.a.shape[1], adapters.b.shape
        narrow = self.workspace.get("narrow", tokens, ranks)
        tasks = tokens * ranks // adapter_kernels.RANKS_AT_ONCE
        self.team.launch(adapter_kernels.shrink, tasks, narrow, x, slots, adapters.a, tokens, ranks, inputs)
        for own, start, end in zip(narrow.split(rank, dim=1), (0, *adapters.ends), adapters.ends, strict=False):
            tasks = tokens * -(-(end - start) // adapter_kernels.OUTPUTS_AT_ONCE)
            shape = (tokens, rank, outputs, start, end)
            self.team.launch(adapter_kernels.expand, tasks, out, own, ranks, slots, adapters.b, *shape)

    def _pack_part(self, weight: Weight, bias: Tensor) -> Panels:
        outputs, inputs = weight.shape
        if isinstance(weight, Tensor):
            panels = self.arena.take((*bias.shape[:2], inputs, PANEL), weight.dtype)
            mix = weight.dtype == torch.bfloat16
            self.team.launch(kernels.pack, 2 * bias.shape[1], panels, weight.contiguous(), outputs, inputs, mix)
            return Panels(outputs, inputs, bias, (panels,))

        assert isinstance(weight, IntWeight | Fp8Weight | TableWeight)
        tables: Argument = 0
        factors, order = _NO_FACTORS, None
        if isinstance(weight, IntWeight):
            dtype = torch.uint4 if weight.bits == 4 else torch.uint8
            factors = _HALF_BYTE_FACTORS if weight.bits == 4 else _NO_FACTORS
            group, scales, zeros, order = weight.group_size, weight.scales, weight.zeros, weight.input_order
        else:
            if isinstance(weight, Fp8Weight):
                dtype, group, scales = torch.float8_e4m3fn, weight.group_size, weight.scales
            else:
                dtype, group, scales = torch.uint4, inputs, torch.ones(outputs, 1, dtype=torch.float32)
                tables = self._in_panels(weight.table.float())
            zeros = torch.zeros_like(scales, dtype=torch.uint8)
        codes, order, group = _in_whole_steps(weight.codes, 4 if dtype == torch.uint4 else 8, order, group)
        panels = self._in_panels(codes.view(torch.int32) if dtype == torch.uint4 else codes).view(torch.uint8)
        weights = (group, panels.view(dtype), self._in_panels(scales), self._in_panels(zeros), tables)
        return Panels(outputs, len(order), bias, weights, (group, order, factors))

    def _in_panels(self, matrix: Tensor) -> Tensor:
        """From [outputs, columns] to [2, pairs, columns, PANEL]."""
        middle = (len(matrix) + 1) // 2
        panels = self.arena.take((2, -(-middle // PANEL), matrix.shape[1], PANEL), matrix.dtype)
        for side, half in zip(panels, (matrix[:middle], matrix[middle:]), strict=True):
            padded = functional.pad(half, (0, 0, 0, len(side) * PANEL - len(half)))
            side.copy_(padded.unflatten(0, (-1, PANEL)).transpose(1, 2))
        return panels


def _in_whole_steps(codes: Tensor, bits: int, order: Tensor | None, group: int) -> tuple[Tensor, Tensor, int]:
    """The codes, each column's input, and the group size, once every group is filled up to a multiple of `STEPS`."""
    columns = codes.shape[1] * 8 // bits
    order = torch.arange(columns, dtype=torch.int32) if order is None else order
    group = min(group, columns)
    if not group % STEPS and not columns % STEPS:
        return codes.contiguous(), order.contiguous(), group

    def fill(values: Tensor, filler: int) -> Tensor:
        groups = values.split(group, dim=-1)
        return torch.cat([functional.pad(part, (0, -part.shape[-1] % STEPS), value=filler) for part in groups], dim=-1)

    return pack_codes(fill(unpack_codes(codes, bits), 0), bits), fill(order, -1), group + -group % STEPS
