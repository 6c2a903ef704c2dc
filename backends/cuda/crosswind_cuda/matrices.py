"""A linear layer's weight on the GPU. It chooses the fastest kernels for each number of tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.runtime import Packed
from crosswind_cuda.cublas_fp8 import cublas_product
from crosswind_cuda.kernels.block_fp8_matmul import block_fp8_matmul
from crosswind_cuda.kernels.matmul import matmul
from crosswind_cuda.kernels.matvec import matvec
from crosswind_cuda.kernels.packed_matmul import packed_matmul, unpack
from crosswind_cuda.kernels.rowwise import RowNorm, empty_padded, gated_activation, normalise, normalise_to_fp8
from crosswind_cuda.kernels.weights import KernelWeight
from crosswind_cuda.tiles import GATED, MAX_TILED_TOKENS, Epilogue, block_fp8_tile, dense_tile, fp8_tile, packed_tile


class Matrix(ABC):
    @abstractmethod
    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, epilogue: Epilogue, residual: Tensor | None = None
    ) -> Tensor:
        """`norm(x) @ self.T + bias`, and then the epilogue. "add" adds to `residual` in place."""


@dataclass(slots=True)
class KernelMatrix(Matrix):
    weight: KernelWeight
    input_order: Tensor | None = None
    suits_cublas: bool = False
    """Whether `cublas_product` can multiply by it."""

    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, epilogue: Epilogue, residual: Tensor | None = None
    ) -> Tensor:
        weight, tokens = self.weight, x.shape[0]
        if self.input_order is not None:
            x, norm = normalise(x, norm).index_select(1, self.input_order), None
        elif norm and norm.bias is not None:
            x, norm = normalise(x, norm), None
        shape = (tokens, weight.outputs, weight.inputs, epilogue)

        def out() -> Tensor:
            return (
                empty_padded(x, tokens, weight.outputs // (1 + (epilogue in GATED))) if residual is None else residual
            )

        if not tokens:
            return out()
        if tokens == 1 and weight.kind != "table":
            return matvec(x, norm, weight, bias, out(), epilogue)
        if weight.kind == "fp8" and not weight.group and (tile := fp8_tile(*shape)):
            (x8, x_scales), codes = normalise_to_fp8(x, norm), weight.values.view(torch.float8_e4m3fn)
            return matmul(x8, codes, bias, out(), epilogue, tile, (x_scales, weight.scales))
        if weight.kind == "fp8" and weight.group >= 128 and (tile := block_fp8_tile(*shape)):
            x8, x_scales = normalise_to_fp8(x, norm)
            if self.suits_cublas and tokens > MAX_TILED_TOKENS and bias is None:
                return _apply_epilogue(cublas_product(x8, x_scales, weight, x.dtype), epilogue, residual)
            return block_fp8_matmul(x8, x_scales, weight, bias, out(), epilogue, tile)
        x = normalise(x, norm)
        if weight.kind != "dense" and (tile := packed_tile(*shape, x.element_size(), weight.kind)):
            return packed_matmul(x, weight, bias, out(), epilogue, tile)
        dense = weight.values if weight.kind == "dense" else unpack(weight, x)
        if tile := dense_tile(*shape, x.element_size()):
            return matmul(x, dense, bias, out(), epilogue, tile)
        if residual is None:
            return _apply_epilogue(functional.linear(x, dense, bias), epilogue, None)
        residual.addmm_(x, dense.T)
        return residual if bias is None else residual.add_(bias)


@dataclass(slots=True)
class FallbackMatrix(Matrix):
    """Quantised in groups that the kernels do not support, so torch dequantises it for every product."""

    weight: Packed

    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, epilogue: Epilogue, residual: Tensor | None = None
    ) -> Tensor:
        product = functional.linear(normalise(x, norm), self.weight.dequantise(x.dtype), bias)
        return _apply_epilogue(product, epilogue, residual)


@dataclass(slots=True)
class StackedMatrix(Matrix):
    """Parts with different layouts, such as q, k and v under GPTQ's act-order."""

    parts: list[Matrix]
    interleaved: bool
    """The parts are gate and up, whose outputs must be interleaved."""

    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, epilogue: Epilogue, residual: Tensor | None = None
    ) -> Tensor:
        x = normalise(x, norm)
        out = torch.cat([part.multiply(x, None, None, "store") for part in self.parts], dim=1)
        if self.interleaved:
            out = torch.stack(out.chunk(2, dim=1), dim=2).flatten(1)
        return _apply_epilogue(out if bias is None else out + bias, epilogue, residual)


def _apply_epilogue(product: Tensor, epilogue: Epilogue, residual: Tensor | None) -> Tensor:
    if residual is not None:
        return residual.add_(product)
    return gated_activation(product, epilogue) if epilogue in GATED else product
