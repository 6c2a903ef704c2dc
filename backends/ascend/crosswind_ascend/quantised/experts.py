"""A layer's experts in integers, laid out for one form of the NPU's grouped product."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor

from crosswind.runtime import IntWeight
from crosswind_ascend.quantised import layout

MAX_W4A8_INPUTS = 18432


class FusedExperts(ABC):
    """It is made from a weight on the host, in which the experts follow one another."""

    op: ClassVar[str]

    def __init__(self, weight: IntWeight, experts: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self._dtype = weight.shape, dtype
        outputs = weight.shape[0] // experts
        each = (weight.rows(slice(start, start + outputs)) for start in range(0, weight.shape[0], outputs))
        self._values = torch.stack([layout.by_input(layout.signed_values(one), one.bits) for one in each]).to(device)

    @staticmethod
    @abstractmethod
    def takes(weight: IntWeight, experts: int) -> bool: ...

    @abstractmethod
    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        """The rows of `x` are sorted by expert. `counts` is int64 [experts]: how many rows each has."""

    def _multiply(self, x: Tensor, weight: Tensor, counts: Tensor, **operands: Tensor) -> Tensor:
        lists: dict[str, Any] = {name: [operand] for name, operand in operands.items()}
        grouping = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
        return torch_npu.npu_grouped_matmul([x], [weight], **lists, **grouping, output_dtype=self._dtype)[0]


class Int8Experts(FusedExperts):
    """W8A8_DYNAMIC and W4A8_DYNAMIC: the inputs are rounded to int8 with a scale for each row."""

    op = "grouped int8 product"

    def __init__(self, weight: IntWeight, experts: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(weight, experts, dtype, device)
        scales = weight.scales.float().reshape(experts, -1)
        if weight.bits == 8:
            operands = {"scale": scales.bfloat16() if dtype == torch.bfloat16 else scales}
        else:  # the op takes 8 from each input, and needs to be told what that takes from each output
            values = layout.signed_values(weight).chunk(experts)
            sums = torch.stack([each.sum(1, dtype=torch.int32) for each in values])
            operands = {"scale": layout.scale_bits(scales)[:, None], "bias": 8 * sums * scales}
        self._operands = {name: operand.contiguous().to(device) for name, operand in operands.items()}

    @staticmethod
    def takes(weight: IntWeight, experts: int) -> bool:
        is_short = weight.bits == 8 or weight.shape[1] <= MAX_W4A8_INPUTS
        return layout.fits(weight, experts) and is_short and layout.is_for_int8_inputs(weight)

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        codes, row_scales = torch_npu.npu_dynamic_quant(x)
        return self._multiply(codes, self._values, counts, per_token_scale=row_scales, **self._operands)


class WeightOnlyExperts(FusedExperts):
    """AWQ, GPTQ and W8A16: the inputs keep their 16 bits.

    With groups, the op takes only offsets of 0. Others are a second, small product, with each group's sum of inputs.
    """

    op = "grouped weight-only product"

    def __init__(self, weight: IntWeight, experts: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(weight, experts, dtype, device)

        def by_group(tensor: Tensor) -> Tensor:
            """[experts, groups, outputs], or [experts, outputs] if there is one group."""
            return tensor.unflatten(0, (experts, -1)).mT.squeeze(1).to(dtype).contiguous().to(device)

        offsets, self._group_size, self._corrections = layout.offsets(weight), weight.group_size, None
        if layout.has_groups(weight) and offsets.any():
            # A mean of inputs cannot overflow in float16, as their sum can.
            self._corrections = by_group(offsets * weight.scales * weight.group_size)
            offsets = torch.zeros_like(offsets)
        self._operands = {"antiquant_scale": by_group(weight.scales), "antiquant_offset": by_group(offsets)}

    @staticmethod
    def takes(weight: IntWeight, experts: int) -> bool:
        if layout.has_groups(weight) and (weight.bits == 8 or weight.shape[1] % weight.group_size):
            return False
        return layout.fits(weight, experts) and weight.input_order is None

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        out = self._multiply(x, self._values, counts, **self._operands)
        if self._corrections is not None:
            out += self._multiply(x.unflatten(1, (-1, self._group_size)).mean(-1), self._corrections, counts)
        return out
