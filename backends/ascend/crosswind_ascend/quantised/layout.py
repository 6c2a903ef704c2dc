"""From `IntWeight`s on the host to what the NPU's products read: signed values, with the inputs along the rows."""

import torch
from torch import Tensor

from crosswind.runtime import IntWeight, pack_codes, unpack_codes

MAX_SIZE = 65535
"""Of either side of a matrix."""


def columns_of(weight: IntWeight) -> int:
    return weight.shape[1] + weight.padding


def has_groups(weight: IntWeight) -> bool:
    return weight.scales.shape[1] > 1


def fits(weight: IntWeight, experts: int = 1) -> bool:
    outputs = weight.shape[0] // experts
    return max(outputs, columns_of(weight)) <= MAX_SIZE and (weight.bits == 8 or outputs % 8 == 0)


def signed_values(weight: IntWeight) -> Tensor:
    """int8, [outputs, columns]. With `offsets`, the matrix is `(value + offset) * scale`."""
    return (unpack_codes(weight.codes, weight.bits) - 2 ** (weight.bits - 1)).view(torch.int8)


def offsets(weight: IntWeight) -> Tensor:
    return 2 ** (weight.bits - 1) - weight.zeros.float()


def is_for_int8_inputs(weight: IntWeight) -> bool:
    is_plain = not has_groups(weight) and weight.input_order is None
    return weight.int8_inputs is not None and is_plain and not offsets(weight).any()


def by_input(values: Tensor, bits: int) -> Tensor:
    """From int8 [..., outputs, columns] to [..., columns, outputs]. At 4 bits, eight outputs share an int32."""
    transposed = values.mT.contiguous()
    return transposed if bits == 8 else pack_codes(transposed.view(torch.uint8) & 15, 4).view(torch.int32)


def scale_bits(scales: Tensor) -> Tensor:
    """Some ops take each scale as an int64 that holds the bits of a float32."""
    return scales.float().contiguous().view(torch.int32).long() & 0xFFFF_FFFF
