"""Holds the model and the sampler, and runs them through `forward_tensor` and `sample`."""

from typing import ClassVar

from torch import Tensor

from crosswind.backend import Adapter, Attention, Batch, Layout, ModelRunner, Sampled, Sampling, Setup
from crosswind.models.decoder import Decoder
from crosswind.models.decoder_loading import build_decoder
from crosswind.models.draft_head import HeadModel
from crosswind.models.encoder.model import Encoder
from crosswind.models.ops import Ops
from crosswind.models.pooling import Embedder
from crosswind.models.types import Forward
from crosswind.runtime.adapter_store import AdapterStore
from crosswind.runtime.attention import TorchAttention
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.media_encoder import MediaEncoder
from crosswind.runtime.pipeline_stage import PipelineStage
from crosswind.sampler.sampler import Sampler


class TorchModelRunner(ModelRunner[Tensor]):
    attention_class: ClassVar[type[TorchAttention]] = TorchAttention
    ops_class: ClassVar[type[Ops]] = Ops
    sampler_class: ClassVar[type[Sampler]] = Sampler

    decoder: Decoder
    """Only if `Setup.architecture` is "decoder"."""
    adapters: AdapterStore | None = None
    stage: PipelineStage | None = None
    draft_head: HeadModel | None = None
    media: MediaEncoder | None = None

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self.attention = self.make_attention(setup, device)
        self.sampler = self.sampler_class(device.upload)
        self.load(setup, device, self.make_ops(setup, device, self.attention))

    def make_attention(self, setup: Setup, device: TorchDevice) -> Attention[Tensor]:
        """Called once for each distinct mixer, which is `setup.spec.layer.mixer`. A recurrent one uses only `plan`."""
        return self.attention_class(setup, device)

    def make_ops(self, setup: Setup, device: TorchDevice, attention: Attention[Tensor]) -> Ops:
        """Called once for each distinct layer, which is `setup.spec.layer`."""
        return self.ops_class(setup, device.torch, attention)

    def load(self, setup: Setup, device: TorchDevice, ops: Ops) -> None:
        """Make the model. `ops` are those of the first layer, and only the decoder uses them."""
        forward: Forward
        if setup.architecture == "encoder":
            encoder = Encoder(setup, device.torch, device.upload)
            forward, self.weight_bytes = encoder.states, encoder.weight_bytes
            self.reads_token_types = True
        elif setup.architecture == "transformers":
            from crosswind.models.fallback.model import TransformersModel  # transformers takes seconds to import

            model = TransformersModel(setup, device.torch, lambda each: self.make_attention(each, device))
            self._transformers_model, self.attention = model.module, model.attentions[0]
            forward, self.weight_bytes = model.states if setup.pooling else model.logits, model.weight_bytes
        else:
            self._load_decoder(setup, device, ops)
            forward = self._states if setup.pooling else self._logits
        if setup.pooling:
            forward = Embedder(forward, setup.pooling, device.torch, device.upload)
        if setup.stages > 1:
            self.stage = PipelineStage(setup, ops)
            forward = self.stage.wrap(lambda batch: self._prepare(batch).hidden_states(batch), forward)
        self._forward = forward

    def forward_tensor(self, batch: Batch[Tensor]) -> Tensor:
        return self._forward(batch)

    def sample(self, logits: Tensor, sampling: Sampling[Tensor]) -> Sampled[Tensor]:
        return self.sampler.sample(logits, sampling)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        if self.adapters is None:
            raise ValueError("The engine was started without enable_lora.")
        self.adapters.load(slot, adapter)

    def can_replay(self, layout: Layout) -> bool:
        """False if only `forward_tensor` computes this step correctly, and a graph of the decoder's calls would not."""
        return not (layout.media or (self.adapters and self.adapters.changes_vocabulary(layout)))

    def embed_media(self, batch: Batch[Tensor]) -> None:
        """Called before the decoder, in a step that has media. The vision tower runs here."""
        assert self.media
        batch.media = self.media.inputs(batch.layout.media)
        if (positions := batch.layout.mrope_positions) is not None:
            tables = {layer.ops_index: self.decoder.ops_of(layer).rope_table for layer in self.decoder.layers}
            self.media.write_mrope_rows(tables.values(), positions)

    def _load_decoder(self, setup: Setup, device: TorchDevice, ops: Ops) -> None:
        if setup.draft_head:  # first, so that a fault in it shows before the model's long load
            own = setup.for_draft_head()
            self.draft_head = HeadModel(setup, self.make_ops(own, device, self.make_attention(own, device)))
        self.decoder = build_decoder(
            setup,
            ops,
            lambda each: self.make_attention(each, device),
            lambda each, attention: self.make_ops(each, device, attention),
        )
        if setup.whole.given_layers:  # the first cache group need not be the first layer's
            self.attention = self.decoder.attentions[0]
        self.media = MediaEncoder(setup, device, ops)
        if setup.config.enable_lora:
            self.adapters = AdapterStore(setup, device, self.decoder, ops)
        self.weight_bytes = self.decoder.weight_bytes
        if self.draft_head:
            self.draft_head.attach(self.decoder)
            self.weight_bytes += self.draft_head.decoder.weight_bytes

    def _logits(self, batch: Batch[Tensor]) -> Tensor:
        decoder = self._prepare(batch)
        return decoder.logits(decoder.hidden_states(batch))

    def _states(self, batch: Batch[Tensor]) -> Tensor:
        decoder = self._prepare(batch)
        states = decoder.ops.norm(decoder.hidden_states(batch), decoder.final_norm)
        decoder.ops.flush()
        return states.clone()  # the ops may reuse its memory

    def _prepare(self, batch: Batch[Tensor]) -> Decoder:
        """Embeds the batch's media and plans its attention. Returns the decoder to run it on."""
        if batch.layout.media:
            self.embed_media(batch)
        if batch.plan is None:
            batch.plan = self.attention.plan(batch.layout)
        if self.adapters and self.adapters.changes_vocabulary(batch.layout):
            return self.adapters.decoder_for(batch.layout)
        return self.decoder
