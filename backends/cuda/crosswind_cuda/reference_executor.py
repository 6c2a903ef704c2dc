"""A GPU on the reference ops: for cards that Triton does not serve, and the base of the fast executor."""

import weakref
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from crosswind.backend import Ints, Layout, Sampling, Setup
from crosswind.runtime import TorchExecutor

READY_MADE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which torch prefers on Hopper: it takes some 100 ms to plan each new shape, and most steps bring one."""


class ReferenceCudaExecutor(TorchExecutor):
    collectives = "nccl"
    ray_resource = "GPU"
    visible_devices = "CUDA_VISIBLE_DEVICES"

    _open: ClassVar[weakref.WeakSet["ReferenceCudaExecutor"]] = weakref.WeakSet()

    def __init__(self, setup: Setup, device: str = "cuda") -> None:
        super().__init__(setup, device)
        self._open.add(self)

    def forward(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> Tensor:
        with sdpa_kernel(READY_MADE_ATTENTION):
            return super().forward(token_rows, layout, sampling)

    def close(self) -> None:
        """torch keeps cuBLAS's workspaces and pinned memory for ever, and has only private ways to let them go."""
        self._open.discard(self)
        if not self._open:  # another engine's graphs would still point into the workspaces
            getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()
        super().close()
        getattr(torch._C, "_host_emptyCache", lambda: None)()
