"""Runs steps on one NPU. `torch.npu` mirrors `torch.cuda`, so memory is measured as on any torch accelerator."""

import torch_npu

from crosswind.backend import Setup
from crosswind.runtime import TorchExecutor
from crosswind_ascend.cache_engine import AscendCacheEngine
from crosswind_ascend.chip import Chip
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
    runner_class = AscendModelRunner


class MindIEExecutor(AscendExecutor):
    runner_class = MindIEModelRunner
