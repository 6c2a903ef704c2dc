"""Runs steps on the Triton kernels: small ones as graph replays, large ones kernel by kernel."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Future, Ints, Layout, Sampling, Setup, StepResult
from crosswind.runtime import Decoder
from crosswind_cuda.cache_engine import CudaCacheEngine
from crosswind_cuda.graphs import capture
from crosswind_cuda.kernels import launch
from crosswind_cuda.kernels.sampling import RECORD_WORDS, draw
from crosswind_cuda.model_runner import CudaModelRunner
from crosswind_cuda.reference_executor import ReferenceCudaExecutor
from crosswind_cuda.static_step import StaticStep, Trunk


class CudaExecutor(ReferenceCudaExecutor):
    runner_class = CudaModelRunner
    cache_class = CudaCacheEngine

    runner: CudaModelRunner

    def __init__(self, setup: Setup, device: str = "cuda") -> None:
        super().__init__(setup, device)
        self._graphs: dict[Trunk | int, Callable[[], None]] = {}

    def load(self) -> None:
        super().load()
        self.history[0, 0] = 0  # what a graph's padding reads
        self._static = StaticStep(self.setup, self.runner.attention.planner, self.history)
        launch.load(self.compile())

    def compile(self) -> list[Any]:
        """Every kernel that any step can launch, so that no request ever waits for the compiler."""
        self.cache.allocate(1, 0)
        decoder = copy.copy(self.runner.decoder)
        decoder.layers = decoder.layers[:1]
        with launch.rehearsal() as kernels:
            for half in self._halves(decoder, self.cache.kv_cache[:1]).values():
                half()
            # What only a step outside a graph has: int64 token ids, and the float32 logits that penalties leave.
            words = self.history.new_zeros(RECORD_WORDS)
            decoder.ops.embed(words.long(), decoder.embedding)
            draw(words.new_empty((1, self.setup.spec.vocab_size), dtype=torch.float32), words, words, self.history)
        return kernels

    def cache_budget(self) -> int:
        return super().cache_budget() - (0 if self.setup.config.enforce_eager else self._graph_bytes())

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self._graphs = {}
        super().allocate(num_blocks, num_host_blocks)
        if not self.setup.config.enforce_eager:
            self._graphs = capture(self._halves(self.runner.decoder, self.cache.kv_cache))

    def launch(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> Future:
        longest = self.setup.config.max_seq_len_to_capture
        if not self._graphs or not self._static.fits(layout) or (longest and layout.input_lengths.max() > longest):
            return super().launch(token_rows, layout, sampling)
        trunk, tail = self._static.upload(token_rows, layout, sampling)
        self._graphs[trunk]()
        count = len(sampling.rows)
        if not (count and sampling.plain):
            return self.finish(self.runner.decoder.logits(self._static.hidden[:count]), sampling)
        self._graphs[tail]()
        return self.defer([self._static.results(count)], _read_results)

    def close(self) -> None:
        self._graphs = {}
        vars(self).pop("_static", None)
        super().close()

    def _halves(self, decoder: Decoder, kv_cache: Any) -> dict[Trunk | int, Callable[[], None]]:
        """Largest first."""
        static = self._static
        halves: dict[Trunk | int, Callable[[], None]] = {}
        for rows in reversed(static.row_sizes):
            halves[rows] = partial(static.run_tail, rows, decoder)
        for trunk in sorted(static.trunks(), reverse=True):
            halves[trunk] = partial(static.run_trunk, trunk, decoder, kv_cache)
        return halves

    def _graph_bytes(self) -> int:
        """Their scratch memory is a pool of its own, and the driver takes some for each."""
        spec, static = self.setup.spec, self._static
        activations = static.token_sizes[-1] * (3 * spec.intermediate_size + 12 * spec.hidden_size)
        scratch = (activations + static.row_sizes[-1] * spec.vocab_size) * static.hidden.element_size()
        return scratch + len(static.trunks()) * spec.num_layers * (64 << 10)


def _read_results(tensors: Sequence[Tensor]) -> StepResult:
    token_ids, logprobs = tensors[0].numpy().T
    return StepResult(token_ids.tolist(), logprobs.view(np.float32).tolist(), {})
