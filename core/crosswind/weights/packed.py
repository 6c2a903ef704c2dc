"""Quantised matrices in memory. Every checkpoint format is repacked into one of these few layouts.

Rows are outputs. No row depends on another, so rows can be picked, reordered and stacked without unpacking.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

FP8_MAX = 448.0

_Self = TypeVar("_Self", bound="_Rowwise")


class Packed(ABC):
    ndim: ClassVar[int] = 2

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The dense matrix's shape: [outputs, inputs]."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def dequantise(self, dtype: torch.dtype) -> Tensor:
        """The dense matrix. It never synchronises with the device."""

    @abstractmethod
    def rows(self, index: slice | Tensor) -> "Weight":
        """Selects output rows. For a slice, the result is a view."""

    @abstractmethod
    def to(self, device: torch.device | str) -> "Packed":
        """Moves it to the device, and makes every tensor contiguous."""


Weight: TypeAlias = Tensor | Packed


@dataclass(frozen=True, eq=False)
class _Rowwise(Packed):
    codes: Tensor
    """uint8, [outputs, bytes]. At 4 bits, the even column is in the low half of a byte."""

    _by_row: ClassVar[tuple[str, ...]]
    """The fields that have a row for each output."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def rows(self: _Self, index: slice | Tensor) -> _Self:
        return replace(self, **{name: getattr(self, name)[index] for name in self._by_row})

    def to(self: _Self, device: torch.device | str) -> _Self:
        return replace(self, **{name: tensor.to(device).contiguous() for name, tensor in self._tensors().items()})

    def _stacks_with(self, other: Weight) -> bool:
        """Whether the two differ only in their rows."""

        def same(name: str) -> bool:
            ours, theirs = getattr(self, name), getattr(other, name)
            if name in self._by_row:
                return ours.shape[1:] == theirs.shape[1:]
            if isinstance(ours, Tensor) or isinstance(theirs, Tensor):
                return type(ours) is type(theirs) and torch.equal(ours, theirs)
            return ours == theirs

        return type(other) is type(self) and all(map(same, vars(self)))

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Int8Inputs:
    """How inputs may be rounded to int8: `round((x + shift) / scale + offset)`. The product is still that of `x`."""

    scale: float | None = None
    """None if each token has a scale of its own, which maps its largest value to 127."""
    offset: float = 0
    shift: tuple[float, ...] | None = None
    """For each input. It centres the inputs, so that they use the whole range."""


@dataclass(frozen=True, eq=False)
class IntWeight(_Rowwise):
    """`(code - zero) * scale`, with a zero and a scale for each group of neighbouring columns."""

    bits: int
    """4 or 8."""
    group_size: int
    """The last group may be short."""
    scales: Tensor
    """[outputs, groups], in any float dtype. They may be negative."""
    zeros: Tensor
    """uint8, [outputs, groups]."""
    input_order: Tensor | None = None
    """int32, [columns]. Column j multiplies input `input_order[j]`: this makes act-order's groups contiguous."""
    padding: int = 0
    """How many more columns there are than inputs. They pad groups, have the value 0, and need `input_order`."""
    _: KW_ONLY
    int8_inputs: Int8Inputs | None = None
    """Set if the checkpoint was made for products in int8. A backend may ignore it, and keep the inputs' precision."""

    _by_row = ("codes", "scales", "zeros")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // self.bits - self.padding

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        values = unpack_codes(self.codes, self.bits).float()
        _by_group(Tensor.sub_, values, self.zeros, self.group_size)
        _by_group(Tensor.mul_, values, self.scales, self.group_size)
        if self.input_order is not None:
            values = values.new_zeros(self.shape).index_add_(1, self.input_order, values)
        return values.to(dtype)


@dataclass(frozen=True, eq=False)
class TableWeight(_Rowwise):
    """Codes of 4 bits, each an index into its row's table."""

    table: Tensor
    """[outputs, 16], in any float dtype."""

    _by_row = ("codes", "table")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 2

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return self.table.to(dtype).gather(1, unpack_codes(self.codes, 4).long())


@dataclass(frozen=True, eq=False)
class Fp8Weight(_Rowwise):
    """`code * scale`, where a code is the bits of a float8_e4m3fn: not every device has that dtype."""

    scales: Tensor
    """float32, [outputs, groups]."""
    group_size: int
    """The last group may be short. With a scale for each tensor or each channel, there is one group."""

    _by_row = ("codes", "scales")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1]

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        values = decode_fp8(self.codes)
        _by_group(Tensor.mul_, values, self.scales, self.group_size)
        return values.to(dtype)


