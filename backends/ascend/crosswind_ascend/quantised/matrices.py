"""A linear layer of integers, laid out for one of the NPU's fused products."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
import torch_npu
from torch import Tensor

from crosswind.runtime import Int8Inputs, IntWeight
from crosswind_ascend.quantised import layout

GROUP_MULTIPLE = 32
ROWS_AT_ONCE = 256  # of a matrix that is widened to float32


class FusedMatrix(ABC):
    """It is made from a weight and a float32 bias on the host. Calling it gives `x @ weight.T + bias`."""

    op: ClassVar[str]

    def __init__(self, weight: IntWeight, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = weight.shape
        self._values = layout.by_input(layout.signed_values(weight), weight.bits).to(device)

    @staticmethod
    @abstractmethod
    def takes(weight: IntWeight, dtype: torch.dtype) -> bool: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """`x` has at least one row."""


class StaticInt8Matrix(FusedMatrix):
    """W8A8: the inputs are rounded to int8 with the checkpoint's scale."""

    op = "int8 product with a fixed input scale"

    def __init__(self, weight: IntWeight, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(weight, bias, dtype, device)
        factors, offsets = self._rounding(weight, dtype)
        # Both have only 16 bits. The scale and the bias follow their rounded values, so that this costs no precision.
        scales = weight.scales[:, 0].float() / factors[0].float()
        units = -_product(layout.signed_values(weight), offsets.float()).double()
        if bias is not None:
            units += (bias / scales).nan_to_num(0)
        self._bias = units.round().clamp(-(2**31), 2**31 - 1).int().to(device)
        self._scales = (layout.scale_bits(scales) if dtype == torch.float16 else scales).to(device)
        self._factors, self._offsets = factors.to(device), offsets.to(device)

    @staticmethod
    def takes(weight: IntWeight, dtype: torch.dtype) -> bool:
        if not (_is_int8(weight) and weight.int8_inputs and weight.int8_inputs.scale):
            return False
        return all(each.isfinite().all() for each in StaticInt8Matrix._rounding(weight, dtype))

    def __call__(self, x: Tensor) -> Tensor:
        codes = torch_npu.npu_quantize(x, self._factors, self._offsets, torch.qint8, -1, False)
        return torch_npu.npu_quant_matmul(codes, self._values, self._scales, bias=self._bias, output_dtype=x.dtype)

    @staticmethod
    def _rounding(weight: IntWeight, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A factor and an offset for each input. The shift is part of the offset, and so needs no launch."""
        inputs = weight.int8_inputs
        assert inputs and inputs.scale
        factors = torch.full((weight.shape[1],), 1 / inputs.scale).to(dtype)
        return factors, (torch.tensor(inputs.shift or 0.0) * factors.float() + inputs.offset).to(dtype)


class DynamicInt8Matrix(FusedMatrix):
    """W8A8_DYNAMIC: the inputs are rounded to int8 with a scale for each token."""

    op = "int8 product with an input scale for each token"

    def __init__(self, weight: IntWeight, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(weight, bias, dtype, device)
        scales = weight.scales[:, 0].float()
        self._shift = None
        if shift := (weight.int8_inputs or Int8Inputs()).shift:
            rounded = torch.tensor(shift).to(dtype)
            added = _product(layout.signed_values(weight), rounded.float()) * scales
            self._shift, bias = rounded.to(device), -added if bias is None else bias - added
        self._scales, self._bias = scales.contiguous().to(device), None if bias is None else bias.to(device)

    @staticmethod
    def takes(weight: IntWeight, dtype: torch.dtype) -> bool:
        return _is_int8(weight)

    def __call__(self, x: Tensor) -> Tensor:
        codes, token_scales = torch_npu.npu_dynamic_quant(x if self._shift is None else x + self._shift)
        return torch_npu.npu_quant_matmul(
            codes, self._values, self._scales, pertoken_scale=token_scales, bias=self._bias, output_dtype=x.dtype
        )


class WeightOnlyMatrix(FusedMatrix):
    """AWQ, GPTQ and W8A16: the inputs keep their 16 bits."""

    op = "weight-only product"

    def __init__(self, weight: IntWeight, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(weight, bias, dtype, device)
        self._group_size = weight.group_size if layout.has_groups(weight) else 0
        self._scales, self._offsets = (
            each.T.to(dtype).contiguous().to(device) for each in (weight.scales, layout.offsets(weight))
        )
        self._order = None if weight.input_order is None else weight.input_order.to(device)
        self._bias = None if bias is None else (bias.half() if dtype == torch.float16 else bias).to(device)

    @staticmethod
    def takes(weight: IntWeight, dtype: torch.dtype) -> bool:
        return layout.fits(weight) and not (layout.has_groups(weight) and weight.group_size % GROUP_MULTIPLE)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous() if self._order is None else x.index_select(1, self._order)
        return torch_npu.npu_weight_quant_batchmatmul(
            x, self._values, self._scales, self._offsets, bias=self._bias, antiquant_group_size=self._group_size
        )


def _is_int8(weight: IntWeight) -> bool:
    return weight.bits == 8 and layout.fits(weight) and layout.is_for_int8_inputs(weight)


def _product(values: Tensor, vector: Tensor) -> Tensor:
    return torch.cat([rows.float() @ vector for rows in values.split(ROWS_AT_ONCE)])
