"""The model and the sampler behind MindIE's two calls."""

from typing import ClassVar

from torch import Tensor

from crosswind.backend import Attention, Batch, ModelRunner, Sampled, Sampling, Setup
from crosswind.models.decoder import Decoder
from crosswind.models.ops import Ops
from crosswind.models.sharded import shard
from crosswind.runtime.attention import TorchAttention
from crosswind.runtime.device import TorchDevice
from crosswind.sampler.sampler import Sampler
from crosswind.weights.loader import load_modules


class TorchModelRunner(ModelRunner[Tensor]):
    attention_class: ClassVar[type[TorchAttention]] = TorchAttention
    ops_class: ClassVar[type[Ops]] = Ops
    sampler_class: ClassVar[type[Sampler]] = Sampler

    decoder: Decoder
    """Only if `Setup.architecture` is "decoder"."""

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self.attention: Attention[Tensor] = self.attention_class(setup, device)
        self.sampler = self.sampler_class(device.upload)
        self.load(setup, device, self.ops_class(setup, device.torch, self.attention))

    def load(self, setup: Setup, device: TorchDevice, ops: Ops) -> None:
        """Make the model, on `ops` and `self.attention`."""
        self.decoder = Decoder(shard(ops, setup), load_modules(setup, device.torch))
        self.weight_bytes = self.decoder.weight_bytes

    def forward_tensor(self, batch: Batch[Tensor]) -> Tensor:
        if batch.plan is None:
            batch.plan = self.attention.plan(batch.layout)
        return self.decoder.logits(self.decoder.hidden_states(batch))

    def sample(self, logits: Tensor, sampling: Sampling[Tensor]) -> Sampled[Tensor]:
        return self.sampler.sample(logits, sampling)
