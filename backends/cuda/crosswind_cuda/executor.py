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

from crosswind.backend import Adapter, Future, Ints, Layout, Sampling, Setup, StepResult, logger
from crosswind.runtime import Decoder
from crosswind_cuda.cache_engine import CudaCacheEngine
from crosswind_cuda.experts import OddExperts
from crosswind_cuda.graphs import capture
from crosswind_cuda.kernel_cache import ensure_writable_cache
from crosswind_cuda.kernels import launch
from crosswind_cuda.kernels.sampling import RECORD_WORDS, draw
from crosswind_cuda.model_runner import CudaModelRunner
from crosswind_cuda.reference_executor import ReferenceCudaExecutor
from crosswind_cuda.static_step import StaticStep, Trunk
from crosswind_cuda.static_tail import MOST_ADJUSTED_ROWS, StaticTail, Tail


class CudaExecutor(ReferenceCudaExecutor):
    runner_class = CudaModelRunner
    cache_class = CudaCacheEngine

    runner: CudaModelRunner

    def __init__(self, setup: Setup, device: str = "cuda") -> None:
        super().__init__(setup, device)
        self._uses_graphs = False
        self._tail_rows = 0  # of the step between `forward` and `finish`, if it is a replay
        self._graphs: dict[Trunk | Tail, Callable[[], None]] = {}

    def load(self) -> None:
        ensure_writable_cache()
        super().load()
        # Other architectures, and experts that the kernel does not take, have steps that depend on host data.
        if self.setup.architecture == "decoder" and not _has_odd_experts(self.runner.decoder):
            self.history[0, 0] = 0  # what a graph's padding reads
            self._static = StaticStep(self.setup, self.runner.attention.planner, self.history)
            self._tail = StaticTail(self._static, self.history, self.setup.spec.vocab_size, self.device)
            self._uses_graphs = not (self.setup.config.enforce_eager or self.setup.pooling)
            self.cache.allocate(1, 0)
            launch.load(self.compile())

    def compile(self) -> list[Any]:
        """Every kernel that any step can launch, so that no request ever waits for the compiler."""
        decoder = copy.copy(self.runner.decoder)
        if self.setup.ranks == 1:  # several must meet in the same collectives, which are not rehearsed but run
            decoder.layers = list({_shapes(layer): layer for layer in decoder.layers}.values())
        self._static.clear()
        with launch.rehearsal() as kernels:
            for half in self._halves(decoder, self.cache.kv_cache[: len(decoder.layers)]).values():
                half()
            # What only a step outside a graph has: int64 token ids, and float32 logits whose logprobs nobody reads.
            words = self.history.new_zeros(RECORD_WORDS)
            decoder.ops.embed(words.long(), decoder.embedding)
            for masks in (None, words):
                draw(words.new_empty((1, self.setup.spec.vocab_size), dtype=torch.float32), words, words, words, masks)
        return kernels

    def cache_budget(self) -> int:
        # Steps of other sizes split the allocator's largest pieces, the float32 logits, so that it needs one more.
        fragment = self.setup.max_logit_rows * self.setup.spec.vocab_size * torch.float32.itemsize
        return super().cache_budget() - fragment - (self._graph_bytes() if self._uses_graphs else 0)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self._graphs = {}
        super().allocate(num_blocks, num_host_blocks)
        self._capture()

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        slots = self.runner.adapters
        if not (self._graphs and slots and adapter.rank > slots.rank):
            super().load_adapter(slot, adapter)
            return
        torch.cuda.synchronize()
        self._graphs = {}  # they point into slots that are about to be replaced
        try:
            super().load_adapter(slot, adapter)
        finally:
            self._capture_again(adapter)

    def forward(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> Tensor:
        """A replay stops short of the head, which is part of the graph that draws."""
        self._tail_rows = 0
        if not self._replays(layout):
            return super().forward(token_rows, layout, sampling)
        trunk, self._tail_rows = self._static.upload(token_rows, layout, sampling)
        self._graphs[trunk]()
        return self._static.hidden

    def finish(self, logits: Tensor, sampling: Sampling[Tensor]) -> Future:
        if not self._tail_rows:
            return super().finish(logits, sampling)
        count, decoder = len(sampling.rows), self.runner.decoder
        if not self._tail.serves(sampling):
            return super().finish(decoder.logits(self._static.hidden[:count]), sampling)
        tail = self._tail.upload(sampling, self._tail_rows)
        if tail in self._graphs:
            self._graphs[tail]()
        else:
            self._tail.run(tail, decoder, count)
        return self.defer([self._tail.results[:count]], _read_results)

    def mask_memory(self, rows: int, words: int) -> NDArray[np.int32]:
        return torch.empty((rows, words), dtype=torch.int32, pin_memory=not self.device.is_host).numpy()

    def close(self) -> None:
        self._graphs = {}
        for name in ("_static", "_tail"):
            vars(self).pop(name, None)
        super().close()

    def _capture(self) -> None:
        if self._uses_graphs:
            halves = self._halves(self.runner.decoder, self.cache.kv_cache)
            if self.setup.ranks > 1:  # every rank must replay the same graph, and only one knows how to draw
                halves = {key: half for key, half in halves.items() if isinstance(key, Trunk)}
            self._graphs = capture(halves)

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
        return bool(self._graphs) and self._static.fits(layout) and not too_long

    def _halves(self, decoder: Decoder, kv_cache: Any) -> dict[Trunk | Tail, Callable[[], None]]:
        """Largest first."""
        static = self._static
        halves: dict[Trunk | Tail, Callable[[], None]] = {}
        for tail in sorted(self._tail.worth_graphs(), reverse=True):
            halves[tail] = partial(self._tail.run, tail, decoder)
        for trunk in sorted(static.trunks(), reverse=True):
            halves[trunk] = partial(static.run_trunk, trunk, decoder, kv_cache)
        return halves

    def _graph_bytes(self) -> int:
        """Their scratch memory is a pool of its own, and the driver takes some for each."""
        spec, static = self.setup.spec, self._static
        choices = spec.experts.per_token if spec.experts else 1
        activations = static.token_sizes[-1] * (
            choices * 3 * spec.intermediate_size + (choices + 11) * spec.hidden_size
        )
        if self.setup.weight_format and not spec.experts:  # a matrix is unpacked for the larger steps
            head = 0 if self.runner.decoder.head.weight.is_dense else spec.vocab_size
            activations += max(3 * spec.intermediate_size, head) * spec.hidden_size
        scratch = (
            activations + max(static.row_sizes[-1], 5 * MOST_ADJUSTED_ROWS) * spec.vocab_size
        ) * static.hidden.element_size()
        return scratch + len(static.trunks()) * spec.num_layers * (64 << 10)


def _shapes(value: Any) -> Hashable:
    """Layers that agree in this launch the same kernels. Quantised ones need not."""
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        return tuple(map(_shapes, value))
    return value.shape if isinstance(value, Tensor) else value


def _has_odd_experts(decoder: Decoder) -> bool:
    return any(
        isinstance(linear.weight, OddExperts) for layer in decoder.layers for linear in (layer.gate_up, layer.down)
    )


def _read_results(tensors: Sequence[Tensor]) -> StepResult:
    token_ids, logprobs = tensors[0].numpy().T
    return StepResult(token_ids.tolist(), logprobs.view(np.float32).tolist(), {})
