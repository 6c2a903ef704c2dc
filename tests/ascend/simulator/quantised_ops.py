"""Huawei's fused ops on integers, with the limits that their documents state. See fused_ops.py."""

import torch

from tests.ascend.simulator.fused_ops import HALVES, require

MAX_SIZE = 65535


def signed_values(weight):
    """An int32 holds eight values of 4 bits, in two's complement, the first in its lowest bits."""
    if weight.dtype == torch.int8:
        return weight.float()
    require(weight.dtype == torch.int32, "a weight of integers must be int8, or int32 for 4 bits")
    fields = (weight[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)
    return torch.where(fields < 8, fields, fields - 16).float()


def float_scales(scales):
    return scales.int().view(torch.float32) if scales.dtype == torch.int64 else scales.float()


def dequantise(values, scales, offsets, group_size):
    """The values are [K, N], and the scales and offsets [groups, N]."""
    groups = torch.arange(len(values)) // (group_size or len(values))
    return ((values + offsets.float()[groups]) * scales.float()[groups]).to(scales.dtype).float()


def require_a_product(x, values):
    require(x.ndim == values.ndim == 2 and x.shape[1] == len(values), "the operands must be [M, K] and [K, N]")
    require(x.numel() and values.numel(), "no operand may be empty")
    require(max(values.shape) <= MAX_SIZE, "K and N must be at most 65535")


def dynamic_quant(x):
    require(x.dtype in HALVES and x.ndim > 1 and x.numel(), "x must have 16 bits, two axes or more, and some rows")
    scales = x.float().abs().amax(-1) / 127
    return [(x.float() / scales[..., None]).nan_to_num(0).round().to(torch.int8), scales]


def quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    require(not div_mode and axis == -1, "only multiplying along the last axis is simulated")
    require(x.dtype == scales.dtype == zero_points.dtype and x.numel(), "all three must have the dtype of x")
    require(scales.shape == zero_points.shape == x.shape[-1:], "there must be a scale and a zero point for each input")
    return [(x.float() * scales.float() + zero_points.float()).round().clamp(-128, 127).to(torch.int8)]


def quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None):
    require(x1.dtype == x2.dtype == torch.int8, "both operands must be int8")
    require_a_product(x1, x2)
    dtype = as_dtype(output_dtype)
    if dtype == torch.float16 and pertoken_scale is None:
        scale_dtypes, bias_dtypes = (torch.int64, torch.float32), (torch.int32,)
    else:
        scale_dtypes = (torch.float32,) if dtype == torch.float16 else (torch.float32, torch.bfloat16)
        bias_dtypes = (torch.int32, torch.float32, dtype)
    require(scale.dtype in scale_dtypes and scale.shape == x2.shape[1:], f"the scale must be [N], in {scale_dtypes}")
    sums, float_bias = x1.double() @ x2.double(), 0
    if bias is not None:
        require(bias.dtype in bias_dtypes and bias.shape == scale.shape, f"the bias must be [N], in {bias_dtypes}")
        sums, float_bias = (sums + bias, 0) if bias.dtype == torch.int32 else (sums, bias.float())
    out = sums.float() * float_scales(scale)
    if pertoken_scale is not None:
        require(pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == x1.shape[:1], "[M] float32 scales")
        out *= pertoken_scale[:, None]
    return [(out + float_bias).to(dtype)]


def weight_quant_batchmatmul(x, weight, scale, offset, quant_scale=None, quant_offset=None, bias=None, group_size=0):
    require(quant_scale is None and quant_offset is None, "a quantised output is not simulated")
    require_a_product(x, values := signed_values(weight))
    (inputs, outputs), groups = values.shape, -(-len(values) // (group_size or len(values)))
    require(x.dtype in HALVES and x.dtype == scale.dtype == offset.dtype, "one 16-bit dtype for x, scale and offset")
    require(group_size % 32 == 0 and group_size < inputs, "the group size must be a multiple of 32, and below K")
    require(scale.shape == offset.shape == (groups, outputs), "the scale and the offset must be [groups, N]")
    out = x.float() @ dequantise(values, scale, offset, group_size)
    if bias is not None:
        wanted = torch.float16 if x.dtype == torch.float16 else torch.float32
        require(bias.dtype == wanted and bias.shape == (outputs,), f"the bias must be [N], in {wanted}")
        out += bias
    return [out.to(x.dtype)]


def grouped_product(x, weight, counts, output_dtype, lists):
    """The forms of `npu_grouped_matmul` whose weight holds integers."""
    dtype, operands = as_dtype(output_dtype), {name: operand for name, (operand,) in lists.items()}
    values, has_4_bits = signed_values(weight), weight.dtype == torch.int32
    require(weight.is_contiguous() and x.is_contiguous(), "no operand may be transposed")
    require(x.shape[1] == values.shape[1] and max(values.shape[1:]) <= MAX_SIZE, "the weight must be [E, K, N]")
    if x.dtype in HALVES:
        require(dtype == x.dtype, "the output has the dtype of x")
        matrices = _weight_only_experts(values, has_4_bits, x.dtype, **operands)
        return torch.cat(list(map(torch.mm, x.float().split(counts), matrices))).to(dtype)
    require(x.dtype == torch.int8 and dtype in HALVES, "x must be int8 or have 16 bits, and the output has 16")
    return _int8_experts(x, values, has_4_bits, counts, dtype, **operands).to(dtype)


def _weight_only_experts(values, has_4_bits, dtype, antiquant_scale, antiquant_offset):
    (experts, inputs, outputs), scales, offsets = values.shape, antiquant_scale, antiquant_offset
    require(scales.dtype == offsets.dtype == dtype and scales.shape == offsets.shape, "scales and offsets as x")
    if scales.ndim == 2:
        scales, offsets = scales[:, None], offsets[:, None]
    else:
        require(has_4_bits and not offsets.any(), "only symmetric weights of 4 bits may have groups")
    groups = scales.shape[1]
    require(scales.shape == (experts, groups, outputs) and inputs % groups == 0, "scales must be [E, N] or [E, G, N]")
    return [dequantise(*each, inputs // groups) for each in zip(values, scales, offsets, strict=True)]


def _int8_experts(x, values, has_4_bits, counts, dtype, scale, per_token_scale, bias=None):
    experts, inputs, outputs = values.shape
    require(per_token_scale.dtype == torch.float32 and per_token_scale.shape == x.shape[:1], "[M] float32 scales")
    if has_4_bits:
        require(scale.dtype == torch.int64 and scale.shape == (experts, 1, outputs), "scales must be int64 [E, 1, N]")
        require(bias is not None and (bias.dtype, bias.shape) == (torch.float32, (experts, outputs)), "[E, N] bias")
        require(inputs <= 18432, "K must be at most 18432")
    else:
        wanted = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        require(scale.dtype == wanted and scale.shape == (experts, outputs), f"scales must be [E, N], in {wanted}")
        require(bias is None, "a bias is not simulated")
        bias = torch.zeros(experts)
    each = zip((x.float() - 8 * has_4_bits).split(counts), values, float_scales(scale), bias, strict=True)
    return torch.cat([rows @ matrix * scales + add for rows, matrix, scales, add in each]) * per_token_scale[:, None]


def as_dtype(code):
    """The dispatcher passes a dtype as torch's number for it."""
    dtype = {5: torch.float16, 15: torch.bfloat16}.get(code, code)
    require(dtype in HALVES, "only outputs of 16 bits are simulated")
    return dtype


BODIES = {
    f"npu::npu_{body.__name__}": body for body in (dynamic_quant, quantize, quant_matmul, weight_quant_batchmatmul)
}
