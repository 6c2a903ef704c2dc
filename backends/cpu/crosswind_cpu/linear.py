"""A linear layer's weights in the kernels' panels, and its product as a launch."""

import torch
from torch import Tensor

from crosswind.runtime import Linear
from crosswind_cpu.kernels import linear as kernels
from crosswind_cpu.kernels.target import PANEL
from crosswind_cpu.memory import Arena
from crosswind_cpu.team import Team


def pack_linear(team: Team, arena: Arena, weight: Tensor, bias: Tensor | None, gated: bool) -> Linear:
    """The result always has a bias. If `gated`, the weight's halves are a gate and what it gates."""
    rows = len(weight)
    pairs = -(-rows // (2 * PANEL))
    middle = rows // 2 if gated else min(pairs * PANEL, rows)

    def in_panels(matrix: Tensor) -> Tensor:
        inputs, mix = matrix.shape[1], matrix.dtype == torch.bfloat16
        panels = arena.take((2, pairs, inputs, PANEL), matrix.dtype)
        team.launch(kernels.pack, 2 * pairs, panels, matrix.contiguous(), rows, inputs, pairs, middle, mix)
        return panels

    bias = weight.new_zeros(rows) if bias is None else bias
    return Linear(in_panels(weight), in_panels(bias.float().unsqueeze(1)))


def multiply(team: Team, out: Tensor, x: Tensor, linear: Linear, ending: int) -> Tensor:
    """Both `x` and `out` are contiguous float32. Returns `out`."""
    assert linear.bias is not None
    (rows, inputs), outputs, pairs = x.shape, out.shape[1], linear.weight.shape[1]
    tasks = -(-rows // kernels.BLOCK_ROWS) * pairs
    team.launch(kernels.linear, tasks, out, x, linear.weight, linear.bias, rows, inputs, outputs, pairs, ending)
    return out
