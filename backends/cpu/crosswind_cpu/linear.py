"""Linear layers as launches: packing their weights, multiplying by them, and adding adapters."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from crosswind.runtime import Adapters, Fp8Weight, IntWeight, Stacked, TableWeight, Weight
from crosswind_cpu.kernels import adapters as adapter_kernels
from crosswind_cpu.kernels import target
from crosswind_cpu.kernels.fixed_point import GROUP, LARGEST_GROUP
from crosswind_cpu.kernels.linear import BLOCK_ROWS
from crosswind_cpu.memory import Arena, Workspace
from crosswind_cpu.panels import FixedPointPanels, FloatPanels, Panels, QuantisedPanels
from crosswind_cpu.team import Team

Matrix = Sequence[Panels]
"""One above the other. There are several only where the parts of a layer are quantised in different ways."""


class Products:
    """Activations are contiguous float32. Each `ending` is one of those in `kernels.linear`."""

    def __init__(self, team: Team, dtype: torch.dtype) -> None:
        """`dtype` is the model's, which says how much precision the user asks for."""
        self.team, self.dtype = team, dtype
        self.arena = Arena()
        self.workspace = Workspace()

    def pack(self, weight: Weight, bias: Tensor | None) -> Matrix:
        parts = weight.parts if isinstance(weight, Stacked) else (weight,)
        bias = torch.zeros(weight.shape[0]) if bias is None else bias
        return list(map(self._pack_part, parts, bias.split([part.shape[0] for part in parts])))

    def multiply(self, out: Tensor, x: Tensor, matrix: Matrix, ending: int) -> Tensor:
        """Returns `out`. Only a matrix of one part can end in `GATE`."""
        (rows, stride), start = out.shape, 0
        for part in matrix:
            tasks, place = -(-rows // BLOCK_ROWS) * part.pairs, out[:, start:] if start else out
            operands = (part.bias, *part.prepare(self.team, self.workspace, x), *part.weights)
            self.team.launch(part.kernel, tasks, place, stride, rows, part.outputs, ending, *operands)
            start += part.outputs
        return out

    def look_up(self, out: Tensor, ids: Tensor, matrix: Matrix, ending: int) -> Tensor:
        """Some rows of a dense matrix. Returns `out`."""
        (table,) = matrix
        self.team.launch(table.embed, len(ids), out, ids, table.outputs, ending, *table.weights)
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
        if isinstance(weight, Tensor):
            kind = FixedPointPanels if target.FIXED_POINT and weight.dtype == torch.bfloat16 else FloatPanels
            return kind(self.team, self.arena, weight, bias)
        if isinstance(weight, IntWeight) and target.FIXED_POINT and self.dtype != torch.float32:
            weight = _in_groups(weight)
            if weight.group_size <= LARGEST_GROUP:
                return FixedPointPanels(self.team, self.arena, weight, bias)
        assert isinstance(weight, IntWeight | Fp8Weight | TableWeight)
        return QuantisedPanels(self.arena, weight, bias)


def _in_groups(weight: IntWeight) -> IntWeight:
    """A scale and zero that serve a whole row are repeated for each `GROUP` of it."""
    if weight.scales.shape[1] > 1:
        return weight
    groups = -(-(weight.shape[1] + weight.padding) // GROUP)
    scales, zeros = weight.scales.expand(-1, groups), weight.zeros.expand(-1, groups)
    return replace(weight, group_size=GROUP, scales=scales, zeros=zeros)
