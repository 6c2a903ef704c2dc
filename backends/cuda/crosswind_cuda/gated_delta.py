"""The gated delta net on the Triton kernels."""

from typing import Any, cast

from torch import Tensor

from crosswind.backend import GatedDeltaSpec, Layout, Setup
from crosswind.runtime import Layer, TorchAttention, TorchDevice
from crosswind_cuda.delta_segments import DeltaPlanner
from crosswind_cuda.kernels.chunked_delta import chunked_delta
from crosswind_cuda.kernels.gated_delta import DeltaTensors, convolve, gated_norm, recurrent_delta
from crosswind_cuda.kernels.rowwise import RowNorm, empty_padded
from crosswind_cuda.work_list import WorkList


class GatedDeltaAttention(TorchAttention):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        super().__init__(setup, device)
        self._spec = cast(GatedDeltaSpec, setup.spec.layer.mixer)
        # Tensor cores would round float32, so there even prompts go token by token.
        self.planner = DeltaPlanner(self._spec, chunked=setup.dtype != "float32")

    def plan(self, layout: Layout) -> WorkList:
        return self.planner.plan(layout).uploaded(self.device)

    def mix(self, qkvz: Tensor, gates: Tensor, norm: RowNorm, layer: Layer, layer_cache: Any, plan: WorkList) -> Tensor:
        """Everything between the layer's input projections and its output projection."""
        spec, tokens, (histories, states) = self._spec, len(qkvz), layer_cache
        mixed = qkvz.new_empty(tokens, spec.conv_channels)
        out = empty_padded(qkvz, tokens, spec.value_heads * spec.value_size)
        tensors = DeltaTensors(plan.words, mixed, gates, layer.decay_log, layer.decay_bias, states, out)
        convolve(tensors, plan.decode_programs + plan.prefill_programs, qkvz, layer.conv, histories, spec)
        if plan.prefill_programs:
            chunked_delta(tensors, plan.prefill_programs, spec)
        if plan.decode_programs:
            recurrent_delta(tensors, plan.decode_programs, spec)
        return gated_norm(out, qkvz[:, spec.conv_channels :], norm, spec)
