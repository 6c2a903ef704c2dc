"""Runs steps on the Triton kernels: small ones as graph replays, large ones kernel by kernel."""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import (
    Adapter,
    AttentionSpec,
    Future,
    GatedDeltaSpec,
    Ints,
    LatentAttentionSpec,
    Layout,
    Sampling,
    Setup,
    logger,
)
from crosswind.runtime import Decoder, Layer, TorchAttention, TorchCacheEngine, TorchDevice, TorchModelRunner
from crosswind_cuda import ON_REFERENCE_OPS, gpu
from crosswind_cuda.attention import CudaAttention, CudaCacheEngine
from crosswind_cuda.experts import FallbackExperts
from crosswind_cuda.gated_delta import GatedDeltaAttention
from crosswind_cuda.graph_memory import graph_bytes
from crosswind_cuda.graphs import capture
from crosswind_cuda.head_graphs import CudaHeadRunner
from crosswind_cuda.kernel_cache import ensure_writable_cache
from crosswind_cuda.kernels import launch
from crosswind_cuda.kernels.rowwise import gather_rows
from crosswind_cuda.kernels.sampling import RECORD_WORDS, draw
from crosswind_cuda.latent_attention import LatentAttention
from crosswind_cuda.ops import CudaOps
from crosswind_cuda.reference_executor import ReferenceCudaExecutor
from crosswind_cuda.sampler import CudaSampler
from crosswind_cuda.self_check import why_kernels_fail
from crosswind_cuda.sparse_attention import SparseGroupedAttention, SparseLatentAttention
from crosswind_cuda.static_forward import GraphModel, StaticForward
from crosswind_cuda.static_sampler import SamplerKey, StaticSampler, read_outputs
from crosswind_cuda.transformers_graphs import TransformersAsDecoder, find_waits, graph_setup

Graphs = dict[Hashable, Callable[[], None]]


class CudaModelRunner(TorchModelRunner):
    ops_class = CudaOps
    sampler_class = CudaSampler

    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self.attention_by_window: dict[int | None, Any] = {}  # for transformers' modules, which have no cache groups
        super().__init__(setup, device)

    def make_attention(self, setup: Setup, device: TorchDevice) -> TorchAttention:
        classes: dict[type, type[TorchAttention]] = {
            GatedDeltaSpec: GatedDeltaAttention,
            LatentAttentionSpec: LatentAttention,
        }
        if setup.spec.layer.mixer.indexer:
            classes = {AttentionSpec: SparseGroupedAttention, LatentAttentionSpec: SparseLatentAttention}
        attention = classes.get(type(setup.spec.layer.mixer), CudaAttention)(setup, device)
        self.attention_by_window[setup.spec.window] = attention
        return attention


