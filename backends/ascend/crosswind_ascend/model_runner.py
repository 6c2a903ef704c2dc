"""The native runner: Crosswind's decoder and sampler on torch_npu's fused ops."""

from torch import Tensor

from crosswind.backend import Attention, Batch, GatedDeltaSpec, LatentAttentionSpec, Setup
from crosswind.runtime import TorchDevice, TorchModelRunner
from crosswind_ascend.attention import AscendAttention
from crosswind_ascend.gated_delta import AscendDeltaRule
from crosswind_ascend.graphs.decode import DecodeGraphs
from crosswind_ascend.latent_attention import AscendLatentAttention
from crosswind_ascend.ops import AscendOps
from crosswind_ascend.sampler import AscendSampler


class AscendModelRunner(TorchModelRunner):
    attention_class = AscendAttention
    ops_class = AscendOps
    sampler_class = AscendSampler

    graphs: DecodeGraphs | None = None
    """The executor sets it, if this model can run in graphs."""

    def forward_tensor(self, batch: Batch[Tensor]) -> Tensor:
        hidden = self.graphs.hidden_states(batch) if self.graphs and self.can_replay(batch.layout) else None
        return super().forward_tensor(batch) if hidden is None else self.decoder.logits(hidden)

    def make_attention(self, setup: Setup, device: TorchDevice) -> Attention[Tensor]:
        match setup.spec.layer.mixer:
            case GatedDeltaSpec():
                return AscendDeltaRule(setup, device)
            case LatentAttentionSpec():
                return AscendLatentAttention(setup, device)
        return super().make_attention(setup, device)
