"""The PyTorch executor, on the CPU kernels."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
from torch import Tensor

from crosswind.backend import (
    NO_ADAPTER,
    Admission,
    Deferred,
    Future,
    Guidance,
    Ints,
    Layout,
    Sampling,
    SamplingParams,
    Setup,
    Step,
    logger,
)
from crosswind.runtime import TorchExecutor
from crosswind_cpu.cache_engine import CpuCacheEngine
from crosswind_cpu.model_runner import CpuModelRunner
from crosswind_cpu.torch_threads import serial_torch

PARALLEL_LOGIT_ROWS = 32  # from this many rows on, penalties and logprobs gain from torch's threads


class CpuExecutor(TorchExecutor):
    runner_class = CpuModelRunner
    cache_class = CpuCacheEngine
    runner: CpuModelRunner

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, "cpu")
        self._logit_rows = 0

    def load(self) -> None:
        with serial_torch():
            super().load()
        # A step of one token launches every kernel, so that no request waits for the compiler.
        self.cache.allocate(1, 0)
        slot = 0 if self.setup.config.enable_lora else NO_ADAPTER
        admission = Admission(0, [0], prompt_length=1, params=SamplingParams(), seed=0, adapter_slot=slot)
        self.submit(Step([0], [0], [1], [1], admitted=[admission], new_blocks=[(0, 0, [0])])).result()
        logger.info("Threads for the CPU kernels: %d.", self.runner.pool.size)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self.runner.recorded_steps.clear()  # they would keep the old cache alive
        super().allocate(num_blocks, num_host_blocks)

    def sleep(self, drop_weights: bool) -> None:
        self.runner.recorded_steps.clear()
        super().sleep(drop_weights)

    def update_weight(self, name: str, tensor: Tensor) -> None:
        with serial_torch():
            super().update_weight(name, tensor)
        if self.runner.linear_ops.has_moved_weights:
            self.runner.linear_ops.has_moved_weights = False
            self.runner.recorded_steps.clear()

    def submit(self, step: Step) -> Future:
        self._logit_rows = sum(step.logit_counts)
        with self._torch_threads():
            return super().submit(step)

    def guide(self, guidance: Guidance) -> None:
        with self._torch_threads():
            super().guide(guidance)

    def launch(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> Future:
        """A step without penalties or logprobs, which run in torch, is one native call from token ids to token ids."""
        if not sampling.plain or self.setup.pooling:
            return super().launch(token_rows, layout, sampling)
        history = self.history.numpy()
        batch = self.make_batch(self.to_device(history[token_rows, layout.position_ids].astype(np.int64)), layout)
        with self.runner.defer_launches():
            sampled = self.runner.sample(self.runner.forward_tensor(batch), sampling)
        result = sampled.result(sampling.num_top)
        history[sampling.rows, sampling.positions] = result.token_ids
        return Deferred(lambda: result)

    def close(self) -> None:
        if hasattr(self, "runner"):
            self.runner.pool.close()
        super().close()

    def _torch_threads(self) -> AbstractContextManager[None]:
        """Encoders and transformers' modules multiply in torch, which then needs all its threads."""
        parallel = self.setup.architecture != "decoder" or self._logit_rows >= PARALLEL_LOGIT_ROWS
        return nullcontext() if parallel else serial_torch()