@dataclass(frozen=True, eq=False)
class Fp4Weight(_Rowwise):
    """MXFP4 or NVFP4: `code * scale * row scale`, where a code is the bits of an e2m1 float."""

    scales: Tensor
    """uint8, [outputs, groups]: the bits of an 8-bit float."""
    row_scales: Tensor
    """float32, [outputs, 1]. They hold NVFP4's scale for the whole tensor, so that tensors can be stacked."""
    group_size: int
    """32 for MXFP4 and 16 for NVFP4, or less if a rank's columns start within a group. The last may be short."""
    scale_format: Literal["e8m0", "e4m3"]
    """MXFP4's scale is `2 ** (bits - 127)`, and NVFP4's is a float8_e4m3fn."""

    _by_row = ("codes", "scales", "row_scales")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 2

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return self.to_fp8().dequantise(dtype)

    def to_fp8(self) -> Fp8Weight:
        """The same values in about twice the memory, for a backend that has kernels for FP8 only."""
        codes, is_mx = unpack_codes(self.codes, 4), self.scale_format == "e8m0"
        scales = (self.scales.int() << 23).view(torch.float32) if is_mx else decode_fp8(self.scales)
        # Shifted into an e4m3, the bits give 1/64 of the value.
        return Fp8Weight((codes & 8) << 4 | (codes & 7) << 2, scales * self.row_scales * 64, self.group_size)


@dataclass(frozen=True, eq=False)
class Stacked(Packed):
    """Matrices of different layouts, concatenated along their rows. A part may be dense, but is never `Stacked`."""

    parts: tuple[Weight, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.ends[-1], self.parts[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @functools.cached_property
    def ends(self) -> list[int]:
        """The row at which each part ends."""
        return list(itertools.accumulate(part.shape[0] for part in self.parts))

    def dequantise(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([dense(part, dtype) for part in self.parts])

    def rows(self, index: slice | Tensor) -> Weight:
        starts, picked = [0, *self.ends], []
        if isinstance(index, slice) and index.step is None:
            first, last, _ = index.indices(self.ends[-1])
            for part, start, end in zip(self.parts, starts, self.ends, strict=False):
                if start < last and first < end:
                    picked.append(take_rows(part, slice(max(first - start, 0), last - start)))
        else:
            rows = torch.arange(self.ends[-1])[index] if isinstance(index, slice) else index.cpu()
            part_numbers = torch.bucketize(rows.contiguous(), torch.tensor(self.ends), right=True)
            part_numbers, counts = part_numbers.unique_consecutive(return_counts=True)
            for number, run in zip(part_numbers.tolist(), rows.split(counts.tolist()), strict=True):
                picked.append(take_rows(self.parts[number], run - starts[number]))
        return picked[0] if len(picked) == 1 else Stacked(tuple(picked))

    def to(self, device: torch.device | str) -> "Stacked":
        return Stacked(tuple(part.to(device) for part in self.parts))


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.dequantise(dtype) if isinstance(weight, Packed) else weight.to(dtype)


def take_rows(weight: Weight, index: slice | Tensor) -> Weight:
    return weight.rows(index) if isinstance(weight, Packed) else weight[index]


def stack(parts: Sequence[Weight]) -> Weight:
    """Concatenates along the rows, and merges neighbours of the same layout. The result is a copy."""
    runs: list[list[Any]] = []
    for part in parts:
        last = runs[-1][0] if runs else None
        both_dense = isinstance(last, Tensor) and isinstance(part, Tensor)
        if both_dense or (isinstance(last, _Rowwise) and last._stacks_with(part)):
            runs[-1].append(part)
        else:
            runs.append([part])
    merged = tuple(map(_merge, runs))
    return merged[0] if len(merged) == 1 else Stacked(merged)


def _merge(run: list[Any]) -> Weight:
    if isinstance(run[0], _Rowwise):
        return replace(run[0], **{name: torch.cat([getattr(part, name) for part in run]) for name in run[0]._by_row})
    return torch.cat(run) if isinstance(run[0], Tensor) else run[0]


def unpack_codes(codes: Tensor, bits: int) -> Tensor:
    """From bytes to one uint8 for each code."""
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def pack_codes(values: Tensor, bits: int) -> Tensor:
    return values if bits == 8 else values[..., ::2].add(values[..., 1::2], alpha=16)


def decode_fp8(codes: Tensor) -> Tensor:
    """From the bits of float8_e4m3fn to float32. Shifted into a float16, the bits give 1/256 of the value."""
    wide = codes.view(torch.int8).to(torch.int16)  # sign-extended
    return ((wide << 7) & ~0x4000).view(torch.float16).float().mul_(256)


def encode_fp8(values: Tensor) -> Tensor:
    """From float32 to the bits of float8_e4m3fn. It rounds to even, and saturates."""
    magnitudes = values.abs().clamp_(max=FP8_MAX)
    bits = magnitudes.view(torch.int32)
    normal = ((bits + (bits >> 20 & 1) + 0x7FFFF) >> 20) - (120 << 3)  # the exponents' biases differ by 120
    codes = torch.where(magnitudes < 2**-6, (magnitudes * 2**9).round_().int(), normal).byte()
    return codes | (values < 0).byte() << 7


def _by_group(apply: Callable[[Tensor, Tensor], Tensor], values: Tensor, operands: Tensor, group_size: int) -> None:
    """Apply an in-place op to each group of columns, with that group's operand."""
    whole = values.shape[1] // group_size
    apply(values[:, : whole * group_size].unflatten(1, (whole, group_size)), operands[:, :whole, None])
    if whole < operands.shape[1]:
        apply(values[:, whole * group_size :], operands[:, whole:])
