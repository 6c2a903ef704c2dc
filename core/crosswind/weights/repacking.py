"""Helpers for weight formats, which convert a checkpoint's packed tensors and scales to the layouts of `packed`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from crosswind.backend import StoredLinear
from crosswind.weights.formats.common import Grouping
from crosswind.weights.packed import FP8_MAX, Fp4Weight, Fp8Weight, IntWeight, encode_fp8, pack_codes

SMALLEST_GROUP = 32
"""Groups are never split below this size, the smallest that the kernels support."""
ELEMENTS_AT_ONCE = 1 << 19
"""Quantising works in float32, so a large matrix is quantised in chunks of this size."""


def unpack_int32(words: Tensor, bits: int, wanted: slice, device: torch.device, order: Sequence[int] = ()) -> Tensor:
    """Unpack int32 along the last axis into uint8, touching only the words that hold the wanted codes.

    Code i of a word is in field `order[i]`, counted from the low end, or else in field i.
    """
    per_word = 32 // bits
    first, skipped = divmod(wanted.start, per_word)
    needed = words[:, first : -(-wanted.stop // per_word)].to(device).contiguous()
    octets = needed.view(-1).view(torch.uint8).view(*needed.shape, 4)
    values = octets.new_empty((*needed.shape, per_word))
    for code, field in enumerate(order or range(per_word)):
        octet, shift = divmod(field * bits, 8)
        values[..., code] = octets[..., octet] >> shift & 2**bits - 1
    return values.flatten(1)[:, skipped : skipped + wanted.stop - wanted.start]


def int_weight(
    stored: StoredLinear,
    grouping: Grouping,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_index: str | None = None,
) -> IntWeight:
    """`values` holds the codes of this rank's rows and columns. `scales` and `zeros` hold its rows, for every group.

    `group_index` is the suffix of the tensor that gives each input's group, if the groups are not in order.
    """
    sorted_groups, order = _groups(stored, grouping, group_index)[stored.columns].sort(stable=True)
    present, counts = sorted_groups.unique_consecutive(return_counts=True)
    size = _group_size(counts, grouping.size(stored.inputs), grouping.bits)

    # A stored group becomes as many groups of `size` as its columns here need. They share its scale and zero.
    pieces = -(-counts // size)
    source = present.repeat_interleave(pieces).to(values.device)
    scales, zeros = (tensor.to(values.device).index_select(1, source) for tensor in (scales, zeros))
    gaps = pieces * size - counts
    positions = torch.arange(len(order)) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)
    if torch.equal(order, positions) and len(order) * grouping.bits % 8 == 0:
        return IntWeight(pack_codes(values, grouping.bits), grouping.bits, size, scales, zeros)

    width = len(source) * size  # the last group is padded too, since kernels take whole tiles
    input_order = torch.zeros(width, dtype=torch.int32).index_copy_(0, positions, order.int())
    values = values.gather(1, input_order.long().to(values.device).expand(len(values), -1))
    padding = torch.ones(width, dtype=torch.bool).index_fill_(0, positions, False).nonzero()[:, 0].to(values.device)
    values.index_copy_(1, padding, zeros.index_select(1, padding // size))
    return IntWeight(pack_codes(values, grouping.bits), grouping.bits, size, scales, zeros, input_order, len(padding))


def _groups(stored: StoredLinear, grouping: Grouping, group_index: str | None) -> Tensor:
    if group_index is None:
        return torch.arange(stored.inputs) // grouping.size(stored.inputs)
    groups, count = stored.tensor(group_index, "integer", (stored.inputs,)).long(), grouping.count(stored.inputs)
    if groups.min() < 0 or groups.max() >= count:
        raise ValueError(
            f"The tensor {stored.name}.{group_index} names groups outside the {count} that there are. "
            "Download the checkpoint again."
        )
    return groups


def _group_size(counts: Tensor, stored_size: int, bits: int) -> int:
    """A rank may hold only part of a group. Prefer a size that needs no padding, and then the fewest bytes."""
    if len(counts) == 1:
        return int(counts[0]) + int(counts[0]) * bits % 8 // 4
    sizes = [stored_size + stored_size * bits % 8 // 4]
    while sizes[-1] % 4 == 0 and sizes[-1] // 2 >= SMALLEST_GROUP:
        sizes.append(sizes[-1] // 2)

    def cost(size: int) -> tuple[bool, float]:
        padding, groups = int((-counts[:-1] % size).sum()), int((-(-counts // size)).sum())
        return padding > 0, padding * bits / 8 + groups * 3  # a 16-bit scale and a zero

    return min(sizes, key=cost)


def fp8_weight(stored: StoredLinear, scale_suffix: str, block: tuple[int, int] | None) -> Fp8Weight:
    """The checkpoint has a scale for each `block`. Without one, it has a scale for the tensor or for each output."""
    outputs, inputs, columns = stored.outputs, stored.inputs, stored.columns
    codes = stored.tensor("weight", "float8_e4m3fn", (outputs, inputs)).view(torch.uint8)[stored.rows, columns]
    kind = "float8_e8m0fnu" if stored.has(scale_suffix, "float8_e8m0fnu") else "float"  # only powers of two
    if block is None:
        scales = stored.tensor(scale_suffix, kind, (), (1,), (1, 1), (outputs,), (outputs, 1))
        return Fp8Weight(codes, scales.float().reshape(-1, 1).expand(outputs, 1)[stored.rows], codes.shape[1])
    height, width = block
    down, across = -(-outputs // height), -(-inputs // width)
    # ModelOpt keeps an axis of size 1 for each side of a block, and no axes at all for a single block.
    shapes = [(down, across), (down, 1, across, 1), *[()] * (down == across == 1)]
    scales = stored.tensor(scale_suffix, kind, *shapes).reshape(down, across)
    size = math.gcd(width, columns.start)  # a rank's columns may start within a block
    row_blocks = torch.arange(stored.rows.start, stored.rows.stop) // height
    column_blocks = torch.arange(columns.start, columns.stop, size) // width
    return Fp8Weight(codes, scales.float()[row_blocks[:, None], column_blocks], size)


def fp4_weight(stored: StoredLinear, codes_suffix: str, tensor_scale: Tensor | None) -> Fp4Weight:
    """NVFP4 if there is a `tensor_scale`, which multiplies, and otherwise MXFP4."""
    group_size, scale_dtype = (32, "uint8") if tensor_scale is None else (16, "float8_e4m3fn")
    codes = stored.tensor(codes_suffix, "uint8", (stored.outputs, stored.inputs // 2))
    scales = stored.tensor("weight_scale", scale_dtype, (stored.outputs, -(-stored.inputs // group_size)))
    return slice_fp4(stored, codes, scales.view(torch.uint8), tensor_scale)


def slice_fp4(stored: StoredLinear, codes: Tensor, scales: Tensor, tensor_scale: Tensor | None = None) -> Fp4Weight:
    """This rank's rows and columns, from the bytes of the whole matrix."""
    columns, group_size = stored.columns, 32 if tensor_scale is None else 16
    if columns.start % 2 or columns.stop % 2:
        raise ValueError(f"Each rank needs an even number of {stored.name}'s inputs. Lower tensor_parallel_size.")
    codes = codes[stored.rows, columns.start // 2 : columns.stop // 2]
    size = math.gcd(group_size, columns.start)  # a rank's columns may start within a group
    scales = scales[stored.rows][:, torch.arange(columns.start, columns.stop, size) // group_size]
    if tensor_scale is None:
        return Fp4Weight(codes, scales, torch.ones(len(codes), 1), size, "e8m0")
    return Fp4Weight(codes, scales, tensor_scale.float().reshape(1, 1).repeat(len(codes), 1), size, "e4m3")


def quantise_fp8(weight: Tensor, columns: slice) -> Fp8Weight:
    """Scales each output row so that its largest weight becomes the largest FP8 value."""
    codes = weight.new_empty(weight[:, columns].shape, dtype=torch.uint8)
    scales = weight.new_empty((len(weight), 1), dtype=torch.float32)
    step = max(1, ELEMENTS_AT_ONCE // weight.shape[1])
    for rows, own_codes, own_scales in zip(weight.split(step), codes.split(step), scales.split(step), strict=True):
        own_scales.copy_(rows.abs().amax(1, keepdim=True).float().div_(FP8_MAX).clamp_(min=1e-30))
        own_codes.copy_(encode_fp8(rows[:, columns] / own_scales))
    return Fp8Weight(codes, scales, codes.shape[1])
