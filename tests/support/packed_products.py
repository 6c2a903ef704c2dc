"""Random packed weights, and a check of the CPU kernels' product with one."""

import torch
from torch.nn import functional

from crosswind.runtime import Fp4Weight, Fp8Weight, IntWeight, TableWeight
from crosswind.weights.packed import dense
from crosswind_cpu.kernels.linear import ADD
from crosswind_cpu.kernels.vectors import GATED_SILU


def random_bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def integers(bits, outputs, inputs, group, shuffled=False):
    groups = -(-inputs // group)
    scales = (torch.randn(outputs, groups) / 2**bits).half()
    order = torch.randperm(inputs).int() if shuffled else None
    zeros = random_bytes(outputs, groups, below=2**bits)
    return IntWeight(random_bytes(outputs, inputs * bits // 8), bits, group, scales, zeros, order)


def fp8(outputs, inputs, group):
    codes = (torch.randn(outputs, inputs) * torch.tensor([0.01, 100]).repeat(inputs // 2)).clamp(-448, 448)
    scales = torch.rand(outputs, -(-inputs // group)) / 100
    return Fp8Weight(codes.to(torch.float8_e4m3fn).view(torch.uint8), scales, group)


def fp4(scale_format, outputs, inputs, group):
    group, lowest = min(group, 32), 120 if scale_format == "e8m0" else 0
    scales = lowest + random_bytes(outputs, -(-inputs // group), below=6 if scale_format == "e8m0" else 40)
    return Fp4Weight(random_bytes(outputs, inputs // 2), scales, torch.rand(outputs, 1), group, scale_format)


KINDS = {
    "4 bits": lambda *shape: integers(4, *shape),
    "4 bits, act-order": lambda *shape: integers(4, *shape, shuffled=True),
    "8 bits": lambda *shape: integers(8, *shape),
    "fp8": fp8,
    "mxfp4": lambda *shape: fp4("e8m0", *shape),
    "nvfp4": lambda *shape: fp4("e4m3", *shape),
    "table": lambda outputs, inputs, _: TableWeight(random_bytes(outputs, inputs // 2), torch.randn(outputs, 16)),
}


def assert_multiplies(linear_ops, weight, rows, epilogue):
    outputs, inputs = weight.shape
    width = outputs // 2 if epilogue == GATED_SILU else outputs
    x, bias, out = torch.randn(rows, inputs) + 0.5, torch.randn(outputs), torch.randn(rows + 2, width)
    expected, product = out.clone(), functional.linear(x.double(), dense(weight, torch.float64), bias.double())
    if epilogue == GATED_SILU:
        product = functional.silu(product[:, :width]) * product[:, width:]
    expected[1:-1] = product + (out[1:-1] if epilogue == ADD else 0)
    linear_ops.multiply(out[1:-1], x, linear_ops.pack(weight, bias), epilogue)
    tolerance = 3e-6 if linear_ops.dtype == torch.float32 else 5e-4
    torch.testing.assert_close(out, expected, rtol=0, atol=tolerance * expected.abs().max())
