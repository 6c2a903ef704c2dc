"""Launches the kernels that take one token at a time. Tensors are float32, and may be views with any row stride."""

import functools

import torch
from torch import Tensor

from crosswind.backend import DecoderSpec
from crosswind.runtime import Norm
from crosswind_cpu.kernels import rowwise
from crosswind_cpu.thread_pool import ThreadPool


class RowwiseOps:
    """Each method returns the tensor that it writes."""

    def __init__(self, pool: ThreadPool, spec: DecoderSpec) -> None:
        self.pool, self.spec = pool, spec

    def norm(self, out: Tensor, x: Tensor, norm: Norm) -> Tensor:
        """On each stretch of a row that is as long as the weight, such as each head."""
        (tokens, row), width = x.shape, norm.weight.shape[0]
        eps = constant(norm.eps or self.spec.norm_eps)
        arguments = (out, out.stride(0), x, x.stride(0), row // width, width, norm.weight, eps)
        if self.spec.layer_norm:
            self.pool.launch(
                rowwise.layer_norm, tokens, *arguments, constant(0, width) if norm.bias is None else norm.bias
            )
        else:
            self.pool.launch(rowwise.rms_norm, tokens, *arguments)
        return out

    def apply_gate(self, out: Tensor, gate: Tensor, up: Tensor, activation: int) -> Tensor:
        """`out` is contiguous, and `activation` is one of those in `kernels.vectors`."""
        tokens, width = out.shape
        self.pool.launch(rowwise.apply_gate, tokens, out, width, gate, gate.stride(0), up, up.stride(0), activation)
        return out

    def rotate(self, heads: Tensor, table: Tensor, positions: Tensor) -> Tensor:
        """RoPE, on [tokens, heads, size]."""
        self.pool.launch(rowwise.rotate, heads.shape[0], heads, *heads.stride()[:2], *heads.shape[1:], table, positions)
        return heads

    def copy(self, out: Tensor, heads: Tensor) -> Tensor:
        """Both are [tokens, heads, size]."""
        self.pool.launch(rowwise.copy, out.shape[0], out, *out.stride()[:2], heads, *heads.stride()[:2], *out.shape[1:])
        return out

    def add(self, out: Tensor, x: Tensor) -> Tensor:
        """Both are contiguous."""
        self.pool.launch(rowwise.add, x.shape[0], out, x, x.shape[1])
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """`x` is contiguous."""
        self.pool.launch(rowwise.scale, x.shape[0], x, x.shape[1], constant(factor))
        return x


@functools.lru_cache(1024)
def constant(value: float, size: int = 1) -> Tensor:
    """Kernels take only integers and pointers, so a float is passed in a tensor. It is shared: never write to it."""
    return torch.full((size,), value, dtype=torch.float32, device="cpu")
