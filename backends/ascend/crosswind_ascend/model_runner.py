"""The native runner: Crosswind's decoder and sampler on torch_npu's fused ops, run eagerly."""

from torch import Tensor

from crosswind.backend import Attention, GatedDeltaSpec, Setup
from crosswind.runtime import TorchAttention, TorchDevice, TorchModelRunner
from crosswind_ascend.attention import AscendAttention
from crosswind_ascend.ops import AscendOps
from crosswind_ascend.sampler import AscendSampler


class AscendModelRunner(TorchModelRunner):
    attention_class = AscendAttention
    ops_class = AscendOps
    sampler_class = AscendSampler

    def make_attention(self, setup: Setup, device: TorchDevice) -> Attention[Tensor]:
        is_recurrent = isinstance(setup.spec.layer.mixer, GatedDeltaSpec)
        return TorchAttention(setup, device) if is_recurrent else super().make_attention(setup, device)
