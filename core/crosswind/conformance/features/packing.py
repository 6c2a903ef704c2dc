"""A weight format for each kind of `Packed`. They quantise a dense checkpoint as it loads, so no other is needed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from crosswind.backend import StoredLinear, WeightFormat
from crosswind.weights.packed import (
    FP8_MAX,
    Fp4Weight,
    Fp8Weight,
    Int8Inputs,
    IntWeight,
    Packed,
    TableWeight,
    decode_fp8,
    encode_fp8,
    pack_codes,
)

Packer = Callable[[Tensor, Generator], Packed]


def _integers(weight: Tensor, random: Generator, bits: int, group_size: int) -> IntWeight:
    groups, levels = weight.unflatten(1, (-1, group_size)), 2**bits
    scales = _scales(groups, levels // 4, random).half()
    zeros = torch.randint(levels // 4, 3 * levels // 4, scales.shape, generator=random, dtype=torch.uint8)
    codes = (groups / scales[..., None] + zeros[..., None]).round().byte().flatten(1)
    return IntWeight(pack_codes(codes, bits), bits, group_size, scales, zeros)


def _for_int8_inputs(weight: Tensor, random: Generator) -> IntWeight:
    scales = _scales(weight[:, None], 127, random)
    codes, zeros = ((weight / scales).round() + 128).byte(), torch.full(scales.shape, 128, dtype=torch.uint8)
    return IntWeight(codes, 8, weight.shape[1], scales, zeros, int8_inputs=Int8Inputs())


def _act_order(weight: Tensor, random: Generator) -> IntWeight:
    """With a group of padding. The parts of a layer have the same inputs and so the same order, as GPTQ's do."""
    inputs, padding = weight.shape[1], 64
    order = torch.randperm(inputs + padding, generator=Generator().manual_seed(inputs))
    packed = _integers(torch.nn.functional.pad(weight, (0, padding))[:, order], random, bits=4, group_size=64)
    return replace(packed, input_order=(order * (order < inputs)).int(), padding=padding)


def _tables(weight: Tensor, random: Generator) -> TableWeight:
    """Each row's table is some of its own weights, in no order."""
    table = weight[:, :16].half()
    return TableWeight(pack_codes((weight[..., None] - table[:, None]).abs().argmin(-1).byte(), 4), table)


def _fp8(weight: Tensor, random: Generator, group_size: int | None = None) -> Fp8Weight:
    groups = weight.unflatten(1, (-1, group_size or weight.shape[1]))
    scales = _scales(groups, FP8_MAX, random, max_headroom=8)
    return Fp8Weight(encode_fp8(groups / scales[..., None]).flatten(1), scales, groups.shape[2])


def _fp4(weight: Tensor, random: Generator, is_mx: bool) -> Fp4Weight:
    groups, magnitudes = weight.unflatten(1, (-1, 32 if is_mx else 16)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    wanted = _scales(groups, 6, random)
    if is_mx:
        row_scales, bits = torch.ones(len(weight), 1), (wanted.log2().ceil() + 127).byte()
        scales = 2 ** (bits.float() - 127)
    else:
        row_scales = wanted.amax(1, keepdim=True) / FP8_MAX
        bits = encode_fp8(wanted / row_scales)
        scales = decode_fp8(bits) * row_scales
    nearest = torch.bucketize((groups.abs() / scales[..., None]).contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    codes = pack_codes((nearest + 8 * (groups < 0)).byte().flatten(1), 4)
    return Fp4Weight(codes, bits, row_scales, groups.shape[2], "e8m0" if is_mx else "e4m3")


def _different_layouts(weight: Tensor, random: Generator) -> Packed:
    """Each part has an order of its own, so no two can share a layout, and the loader gives a `Stacked`."""
    order = torch.randperm(weight.shape[1], generator=random)
    return replace(_integers(weight[:, order], random, bits=4, group_size=64), input_order=order.int())


def _scales(groups: Tensor, largest_code: float, random: Generator, max_headroom: float = 2) -> Tensor:
    """They differ far more than a quantiser's would, so that reading a neighbour's scale gives a large error."""
    headroom = max_headroom ** torch.rand(groups.shape[:2], generator=random)
    return (groups.abs().amax(-1) * headroom * 1.1 / largest_code).clamp(min=1e-4)


def _format(format_name: str, pack: Packer) -> type[WeightFormat]:
    class Format(WeightFormat):
        name = format_name
        quantises = True

        def read(self, stored: StoredLinear) -> None:
            return None

        def quantise(self, weight: Tensor, columns: slice) -> Packed:
            """On the host, and seeded by the weight, so that the backend and the reference get the same codes."""
            host = weight[:, columns].cpu().float()
            return pack(host, Generator().manual_seed(int(host[-1].argmax() * len(host) + host[:, -1].argmax())))

    return Format


_PACKERS: dict[str, Packer] = {
    "int4": partial(_integers, bits=4, group_size=128),
    "int8": partial(_integers, bits=8, group_size=32),
    "int8-inputs": _for_int8_inputs,
    "act-order": _act_order,
    "tables": _tables,
    "fp8-rows": _fp8,
    "fp8-groups": partial(_fp8, group_size=128),
    "nvfp4": partial(_fp4, is_mx=False),
    "mxfp4": partial(_fp4, is_mx=True),
    "stacked": _different_layouts,
}
FORMATS = {name: _format(name, pack) for name, pack in _PACKERS.items()}
