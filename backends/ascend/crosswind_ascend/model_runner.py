"""The native runner: Crosswind's decoder and sampler on torch_npu's fused ops, run eagerly."""

from crosswind.runtime import TorchModelRunner
from crosswind_ascend.attention import AscendAttention
from crosswind_ascend.ops import AscendOps
from crosswind_ascend.sampler import AscendSampler


class AscendModelRunner(TorchModelRunner):
    attention_class = AscendAttention
    ops_class = AscendOps
    sampler_class = AscendSampler
