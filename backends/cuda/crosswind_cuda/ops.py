"""The decoder's wide ops, each as the fewest kernels that are fast for the number of tokens."""

from typing import Any

import torch
from torch import Tensor

from crosswind.backend import Batch
from crosswind.runtime import Layer, Linear, Module, Ops
from crosswind_cuda.kernels.matmul import matmul
from crosswind_cuda.kernels.matvec import matvec
from crosswind_cuda.kernels.rope import rotate_and_write
from crosswind_cuda.kernels.rowwise import gather_rows, new_rows, rms_norm, silu_multiply
from crosswind_cuda.tiles import Ending, MatvecTile, linear_tile


class CudaOps(Ops):
    def pack(self, module: Module) -> Tensor | Linear:
        if module.name != "gate_up":
            return super().pack(module)
        return Linear(_alternate(module.weight), None if module.bias is None else _alternate(module.bias))

    def embed(self, input_ids: Tensor, embedding: Linear) -> Tensor:
        return gather_rows(embedding.weight, input_ids)

    def attend(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        spec = self.spec
        qkv = self._project(hidden, layer.attention_norm, layer.qkv, "store")
        rotate_and_write(qkv, layer, layer_cache, batch, self.rope_table, spec)
        query = qkv.as_strided((qkv.shape[0], spec.num_heads, spec.head_size), (qkv.shape[1], spec.head_size, 1))
        return self.attention.attend(query, layer_cache, batch).flatten(1)

    def add_linear(self, hidden: Tensor, x: Tensor, linear: Linear) -> Tensor:
        tile = linear_tile(x.shape[0], *linear.weight.shape, "add", x.element_size())
        if isinstance(tile, MatvecTile):
            matvec(x, None, 0.0, linear, hidden, "add", tile)
        elif tile:
            matmul(x, linear, hidden, "add", tile)
        else:
            hidden.addmm_(x, linear.weight.T)
            if linear.bias is not None:
                hidden += linear.bias
        return hidden

    def gated(self, hidden: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        return self._project(hidden, norm, gate_up, "gate")

    def head(self, hidden: Tensor, norm: Tensor, head: Linear) -> Tensor:
        return self._project(hidden, norm, head, "store")

    def _project(self, hidden: Tensor, norm: Tensor, linear: Linear, ending: Ending) -> Tensor:
        """A norm and a linear layer."""
        tokens, eps = hidden.shape[0], self.spec.norm_eps
        tile = linear_tile(tokens, *linear.weight.shape, ending, hidden.element_size())
        if not tile:
            out = self.linear(rms_norm(hidden, norm, eps), linear)
            return silu_multiply(out) if ending == "gate" else out
        out = new_rows(hidden, tokens, linear.weight.shape[0] // (2 if ending == "gate" else 1))
        if isinstance(tile, MatvecTile):
            matvec(hidden, norm, eps, linear, out, ending, tile)
        else:
            matmul(rms_norm(hidden, norm, eps), linear, out, ending, tile)
        return out


def _alternate(halves: Tensor) -> Tensor:
    """Each row of the gate beside its row of up, so that any tile of outputs holds whole pairs."""
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)
