"""The decoder's narrow ops as torch_npu's fused kernels."""

import torch
import torch_npu
from torch import Tensor

from crosswind.backend import Attention, Setup, logger
from crosswind.runtime import Norm, Ops

ROPE_ALIGNMENT = 32


class AscendOps(Ops):
    """A step that wants no logits ends with no rows, and the kernels refuse an empty tensor."""

    def __init__(self, setup: Setup, device: torch.device, attention: Attention[Tensor]) -> None:
        super().__init__(setup, device, attention)
        self._rope_size = self.rope_table.shape[1]
        self._fused_rope = self._rope_size % ROPE_ALIGNMENT == 0
        if self._fused_rope:
            self.rope_table = self.rope_table.to(getattr(torch, setup.dtype))
        elif len(self.rope_table):  # a recurrent layer has no RoPE
            logger.warning("The NPU's fused RoPE takes no head size of %d. Using plain PyTorch.", self._rope_size)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if self.spec.layer_norm or not len(x):
            return super().norm(x, norm)
        # The op takes one dtype, and with `norm_offset` the weight is float32.
        return torch_npu.npu_rms_norm(
            x.to(norm.weight.dtype).contiguous(), norm.weight, norm.eps or self.spec.norm_eps
        )[0].to(x.dtype)

    def rotate(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if not self._fused_rope:
            return super().rotate(query, key, positions)
        flat_query, flat_key = torch_npu.npu_mrope(
            positions,
            query.flatten(1).contiguous(),
            key.flatten(1).contiguous(),
            self.rope_table,
            self._rope_size,
            mrope_section=[0, 0, 0],  # text alone
            rotary_mode="half",
        )
        return flat_query.view(query.shape), flat_key.view(key.shape)

    def activate(self, gate_up: Tensor) -> Tensor:
        if self.spec.activation != "gated_silu" or not len(gate_up):
            return super().activate(gate_up)
        return torch_npu.npu_swiglu(gate_up)
