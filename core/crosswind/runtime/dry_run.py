"""An executor that answers start-up's questions about memory, but loads no weights and runs no step."""

from dataclasses import replace
from typing import Any

import torch

from crosswind.backend import Executor, LayerSpec, MoeSpec, Setup
from crosswind.errors import one_line
from crosswind.models.blocks import decoder_modules, in_stage
from crosswind.models.draft_head import head_modules
from crosswind.models.encoder.families import describe_encoder
from crosswind.runtime.executor import HEADROOM_BYTES, HOST_CACHE_BYTES, TorchExecutor
from crosswind.runtime.grouped_cache import make_cache
from crosswind.runtime.media_encoder import ENCODER_CACHE_BYTES
from crosswind.runtime.memory import free_and_total_bytes
from crosswind.sampler.parts import ROWS_PER_PART
from crosswind.weights.sizes import META, table_bytes

BYTES_PER_LOGIT = 12
"""An estimate that fits the cache of llama3-8b on an H100. It counts once for all of a step's rows of logits, and once
more for the rows that the sampler copies at a time."""


class DryRunExecutor(TorchExecutor):
    """Stands for all the ranks and stages of a model. Like `ShardedExecutor`, it gives the sizes of the largest."""

    def __init__(self, setup: Setup, real: Executor[Any], draft: "DryRunExecutor | None" = None) -> None:
        """`real` is the backend's own executor, not loaded. One that is not a `TorchExecutor` tells nothing yet."""
        is_torch = isinstance(real, TorchExecutor)
        super().__init__(setup, str(real.device.torch) if isinstance(real, TorchExecutor) else "cpu")
        self._cache_class = getattr(real, "cache_class", self.cache_class)
        self._draft = draft
        self.on_host = is_torch and self.device.is_host
        self.memory = free_and_total_bytes(self.device) if is_torch and not self.on_host else None
        """The accelerator's free and total bytes, if it tells them."""
        self.tower_bytes = 0
        self.stage_bytes: list[int] = []
        """The weights of one rank in each stage."""
        self._block_bytes = self._state_bytes = 0

    @property
    def weight_bytes(self) -> int:
        return max(self.stage_bytes)

    @property
    def bytes_per_block(self) -> int:
        return self._block_bytes

    @property
    def bytes_per_state(self) -> int:
        return self._state_bytes

    def load(self) -> None:
        if self.stage_bytes:  # `crosswind info` reports the weights before it runs start-up
            return
        stages = [replace(self.setup, stage=stage) for stage in range(self.setup.stages)]
        self.stage_bytes = [_weight_bytes(stage) for stage in stages]
        caches = [make_cache(stage, self.device, self._cache_class) for stage in stages]
        self._block_bytes = max(cache.bytes_per_block for cache in caches)
        self._state_bytes = max(cache.bytes_per_state for cache in caches)
        if head := self.setup.draft_head:
            own = self.setup.for_draft_head()
            self.stage_bytes[0] += table_bytes(head_modules(head, self.setup.spec.vocab_size, False), own)
            self._block_bytes += make_cache(own, self.device, self._cache_class).bytes_per_block

    def load_tower(self) -> int:
        from crosswind.models.vision.loading import load_vision_model  # transformers takes seconds to import

        dtype = torch.float32 if self.device.is_host else getattr(torch, self.setup.dtype)
        try:
            self.tower_bytes = _parameter_bytes(load_vision_model(_without_checkpoint(self.setup), META, dtype))
        except Exception as error:  # transformers raises all kinds
            raise ValueError(one_line(error)) from None
        return self.tower_bytes

    def unload_tower(self) -> None:
        self.tower_bytes = 0

    def cache_budget(self) -> int:
        """A real executor runs its largest step to measure what this one estimates."""
        if self.memory is None:
            return HOST_CACHE_BYTES
        free, total = self.memory
        usable = min(int(total * self.setup.config.gpu_memory_utilization), free)
        return max(usable - self.device_weight_bytes() - self.step_bytes(), 0)

    def device_weight_bytes(self) -> int:
        """The weights on the fullest device, with the tower and a draft model, and without the offloaded ones."""
        weights = max(self.stage_bytes[0] + self.tower_bytes, self.weight_bytes)
        weights -= min(int(self.setup.config.cpu_offload_gb * 2**30), self.weight_bytes)
        return weights + (self._draft.weight_bytes if self._draft else 0)

    def step_bytes(self) -> int:
        """What an accelerator needs besides the weights and the cache."""
        setup = self.setup
        rows = 0 if setup.pooling else setup.max_logit_rows
        logits = BYTES_PER_LOGIT * (rows + min(rows, ROWS_PER_PART)) * setup.spec.vocab_size
        width = max(map(_mlp_width, set(setup.spec.layers)), default=setup.spec.intermediate_size)
        activations = 3 * setup.max_num_batched_tokens * width * getattr(torch, setup.dtype).itemsize
        history = setup.max_num_seqs * setup.max_model_len * 4
        return HEADROOM_BYTES + logits + activations + history + (ENCODER_CACHE_BYTES if self.tower_bytes else 0)

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        pass

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        pass


def _weight_bytes(setup: Setup) -> int:
    if setup.architecture == "encoder":
        return table_bytes(describe_encoder(setup.model_config).modules(), setup)
    if setup.architecture == "transformers":
        from crosswind.models.fallback.loading import load_model  # transformers takes seconds to import

        return _parameter_bytes(load_model(_without_checkpoint(setup), META))
    return table_bytes((module for module in decoder_modules(setup.whole) if in_stage(module, setup)), setup)


def _without_checkpoint(setup: Setup) -> Setup:
    return replace(setup, config=replace(setup.config, load_format="dummy"))


def _parameter_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _mlp_width(layer: LayerSpec) -> int:
    """How many of the MLP's units one token uses."""
    mlp = layer.mlp
    return mlp.expert.size * mlp.routing.per_token if isinstance(mlp, MoeSpec) else mlp.size
