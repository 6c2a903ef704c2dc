"""From the loader's weights to the layouts that the kernels read."""

import torch
from torch import Tensor

from crosswind.backend import Experts
from crosswind.runtime import Fp8Weight, IntWeight, Packed, Stacked, TableWeight, Weight, take_rows
from crosswind_cuda.experts import KernelExperts, OddExperts
from crosswind_cuda.kernels.codes import RUN, Codes
from crosswind_cuda.matrices import KernelMatrix, Matrix, OddMatrix, StackedMatrix

BYTES_AT_ONCE = 32 << 20


def alternation(rows: int, experts: int = 1) -> Tensor:
    """The order that puts each row of a gate beside its row of up, so that any tile of outputs holds whole pairs."""
    return torch.arange(rows).view(experts, 2, -1).transpose(1, 2).flatten()


def pack_matrix(weight: Weight, gated: bool = False) -> Matrix:
    if isinstance(weight, Stacked):
        return StackedMatrix([pack_matrix(part) for part in weight.parts], alternates=gated)
    if gated:
        weight = take_rows(weight, alternation(weight.shape[0]))
    if isinstance(weight, Packed) and not _geometry(weight):
        return OddMatrix(weight)
    return KernelMatrix(_codes(weight), _input_order(weight))


def pack_experts(weight: Weight, gated: bool, experts: Experts) -> KernelExperts | OddExperts:
    if isinstance(weight, Packed) and (not _geometry(weight) or _input_order(weight) is not None):
        return OddExperts(weight, experts)
    if gated:
        weight = take_rows(weight, alternation(weight.shape[0], experts.count))
    return KernelExperts(_codes(weight), experts)


def _input_order(weight: Weight) -> Tensor | None:
    return weight.input_order if isinstance(weight, IntWeight) else None


def _geometry(weight: Packed) -> tuple[int, int] | None:
    """`Codes.inputs` and `Codes.group`, if the kernels take this weight."""
    if not isinstance(weight, IntWeight | TableWeight | Fp8Weight):
        return None
    inputs = weight.shape[1] + (weight.padding if isinstance(weight, IntWeight) else 0)
    group = 0 if isinstance(weight, TableWeight) or weight.group_size >= inputs else weight.group_size
    return None if inputs % RUN or group % RUN or group & (group - 1) else (inputs, group)


def _codes(weight: Weight) -> Codes:
    if isinstance(weight, Tensor):
        return Codes("dense", weight, None, weight.shape[1], 0)
    geometry = _geometry(weight)
    assert geometry
    if isinstance(weight, TableWeight):
        return Codes("table", _words(weight.codes), weight.table.float().contiguous(), *geometry)
    if isinstance(weight, Fp8Weight):
        return Codes("fp8", weight.codes.contiguous(), weight.scales.contiguous(), *geometry)
    assert isinstance(weight, IntWeight)
    # A 16-bit scale leaves the lowest byte of its float32 free.
    scales = (weight.scales.float().view(torch.int32) & ~0xFF | weight.zeros).view(torch.float32).contiguous()
    if weight.bits == 8:
        return Codes("int8", weight.codes.contiguous(), scales, *geometry)
    return Codes("int4", _words(weight.codes), scales, *geometry)


def _words(codes: Tensor) -> Tensor:
    """Byte `4j + t` of a run holds inputs `8j + 2t` and the next, which go to fields `j` and `j + 4` of word `t`."""
    words = torch.empty_like(codes, memory_format=torch.contiguous_format)
    rows = max(1, BYTES_AT_ONCE // codes.shape[1])
    for source, target in zip(codes.split(rows), words.split(rows), strict=True):
        even, odd = source.reshape(-1, 2, 2, 4).transpose(1, 3).unbind(2)  # by j; each is [runs, t, j // 2]
        target.view(-1, 4, 4).copy_(torch.cat([even & 15 | odd << 4, even >> 4 | odd & 0xF0], dim=2))
    return words.view(torch.int32)
