"""What an executor is told before it starts."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from crosswind.backend.blocks import LayerSpec, MoeSpec
from crosswind.backend.cache_groups import CacheGroup, cache_groups
from crosswind.backend.draft_head import DraftHead
from crosswind.backend.family import Storage
from crosswind.backend.formats import WeightFormat
from crosswind.backend.media import Vision
from crosswind.backend.model import DecoderSpec
from crosswind.backend.pooling import Pooling
from crosswind.backend.spec_fields import own_experts, shard
from crosswind.config import EngineConfig

Architecture = Literal["decoder", "encoder", "transformers"]


@dataclass(frozen=True)
class Setup:
    """Everything that an executor needs in order to start, with each default decided."""

    config: EngineConfig
    options: Any
    """An instance of the backend's `options`."""
    folder: Path
    """The checkpoint, on this machine."""
    whole: DecoderSpec
    """The whole model, before sharding. If the architecture is not "decoder", only its sizes are meaningful."""
    storage: Storage
    dtype: str
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int
    """No step asks for more rows of logits, so scoring a long prompt takes no more memory than decoding."""
    model_config: Mapping[str, Any] = field(default_factory=dict)
    """`config.json`, after the user's overrides."""
    architecture: Architecture = "decoder"
    """Crosswind's decoder, a BERT-style encoder, or transformers' own modules. Only the first uses the wide ops."""
    windows: tuple[int | None, ...] = ()
    """For "transformers", each layer's sliding window. Every size gets an `Attention` with that `spec.window`."""
    weight_format: WeightFormat | None = None
    """How the linear layers are quantised, if they are."""
    pooling: Pooling | None = None
    """Given if the engine embeds, and so never generates."""
    rank: int = 0
    ranks: int = 1
    """The number of devices that share each layer."""
    device_index: int = 0
    """Which of the visible devices this rank opens."""
    _: KW_ONLY
    split_cache: bool = False
    """Each paged group has its own block table, and blocks behind its window are freed. If not, all share one table."""
    nodes: int = 1
    """The number of machines that the ranks run on."""
    stage: int = 0
    stages: int = 1
    """The length of the pipeline. Each stage has `ranks` devices, and holds the layers in `layer_range`."""
    vision: Vision | None = None
    """Given if the executor will be asked to load the model's vision tower."""
    draft_head: DraftHead | None = None
    """Given if steps may have `head_rows` and `head_draft_counts`."""
    quantisation: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's settings, or ModelSlim's description. A backend with `own_family` gets no `weight_format`."""

    @property
    def world_size(self) -> int:
        """The number of devices that share the model."""
        return self.stages * self.ranks

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @cached_property
    def layer_range(self) -> range:
        """If the stages do not divide the layers, those just before the last get one more: the last has the head."""
        size, extra = divmod(self.whole.num_layers, self.stages)
        sizes = [size] * (self.stages - 1 - extra) + [size + 1] * extra + [size]
        return range(sum(sizes[: self.stage]), sum(sizes[: self.stage + 1]))

    @cached_property
    def spec(self) -> DecoderSpec:
        """This rank's part of every layer. The vocabulary stays whole, and too few KV heads are repeated."""
        return self.whole.with_layers(map(self._shard, self.whole.layers))

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """A model whose layers are all alike has one. They are the same on every rank."""
        return cache_groups(self.spec, self.split_cache)

    def for_layer(self, layer: LayerSpec) -> "Setup":
        """The setup of a model whose layers all equal `layer`. That layer's `Ops` and `Attention` are made from it."""
        return replace(self, whole=self.whole.with_layers([layer] * self.whole.num_layers))

    def for_draft_head(self) -> "Setup":
        """The setup of a model that consists of the draft head's layer."""
        head = self.draft_head
        assert head
        stored: dict[str, Any] = {
            name: getattr(head, name) for name in ("config", "folder", "storage", "weight_format")
        }
        return replace(self, whole=head.spec, split_cache=False, vision=None, draft_head=None, **stored)

    def _shard(self, layer: LayerSpec) -> LayerSpec:
        part = shard(layer, self.ranks)
        if isinstance(moe := layer.mlp, MoeSpec) and moe.local_experts:
            own = own_experts(moe.routing.count, self.rank, self.ranks)
            return replace(part, mlp=replace(shard(moe, self.ranks), expert=moe.expert, local_experts=own))
        return part
