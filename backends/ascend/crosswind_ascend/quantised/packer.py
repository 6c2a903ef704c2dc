"""Gives each quantised weight the first fused op that takes it, and that passes a test call on a slice of it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.runtime import Int8Inputs, IntWeight, Linear, Stacked, Weight
from crosswind_ascend.quantised import layout
from crosswind_ascend.quantised.experts import FusedExperts, Int8Experts, WeightOnlyExperts
from crosswind_ascend.quantised.lookup import Layout, LookupWeight, Tables
from crosswind_ascend.quantised.matrices import DynamicInt8Matrix, FusedMatrix, StaticInt8Matrix, WeightOnlyMatrix
from crosswind_ascend.self_check import passes_self_check, random

CHECK_OUTPUTS, CHECK_COUNTS = 64, (5, 0, 11)
ROWS_PER_PART = 32768
"""A head has more outputs than a fused op takes, and is cut into parts."""


@dataclass
class Parts:
    """Linear layers whose outputs are concatenated."""

    linears: list[Linear]


class Packer:
    """It repacks on the host, since the NPU shifts and masks bytes only on AICPU."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._verdicts: dict[Hashable, bool] = {}

    def linear(self, weight: Weight, bias: Tensor | None) -> Linear:
        """Its weight is a `FusedMatrix` or `Parts`, which then hold the bias, or else one that `Ops.product` takes."""
        if len(parts := _parts_of(weight)) > 1:
            biases = [None] * len(parts) if bias is None else bias.split([part.shape[0] for part in parts])
            return Linear(Parts([self.linear(*each) for each in zip(parts, biases, strict=True)]), None)
        if isinstance(weight, IntWeight):
            host, host_bias = weight.to("cpu"), None if bias is None else bias.cpu().float()
            for kind in (StaticInt8Matrix, DynamicInt8Matrix, WeightOnlyMatrix):
                if kind.takes(host, self._dtype) and self._passes(kind, host, self._try_matrix):
                    return Linear(kind(host, host_bias, self._dtype, self._device), None)
        return Linear(self.plain(weight), bias)

    def experts(self, weight: Weight, count: int) -> FusedExperts | Weight:
        if isinstance(weight, IntWeight):
            host = weight.to("cpu")
            for kind in (Int8Experts, WeightOnlyExperts):
                if kind.takes(host, count) and self._passes(kind, host, self._try_experts):
                    return kind(host, count, self._dtype, self._device)
        return self.plain(weight)

    def plain(self, weight: Weight) -> Weight:
        """For the reference's products, which dequantise it each time."""
        if isinstance(weight, Stacked):
            return Stacked(tuple(map(self.plain, weight.parts)))
        return LookupWeight(weight, self._tables) if isinstance(weight, Layout) else weight

    @functools.cached_property
    def _tables(self) -> Tables:
        return Tables(self._device)

    def _passes(self, kind: type, weight: IntWeight, self_check: Callable[..., bool]) -> bool:
        """CANN chooses a kernel by the sizes, so each width and group size is tried once."""
        key = kind, weight.bits, weight.group_size, layout.columns_of(weight)
        if key not in self._verdicts:
            self._verdicts[key] = self_check(kind, weight)
        return self._verdicts[key]

    def _try_matrix(self, kind: type[FusedMatrix], weight: IntWeight) -> bool:
        weight = weight.rows(slice(CHECK_OUTPUTS))
        x, matrix = self._check_inputs(weight), weight.dequantise(torch.float32)
        bias = functional.linear(x[0].float(), matrix)  # as large as the outputs, so that a fault in it shows
        fused = kind(weight, bias, self._dtype, self._device)
        return passes_self_check(kind.op, fused, lambda x: functional.linear(x, matrix, bias), [x], self._device)

    def _try_experts(self, kind: type[FusedExperts], weight: IntWeight) -> bool:
        weight = weight.rows(torch.arange(len(CHECK_COUNTS) * CHECK_OUTPUTS) % weight.shape[0])
        matrices = weight.dequantise(torch.float32).split(CHECK_OUTPUTS)

        def reference(x: Tensor, counts: Tensor) -> Tensor:
            return torch.cat(list(map(functional.linear, x.split(CHECK_COUNTS), matrices)))

        fused = kind(weight, len(CHECK_COUNTS), self._dtype, self._device)
        inputs = [self._check_inputs(weight), torch.tensor(CHECK_COUNTS)]
        return passes_self_check(kind.op, fused, reference, inputs, self._device)

    def _check_inputs(self, weight: IntWeight) -> Tensor:
        """They fill the range that the checkpoint expects, so that rounding them to int8 changes little."""
        rounding, x = weight.int8_inputs or Int8Inputs(), random(sum(CHECK_COUNTS), weight.shape[1]).tanh()
        if rounding.scale:
            x = (120 * x - rounding.offset) * rounding.scale
        return (x - torch.tensor(rounding.shift or 0.0)).to(self._dtype)


def _parts_of(weight: Weight) -> list[Weight]:
    if isinstance(weight, Stacked):
        return list(weight.parts)
    if isinstance(weight, IntWeight) and weight.shape[0] > layout.MAX_SIZE:
        return [weight.rows(slice(start, start + ROWS_PER_PART)) for start in range(0, weight.shape[0], ROWS_PER_PART)]
    return [weight]
