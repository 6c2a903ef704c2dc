"""A linear layer's weight on the GPU, and for each number of tokens the kernels that multiply by it fastest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.runtime import Packed
from crosswind_cuda.kernels.codes import Codes
from crosswind_cuda.kernels.matmul import matmul
from crosswind_cuda.kernels.matvec import matvec
from crosswind_cuda.kernels.packed_matmul import packed_matmul, unpack
from crosswind_cuda.kernels.packed_matvec import packed_matvec
from crosswind_cuda.kernels.rowwise import RowNorm, new_rows, normalise, normalise_to_fp8, silu_multiply
from crosswind_cuda.tiles import Ending, dense_tile, fp8_tile, matvec_tile, packed_matvec_tile, packed_tile


class Matrix(ABC):
    @property
    def is_dense(self) -> bool:
        return False

    @abstractmethod
    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, ending: Ending, residual: Tensor | None = None
    ) -> Tensor:
        """`norm(x) @ self.T + bias`, and then the ending. "add" adds to `residual` in place."""


@dataclass(slots=True)
class KernelMatrix(Matrix):
    codes: Codes
    input_order: Tensor | None = None

    @property
    def is_dense(self) -> bool:
        return self.codes.kind == "dense"

    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, ending: Ending, residual: Tensor | None = None
    ) -> Tensor:
        codes, tokens = self.codes, x.shape[0]
        if self.input_order is not None:
            x, norm = normalise(x, norm).index_select(1, self.input_order), None
        elif norm and norm.bias is not None:
            x, norm = normalise(x, norm), None
        shape = (tokens, codes.outputs, codes.inputs, ending)

        def out() -> Tensor:
            return new_rows(x, tokens, codes.outputs // (1 + (ending == "gate"))) if residual is None else residual

        if not tokens:
            return out()
        if tokens == 1 and codes.kind == "dense":
            return matvec(x, norm, codes.values, bias, out(), ending, matvec_tile(codes.inputs, ending))
        if tokens == 1 and codes.kind != "table":
            runs = packed_matvec_tile(codes.inputs, codes.kind == "int4")
            return packed_matvec(x, norm, codes, bias, out(), ending, runs)
        if codes.kind == "fp8" and not codes.group and (tile := fp8_tile(*shape)):
            (x8, x_scales), weight = normalise_to_fp8(x, norm), codes.values.view(torch.float8_e4m3fn)
            return matmul(x8, weight, bias, out(), ending, tile, (x_scales, codes.scales))
        x = normalise(x, norm)
        if codes.kind != "dense" and (tile := packed_tile(*shape, x.element_size())):
            return packed_matmul(x, codes, bias, out(), ending, tile)
        weight = codes.values if codes.kind == "dense" else unpack(codes, x)
        if tile := dense_tile(*shape, x.element_size()):
            return matmul(x, weight, bias, out(), ending, tile)
        if residual is None:
            return _end(functional.linear(x, weight, bias), ending, None)
        residual.addmm_(x, weight.T)
        return residual if bias is None else residual.add_(bias)


@dataclass(slots=True)
class OddMatrix(Matrix):
    """Packed in groups that the kernels do not take, and so dequantised by torch for every product."""

    weight: Packed

    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, ending: Ending, residual: Tensor | None = None
    ) -> Tensor:
        return _end(functional.linear(normalise(x, norm), self.weight.dequantise(x.dtype), bias), ending, residual)


@dataclass(slots=True)
class StackedMatrix(Matrix):
    """Parts that are packed in different ways, as act-order leaves q, k and v."""

    parts: list[Matrix]
    alternates: bool
    """They are a gate and an up, whose outputs must alternate."""

    def multiply(
        self, x: Tensor, norm: RowNorm | None, bias: Tensor | None, ending: Ending, residual: Tensor | None = None
    ) -> Tensor:
        x = normalise(x, norm)
        out = torch.cat([part.multiply(x, None, None, "store") for part in self.parts], dim=1)
        if self.alternates:
            out = torch.stack(out.chunk(2, dim=1), dim=2).flatten(1)
        return _end(out if bias is None else out + bias, ending, residual)


def _end(product: Tensor, ending: Ending, residual: Tensor | None) -> Tensor:
    if residual is not None:
        return residual.add_(product)
    return silu_multiply(product) if ending == "gate" else product
