"""The decoder's ops on the Triton kernels."""

from typing import Any, cast

from torch import Tensor

from crosswind.backend import Batch
from crosswind.runtime import Layer, Linear, Module, Norm, Ops
from crosswind_cuda.kernels.adapters import add_adapters
from crosswind_cuda.kernels.experts import choose_experts, route
from crosswind_cuda.kernels.matvec import matvec
from crosswind_cuda.kernels.rope import rotate_and_write
from crosswind_cuda.kernels.rowwise import RowNorm, add_norm, gather_rows, normalise, soft_cap, sum_parts
from crosswind_cuda.matrices import Matrix
from crosswind_cuda.packing import interleaved_order, pack_experts, pack_matrix
from crosswind_cuda.tiles import GATED, Epilogue


class CudaOps(Ops):
    """Its `Linear`s hold a `Matrix`, or a layer's experts."""

    def pack(self, module: Module) -> Norm | Linear:
        packed, gated = super().pack(module), self.module_specs[module.name].gated
        if isinstance(packed, Norm):
            return packed
        if self.spec.experts and self.module_specs[module.name].experts:
            if module.bias is not None or self.spec.activation not in GATED:
                raise ValueError("The cuda backend cannot run experts that have biases or no gate. Use device='cpu'.")
            return Linear(pack_experts(module.weight, gated, self.spec.experts), None)
        bias = module.bias[interleaved_order(len(module.bias))] if gated and module.bias is not None else module.bias
        return Linear(pack_matrix(module.weight, gated), bias)

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        return gather_rows(embedding.weight.weight.values, input_ids)

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        spec = self.spec
        qkv = self._apply(hidden, layer.attention_norm, layer.qkv, batch.adapter_slots, "store")
        rotate_and_write(qkv, layer, layer_cache, batch, self.rope_table, spec)
        query = qkv.as_strided((qkv.shape[0], spec.num_heads, spec.head_size), (qkv.shape[1], spec.head_size, 1))
        return self.attention.attend(query, layer_cache, batch).flatten(1)

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        return self._apply(x, None, linear, adapter_slots, "add", hidden)

    def project(self, x: Tensor, linear: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        return self._apply(x, None, linear, adapter_slots, "store")

    def add_norm(self, hidden: Tensor, x: Tensor, norm: Norm) -> Tensor:
        return add_norm(hidden, x, RowNorm(norm.weight, norm.bias, self.spec.norm_eps))

    def mlp_input(self, hidden: Tensor, norm: Norm, gate_up: Linear, adapter_slots: Tensor | None = None) -> Tensor:
        if self.spec.activation == "gelu":
            return self.activate(self._apply(hidden, norm, gate_up, adapter_slots, "store"))
        return self._apply(hidden, norm, gate_up, adapter_slots, cast(Epilogue, self.spec.activation))

    def add_experts(self, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        assert self.spec.experts and layer.router
        experts, activation = self.spec.experts, cast(Epilogue, self.spec.activation)
        norm = self._row_norm(layer.mlp_norm)
        gate_up, down, tokens = layer.gate_up.weight, layer.down.weight, hidden.shape[0]
        if tokens == 1 and gate_up.has_matvec and down.has_matvec and not self.spec.layer_norm:
            choices = choose_experts(self._apply(hidden, layer.mlp_norm, layer.router, None, "store"), experts)
            inner = hidden.new_empty(experts.per_token, self.spec.intermediate_size)
            matvec(hidden, norm, gate_up.weight, None, inner, activation, choices)
            matvec(inner, None, down.weight, None, residual, "add", choices)
        elif tokens:
            x = normalise(hidden, norm)
            routing = route(self._apply(x, None, layer.router, None, "store"), experts)
            inner = gate_up.multiply(x, routing, activation)
            sum_parts(residual, down.multiply(inner, routing, "store").unflatten(0, (-1, tokens)), "add")
        return residual

    def head(self, hidden: Tensor, norm: Norm, head: Linear) -> Tensor:
        return self._apply(hidden, norm, head, None, "store")

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return soft_cap(logits, cap)

    def _row_norm(self, norm: Norm | None) -> RowNorm | None:
        return None if norm is None else RowNorm(norm.weight, norm.bias, self.spec.norm_eps)

    def _apply(
        self,
        x: Tensor,
        norm: Norm | None,
        linear: Linear,
        adapter_slots: Tensor | None,
        epilogue: Epilogue,
        residual: Tensor | None = None,
    ) -> Tensor:
        matrix: Matrix = linear.weight
        row_norm = self._row_norm(norm)
        if adapter_slots is None or linear.adapters is None:
            return matrix.multiply(x, row_norm, linear.bias, epilogue, residual)
        x, gated = normalise(x, row_norm), epilogue in GATED
        base = matrix.multiply(x, None, linear.bias, "store" if gated else epilogue, residual)
        return add_adapters(base, x, linear.adapters, adapter_slots, epilogue)
