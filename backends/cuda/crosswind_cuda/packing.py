"""Converts the loader's weights to the layouts that the kernels read."""

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Experts
from crosswind.runtime import Fp4Weight, Fp8Weight, IntWeight, Packed, Stacked, TableWeight, Weight, take_rows
from crosswind_cuda.cublas_fp8 import cublas_supports
from crosswind_cuda.experts import FallbackExperts, KernelExperts
from crosswind_cuda.kernels.weights import CHUNK, KernelWeight, Kind
from crosswind_cuda.matrices import FallbackMatrix, KernelMatrix, Matrix, StackedMatrix

REPACK_CHUNK_BYTES = 32 << 20
SMALLEST_FP8_SCALE = 1e-20  # in place of 0, because `block_fp8_matmul` divides by scales


def interleaved_order(rows: int, experts: int = 1) -> Tensor:
    """The order that puts each row of a gate beside its row of up, so that any tile of outputs holds whole pairs."""
    return torch.arange(rows).view(experts, 2, -1).transpose(1, 2).flatten()


def pack_matrix(weight: Weight, gated: bool = False) -> Matrix:
    if isinstance(weight, Stacked):
        return StackedMatrix([pack_matrix(part) for part in weight.parts], interleaved=gated)
    if gated:
        weight = take_rows(weight, interleaved_order(weight.shape[0]))
    if isinstance(weight, Packed) and not _inputs_and_group(weight):
        return FallbackMatrix(weight)
    kernel_weight = _kernel_weight(weight)
    return KernelMatrix(kernel_weight, _input_order(weight), cublas_supports(kernel_weight))


def pack_experts(
    weight: Weight, gated: bool, experts: Experts, bias: Tensor | None = None, held: int | None = None
) -> KernelExperts | FallbackExperts:
    """`held` is how many experts the weight stacks, if not all."""
    if isinstance(weight, Packed) and (not _inputs_and_group(weight) or _input_order(weight) is not None):
        return FallbackExperts(weight, experts, bias)
    if gated:
        order = interleaved_order(weight.shape[0], held or experts.count)
        weight, bias = take_rows(weight, order), None if bias is None else bias[order]
    return KernelExperts(_kernel_weight(weight), experts, bias)


def _input_order(weight: Weight) -> Tensor | None:
    return weight.input_order if isinstance(weight, IntWeight) else None


def _inputs_and_group(weight: Packed) -> tuple[int, int] | None:
    """`KernelWeight.inputs` and `KernelWeight.group`, or None if the kernels do not support this weight."""
    if isinstance(weight, Fp4Weight):
        has_row_scales = weight.scale_format == "e8m0" and not (weight.row_scales == 1).all()
        supported = weight.shape[1] % 8 == 0 and weight.group_size in (8, 16, 32) and not has_row_scales
        return (weight.shape[1], weight.group_size) if supported else None
    if not isinstance(weight, IntWeight | TableWeight | Fp8Weight):
        return None
    inputs = weight.shape[1] + (weight.padding if isinstance(weight, IntWeight) else 0)
    group = 0 if isinstance(weight, TableWeight) or weight.group_size >= inputs else weight.group_size
    return None if inputs % CHUNK or group % CHUNK or group & (group - 1) else (inputs, group)


def _kernel_weight(weight: Weight) -> KernelWeight:
    if isinstance(weight, Tensor):
        return KernelWeight("dense", weight, None, weight.shape[1], 0)
    geometry = _inputs_and_group(weight)
    assert geometry
    if isinstance(weight, TableWeight):
        return KernelWeight("table", _int4_words(weight.codes), weight.table.float().contiguous(), *geometry)
    if isinstance(weight, Fp4Weight):
        codes = functional.pad(weight.codes, (0, -weight.codes.shape[1] % (CHUNK // 2)))
        scale_words = functional.pad(weight.scales, (0, -weight.scales.shape[1] % 4)).contiguous().view(torch.int32)
        scales = torch.cat([scale_words, weight.row_scales.contiguous().view(torch.int32)], dim=1)
        kind: Kind = "mxfp4" if weight.scale_format == "e8m0" else "nvfp4"
        return KernelWeight(kind, _int4_words(codes), scales, *geometry)
    if isinstance(weight, Fp8Weight):
        scales = weight.scales.masked_fill(weight.scales.abs() < SMALLEST_FP8_SCALE, SMALLEST_FP8_SCALE)
        return KernelWeight("fp8", weight.codes.contiguous(), scales.contiguous(), *geometry)
    assert isinstance(weight, IntWeight)
    # The zero point goes in the lowest byte of the scale's float32. A 16-bit scale does not use that byte.
    # A float32 scale changes by at most 2**-15 of its value.
    scales = (weight.scales.float().view(torch.int32) & ~0xFF | weight.zeros).view(torch.float32).contiguous()
    if weight.bits == 8:
        return KernelWeight("int8", weight.codes.contiguous(), scales, *geometry)
    return KernelWeight("int4", _int4_words(weight.codes), scales, *geometry)


def _int4_words(codes: Tensor) -> Tensor:
    """Byte `4j + t` of a chunk holds inputs `8j + 2t` and the next, which go to fields `j` and `j + 4` of word `t`."""
    words = torch.empty_like(codes, memory_format=torch.contiguous_format)
    rows = max(1, REPACK_CHUNK_BYTES // codes.shape[1])
    for source, target in zip(codes.split(rows), words.split(rows), strict=True):
        even, odd = source.reshape(-1, 2, 2, 4).transpose(1, 3).unbind(2)  # by j; each is [chunks, t, j // 2]
        target.view(-1, 4, 4).copy_(torch.cat([even & 15 | odd << 4, even >> 4 | odd & 0xF0], dim=2))
    return words.view(torch.int32)
