"""The decoder's ops as torch_npu's fused kernels."""

from typing import Any, cast

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Attention, Batch, GatedDeltaSpec, MoeSpec, Setup, logger
from crosswind.runtime import NO_NORM, Layer, Linear, Module, Norm, Ops, Packed
from crosswind_ascend import experts
from crosswind_ascend.gated_delta import AscendDeltaRule
from crosswind_ascend.quantised import FusedMatrix, Packer, Parts, in_pieces

ROPE_ALIGNMENT = 32
MAX_UNPACKED = 1 << 24
"""Values that a product dequantises at a time. Each piece costs launches, and must fit in the graphs' memory."""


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
        routing, dtype = self.spec.experts, getattr(torch, setup.dtype)
        self.can_capture = not routing or experts.passes_experts_self_check(routing, dtype, device)
        """Whether a decode step reads nothing back from the device. The reference for experts reads their routing."""
        self._packer = Packer(dtype, device)

    def pack(self, module: Module) -> Norm | Linear:
        if not isinstance(module.weight, Packed):
            return super().pack(module)
        if not (count := self.module_specs[module.name].experts):
            return self._packer.linear(module.weight, module.bias)
        # Without the grouped product, the reference runs each expert alone, and must be able to pick its rows.
        weight = self._packer.experts(module.weight, count) if self.can_capture else self._packer.plain(module.weight)
        return Linear(weight, module.bias)

    def product(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Parts):
            return torch.cat([self.product(x, part.weight, part.bias) for part in weight.linears], dim=1)
        if isinstance(weight, FusedMatrix):
            return weight(x) if len(x) else x.new_empty((0, weight.shape[0]))
        if isinstance(weight, Tensor):
            return super().product(x, weight, bias)
        pieces = in_pieces(weight, x.dtype, MAX_UNPACKED)
        outputs = [functional.linear(x, piece, None if bias is None else bias[rows]) for rows, piece in pieces]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def gated_delta(self, hidden: Tensor, layer: Layer, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        spec, rule = cast(GatedDeltaSpec, self.spec.layer.mixer), cast(AscendDeltaRule, self.attention)
        x = self.norm(hidden, layer.attention_norm)
        qkv, gate = self.linear(x, layer.qkv, batch.adapter_slots).float().tensor_split([spec.conv_channels], dim=1)
        beta_input, decay_input = self.linear(x, layer.delta_gates, batch.adapter_slots).float().chunk(2, dim=1)
        log_decay = -layer.decay_log.exp() * functional.softplus(decay_input + layer.decay_bias)
        output = rule.mix(qkv, log_decay, beta_input.sigmoid(), layer.conv, layer_cache, batch)
        gate = gate.sigmoid() if spec.sigmoid_gate else functional.silu(gate)
        return (self.norm(output, layer.delta_norm).flatten(1) * gate).to(x.dtype)

    def add_experts(self, residual: Tensor, hidden: Tensor, layer: Layer) -> Tensor:
        if not self.can_capture or not len(hidden):
            return super().add_experts(residual, hidden, layer)
        spec, x = cast(MoeSpec, self.spec.layer.mlp), self.norm(hidden, layer.mlp_norm)
        assert layer.router
        logits = self.linear(self.norm(hidden, layer.router_norm) if spec.branch_norms else x, layer.router)

        def mlp(rows: Tensor, groups: experts.Groups) -> Tensor:
            inner = self.activate(experts.grouped_linear(rows, layer.gate_up, groups))
            return experts.grouped_linear(inner, layer.down, groups)

        (weights, chosen), held = self.route(logits, layer), spec.held_experts
        if spec.local_experts:  # one of this rank's experts stands in for another rank's, with a weight of 0
            own = (chosen >= held.start) & (chosen < held.stop)
            weights, chosen = weights * own, (chosen - held.start) % len(held)
        return residual + experts.mix(x, weights, chosen, len(held), mlp)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if self.spec.layer_norm or norm is NO_NORM or not len(x):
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
