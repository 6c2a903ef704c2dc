"""Runs steps on one NPU. `torch.npu` mirrors `torch.cuda`, so memory is measured as on any torch accelerator."""

import os
from contextlib import suppress

import torch_npu

from crosswind.backend import Adapter, Setup, logger
from crosswind.runtime import TorchExecutor
from crosswind_ascend.cache_engine import AscendCacheEngine
from crosswind_ascend.chip import Chip
from crosswind_ascend.graphs.decode import DecodeGraphs, why_not_capturable
from crosswind_ascend.graphs.self_check import why_graphs_fail
from crosswind_ascend.mindie.model_runner import MindIEModelRunner
from crosswind_ascend.model_runner import AscendModelRunner


class AscendExecutor(TorchExecutor):
    collectives = "hccl"
    ray_resource = "NPU"
    visible_devices = "ASCEND_RT_VISIBLE_DEVICES"
    cache_class = AscendCacheEngine

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, "npu:0")

    def load(self) -> None:
        # Shapes change with every step, and a 310P would by default compile each op for each of them.
        torch_npu.npu.set_compile_mode(jit_compile=False)
        if Chip.detect().is_310p:
            # Without this, a request for the NZ layout gives row-major. The cache and MindIE's weights both need NZ.
            torch_npu.npu.config.allow_internal_format = True
        super().load()


class NativeExecutor(AscendExecutor):
    """With graphs, the cache has one more block and one more slot of state, for the padding rows."""

    runner_class = AscendModelRunner
    runner: AscendModelRunner

    def load(self) -> None:
        super().load()
        if self.setup.config.enforce_eager or self.setup.pooling:
            return
        if obstacle := self._why_eager():
            logger.info("Decode steps run without graphs, because %s.", obstacle)
        elif fault := why_graphs_fail(self.setup.device_index):
            logger.warning("Decode steps run without graphs, which is slower. %s", fault)
        else:
            self.runner.graphs = DecodeGraphs(self.setup, self.device, self.runner.decoder)

    def cache_budget(self) -> int:
        graphs, self.runner.graphs = self.runner.graphs, None  # the measured step has a cache with no spare block
        budget = super().cache_budget()
        self.runner.graphs = graphs
        if not graphs:
            return budget
        models = 2 if self.setup.config.speculative_model else 1  # a draft model's executor is not asked for a budget
        return budget - models * (graphs.max_bytes + self.bytes_per_block) - self.bytes_per_state

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        if graphs := self.runner.graphs:
            graphs.clear()
            graphs.spare_state = num_slots
        super().allocate_states(num_slots + bool(graphs), num_host_slots)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        if graphs := self.runner.graphs:
            graphs.clear()
            graphs.spare_block = num_blocks
        super().allocate(num_blocks + bool(graphs), num_host_blocks)

    def sleep(self, drop_weights: bool) -> None:
        if graphs := self.runner.graphs:
            graphs.clear()
        super().sleep(drop_weights)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        graphs, slots = self.runner.graphs, self.runner.adapters
        if graphs and slots and adapter.rank > slots.lora_rank:
            graphs.clear()  # they point into slots that are about to be replaced
        super().load_adapter(slot, adapter)

    def close(self) -> None:
        if hasattr(self, "runner") and self.runner.graphs:
            with suppress(RuntimeError):  # the device may be lost
                self.runner.graphs.clear()
        super().close()

    def _why_eager(self) -> str | None:
        if os.environ.get("ASCEND_LAUNCH_BLOCKING", "0") not in ("", "0"):
            return "ASCEND_LAUNCH_BLOCKING is set"  # the host would wait for a replay that waits for its update
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            return "torch-npu cannot capture under TASK_QUEUE_ENABLE=2"
        if self.setup.world_size > 1:
            return "the model is on several NPUs, and the self-check of graphs does not cover HCCL"
        if self.setup.architecture != "decoder":
            return "the model runs through transformers' modules"
        return why_not_capturable(self.runner.decoder)


class MindIEExecutor(AscendExecutor):
    runner_class = MindIEModelRunner
