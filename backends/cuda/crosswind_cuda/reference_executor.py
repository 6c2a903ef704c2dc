"""A GPU on the reference ops: for cards that Triton does not serve, and the base of the fast executor."""

import weakref
from typing import ClassVar

import torch

from crosswind.backend import Setup
from crosswind.runtime import TorchExecutor


class ReferenceCudaExecutor(TorchExecutor):
    collectives = "nccl"
    ray_resource = "GPU"
    visible_devices = "CUDA_VISIBLE_DEVICES"

    _open: ClassVar[weakref.WeakSet["ReferenceCudaExecutor"]] = weakref.WeakSet()

    def __init__(self, setup: Setup, device: str = "cuda") -> None:
        super().__init__(setup, device)
        self._open.add(self)

    def close(self) -> None:
        """torch keeps cuBLAS's workspaces and pinned memory for ever, and has only private ways to let them go."""
        self._open.discard(self)
        if not self._open:  # another engine's graphs would still point into the workspaces
            getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()
        super().close()
        getattr(torch._C, "_host_emptyCache", lambda: None)()
