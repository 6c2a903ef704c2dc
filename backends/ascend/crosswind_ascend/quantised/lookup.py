"""Dequantises by looking bytes up in tables. The reference shifts and masks them, which the NPU does on AICPU."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.runtime import (
    Fp4Weight,
    Fp8Weight,
    IntWeight,
    Packed,
    TableWeight,
    Weight,
    dense,
    take_rows,
    unpack_codes,
)

Layout = IntWeight | TableWeight | Fp8Weight | Fp4Weight


class Tables:
    """Each has a row for each byte, with the float32 values that the reference gives it."""

    def __init__(self, device: torch.device) -> None:
        octets, ones = torch.arange(256, dtype=torch.uint8)[:, None], torch.ones(256, 1)
        fp4 = functools.partial(Fp4Weight, row_scales=ones, group_size=2, scale_format="e8m0")
        self.nibbles = unpack_codes(octets, 4).float().to(device)
        self.e4m3 = Fp8Weight(octets, ones, 1).dequantise(torch.float32).to(device)
        self.e2m1 = fp4(octets, torch.full_like(octets, 127)).dequantise(torch.float32).to(device)
        self.e8m0 = (octets.int() << 23).view(torch.float32).to(device)


@dataclass(frozen=True, eq=False)
class LookupWeight(Packed):
    weight: Layout
    tables: Tables

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def rows(self, index: slice | Tensor) -> Weight:
        return replace(self, weight=self.weight.rows(index))

    def to(self, device: torch.device | str) -> "LookupWeight":
        return LookupWeight(self.weight.to(device), Tables(torch.device(device)))

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        weight, tables = self.weight, self.tables
        if isinstance(weight, IntWeight):
            codes = weight.codes if weight.bits == 8 else _look_up(weight.codes, tables.nibbles)
            return replace(weight, codes=codes, bits=8).dequantise(dtype)
        if isinstance(weight, TableWeight):
            return weight.table.to(dtype).gather(1, _look_up(weight.codes, tables.nibbles).long())
        if isinstance(weight, Fp8Weight):
            values, scales = _look_up(weight.codes, tables.e4m3), weight.scales
        else:
            values = _look_up(weight.codes, tables.e2m1)
            scales = _look_up(weight.scales, getattr(tables, weight.scale_format)) * weight.row_scales
        if values.shape[1] % weight.group_size:  # the last group is short
            values.mul_(scales[..., None].expand(-1, -1, weight.group_size).flatten(1)[:, : values.shape[1]])
        else:
            values.unflatten(1, (-1, weight.group_size)).mul_(scales[..., None])
        return values.to(dtype)


def in_pieces(weight: Weight, dtype: torch.dtype, size: int) -> Iterator[tuple[slice, Tensor]]:
    """The dense rows, about `size` values at a time, because dequantising takes several times its result's memory."""
    outputs, inputs = weight.shape
    step = max(1, size // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, min(start + step, outputs))
        yield rows, dense(take_rows(weight, rows), dtype)


def _look_up(octets: Tensor, table: Tensor) -> Tensor:
    return functional.embedding(octets.int(), table).flatten(1)