class CudaExecutor(ReferenceCudaExecutor):
    runner_class = CudaModelRunner
    cache_class = CudaCacheEngine
    head_runner_class = CudaHeadRunner

    runner: CudaModelRunner
    head_runner: CudaHeadRunner | None

    def __init__(self, setup: Setup, device: str = "cuda") -> None:
        super().__init__(setup, device)
        self._uses_graphs = False
        self._replayed_rows = 0  # between `forward` and `finish`: the padded rows of logits, or 0 without a graph
        self._graphs: Graphs = {}

    def load(self) -> None:
        ensure_writable_cache()
        if fault := self._why_kernels_fail():
            logger.warning(ON_REFERENCE_OPS, fault)
            vars(self).update(runner_class=TorchModelRunner, cache_class=TorchCacheEngine)
            super().load()
            return
        super().load()
        # Encoders, and experts that the kernel does not support, have steps that depend on host data.
        wants_graphs = not (self.setup.config.enforce_eager or self.setup.pooling)
        if self.setup.architecture == "decoder" and not _has_fallback_experts(self.runner.decoder):
            self._make_buffers(self.setup, self.runner.decoder, self.runner.decoder.attentions)
            if self.head_runner and not _has_fallback_experts(self.head_runner.model.decoder):
                self.head_runner.make_buffers(lambda: self._graphs, self.setup.config.max_drafts)
            launch.load(self.compile())
            self._uses_graphs = wants_graphs
        elif self.setup.architecture == "transformers" and wants_graphs:
            self._uses_graphs = self._try_transformers_modules()

    def compile(self) -> list[Any]:
        """Every kernel that any step can launch, so that no request ever waits for the compiler."""
        decoder = copy.copy(self.runner.decoder)
        if self.setup.ranks == 1:  # collectives do run here, so several ranks must all keep every layer
            decoder.layers = list({_signature(layer): layer for layer in decoder.layers}.values())
        kv_cache = [self.cache.kv_cache[self.setup.layer_range.index(layer.number)] for layer in decoder.layers]
        self._forward.clear()
        if self.head_runner and self.head_runner.forward:
            self.head_runner.forward.clear()
        with launch.compile_only() as kernels:
            for function in self._graph_functions(decoder, kv_cache).values():
                function()
            # What only a step outside a graph has: int64 token ids, and float32 logits whose logprobs nobody reads.
            words, spec = self.history.new_zeros(RECORD_WORDS), self.setup.spec
            for width in {spec.hidden_size, spec.num_layers * spec.layer_input_size} - {0}:
                gather_rows(self._forward.hidden.new_empty(1, width), words.long())
            for masks in (None, words):
                draw(words.new_empty((1, spec.vocab_size), dtype=torch.float32), words, words, words, masks)
            for layer, layer_cache in zip(decoder.layers, kv_cache, strict=True):
                if isinstance(attention := decoder.ops_of(layer).attention, LatentAttention):
                    attention.compile_expanded(layer.kv_up.weight, layer_cache[0])
        return kernels

    def cache_budget(self) -> int:
        # Room for fragmentation. Smaller steps may split the memory that held the largest step's 16-bit logits, and
        # the allocator then needs new memory for them.
        fragment = self.setup.max_logit_rows * self.setup.spec.vocab_size * 2
        graphs = graph_bytes(self.setup, self._model, self._forward, self._sampler) if self._uses_graphs else 0
        return super().cache_budget() - fragment - graphs

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self._graphs = {}
        super().allocate(num_blocks, num_host_blocks)
        self._capture()

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        self._graphs = {}  # `allocate` follows, and records them again
        super().allocate_states(num_slots, num_host_slots)

    def sleep(self, drop_weights: bool) -> None:
        self.check()  # no replay may still be running
        self._graphs = {}  # `allocate` records them again
        super().sleep(drop_weights)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        slots = self.runner.adapters
        if not (self._graphs and slots and adapter.rank > slots.lora_rank):
            super().load_adapter(slot, adapter)
            return
        torch.cuda.synchronize()
        self._graphs = {}  # they point into slots that are about to be replaced
        try:
            super().load_adapter(slot, adapter)
        finally:
            self._capture_again(adapter)

    def forward(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> Tensor:
        """A replay returns hidden states, because the LM head is part of the sampler's graph."""
        self._replayed_rows = 0
        if not self._replays(layout):
            return super().forward(token_rows, layout, sampling)
        key, self._replayed_rows = self._forward.upload(token_rows, layout, sampling)
        stage, received, to_send = self.runner.stage, self._forward.received, self._forward.to_send
        if stage and received is not None:
            stage.receive(received[: len(token_rows)])
        self._graphs[key]()
        if stage and to_send is not None:
            stage.send(to_send[: len(token_rows)])
            self._replayed_rows = 0
        return self._forward.hidden

    def finish(self, logits: Tensor, sampling: Sampling[Tensor]) -> Future:
        if not self._replayed_rows:
            return super().finish(logits, sampling)
        count, decoder = len(sampling.rows), self._model
        if not self._sampler.supports(sampling):
            return super().finish(decoder.logits(self._forward.hidden[:count]), sampling)
        key = self._sampler.upload(sampling, self._replayed_rows)
        if key in self._graphs:
            self._graphs[key]()
        else:
            self._sampler.run(key, decoder, count)
        return self.defer(self._sampler.outputs(key, count), partial(read_outputs, sampling.num_top))

    def mask_memory(self, rows: int, words: int) -> NDArray[np.int32]:
        return torch.empty((rows, words), dtype=torch.int32, pin_memory=not self.device.is_host).numpy()

    def close(self) -> None:
        self._graphs = {}
        for name in ("_model", "_forward", "_sampler"):
            vars(self).pop(name, None)
        super().close()

    def _make_buffers(self, setup: Setup, model: GraphModel, attentions: Sequence[Any]) -> None:
        self.history[0, 0] = 0  # what a graph's padding reads
        self._model = model
        self._forward = StaticForward(setup, [attention.planner for attention in attentions], self.history)
        self._sampler = StaticSampler(self._forward, self.history, setup.spec.vocab_size, self.device)
        self.cache.allocate(1, 0)

    def _try_transformers_modules(self) -> bool:
        """Compile the graphs' kernels. Returns False if the modules cannot be recorded."""
        attentions = [self.runner.attention_by_window[window] for window in dict.fromkeys(self.setup.windows)]
        self._make_buffers(graph_setup(self.setup), TransformersAsDecoder(self.runner), attentions)
        with launch.compile_only() as kernels, find_waits() as waits:
            for function in self._graph_functions(self._model, self.cache.kv_cache).values():
                function()
        launch.load(kernels)
        if waits:
            logger.info("Steps run without graphs, because the model waits for the GPU at %s.", waits[0])
            del self._forward, self._sampler
        return not waits

    def _why_kernels_fail(self) -> str | None:
        if self.device.is_host or self.setup.architecture == "encoder":
            return None
        torch.cuda.set_device(self.device.torch.index or 0)
        return None if gpu.current().hopper else why_kernels_fail(self.setup, _UncheckedExecutor, ReferenceCudaExecutor)

    def _capture(self) -> None:
        if self._uses_graphs:
            functions = self._graph_functions(self._model, self.cache.kv_cache)
            if self.setup.ranks > 1:  # all ranks must replay the same graph, and only rank 0 has the masks
                functions = {key: function for key, function in functions.items() if not isinstance(key, SamplerKey)}
            self._graphs = capture(functions)

    def _capture_again(self, adapter: Adapter) -> None:
        """Not with several ranks, which would have to agree that each of them has the room."""
        if self.setup.ranks == 1:
            with suppress(torch.OutOfMemoryError):
                launch.load(self.compile())
                torch.cuda.empty_cache()
                self._capture()
        if not self._graphs:
            logger.warning("Steps now run without graphs, and slower. Start with max_lora_rank=%d.", adapter.rank)

    def _replays(self, layout: Layout) -> bool:
        longest = self.setup.config.max_seq_len_to_capture
        too_long = longest and layout.input_lengths.max() > longest
        return bool(self._graphs) and self._forward.fits(layout) and not too_long and self.runner.can_replay(layout)

    def _graph_functions(self, decoder: GraphModel, kv_cache: Any) -> Graphs:
        """Largest first."""
        forward, sampler = self._forward, self._sampler
        sampler_keys = sampler.graph_keys() if self.setup.is_last_stage else []
        functions: Graphs = {key: partial(sampler.run, key, decoder) for key in sampler_keys}
        functions |= {key: partial(forward.run, key, decoder, kv_cache) for key in forward.graph_keys()}
        return functions | (self.head_runner.graph_functions() if self.head_runner else {})


class _UncheckedExecutor(CudaExecutor):
    def _why_kernels_fail(self) -> None:
        return None


def _signature(layer: Layer) -> Hashable:
    """Layers with equal signatures launch the same kernels. The layers of a quantised model may differ."""
    return _shapes([value for name, value in vars(layer).items() if name not in ("number", "group", "output_scale")])


def _shapes(value: Any) -> Hashable:
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        return tuple(map(_shapes, value))
    return value.shape if isinstance(value, Tensor) else value


def _has_fallback_experts(decoder: Decoder) -> bool:
    linears = [linear for layer in decoder.layers for linear in (layer.gate_up, layer.down)]
    return any(isinstance(linear.weight, FallbackExperts) for linear in linears)
