"""A linear layer in block FP8 on cuBLAS. In a large step it is faster than our kernel, but it has no epilogue."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from crosswind_cuda.kernels.weights import KernelWeight

BLOCK = 128


def cublas_supports(weight: KernelWeight) -> bool:
    """Block scales came with CUDA 12.9. A block's rows must share their scales, and it reads four scales at a time."""
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if version < (12, 9) or weight.kind != "fp8" or weight.group != BLOCK:
        return False
    if weight.inputs % (4 * BLOCK) or weight.outputs % BLOCK:
        return False
    blocks = cast(Tensor, weight.scales).unflatten(0, (-1, BLOCK))
    return bool((blocks == blocks[:, :1]).all())


def cublas_product(x: Tensor, x_scales: Tensor, weight: KernelWeight, dtype: torch.dtype) -> Tensor:
    """`x` is FP8, with a scale for each row. It must have spare rows up to a multiple of 128."""
    tokens, spare = len(x), -len(x) % BLOCK
    padded = x.as_strided((tokens + spare, weight.inputs), x.stride())
    group_scales = functional.pad(x_scales, (0, spare)).repeat(weight.inputs // BLOCK, 1).T
    codes, block_scales = weight.values.view(torch.float8_e4m3fn).T, cast(Tensor, weight.scales)[::BLOCK].contiguous().T
    return torch._scaled_mm(padded, codes, group_scales, block_scales, out_dtype=dtype)[:tokens]
