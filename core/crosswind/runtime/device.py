"""Moves data between the host and one torch device, without making the host wait."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class TorchDevice:
    """Serves the CPU, and any accelerator whose module (`torch.cuda`, `torch.npu`, ...) has streams and events."""

    torch: torch.device
    is_host: bool
    """Whether it is the CPU."""
    module: Any
    """`torch.cuda`, or its like for this device."""

    def __init__(self, name: str, index: int = 0) -> None:
        """`index` counts on from the device that is named. There is only one host."""
        self.torch = torch.device(name)
        self.is_host = self.torch.type == "cpu"
        if index and not self.is_host:
            self.torch = torch.device(self.torch.type, (self.torch.index or 0) + index)
        self.module = torch.get_device_module(self.torch)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """On the CPU the result shares the array's memory."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.is_host:
            return tensor
        return _pinned(tensor).to(self.torch, non_blocking=True)

    def upload_into(self, target: Tensor, array: NDArray[Any]) -> None:
        """Overwrite the start of a flat tensor."""
        tensor = torch.from_numpy(array)
        target[: len(array)].copy_(tensor if self.is_host else _pinned(tensor), non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the host. The function returned waits for these copies, and for no later work."""
        if self.is_host:
            clones = [tensor.clone() for tensor in tensors]  # the next step may reuse their memory
            return lambda: clones
        copies = [
            torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
            for tensor in tensors
        ]
        copied = self.module.Event()
        copied.record()

        def wait() -> Sequence[Tensor]:
            copied.synchronize()
            return copies

        return wait


def _pinned(tensor: Tensor) -> Tensor:
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()  # torch would wake all its threads for a large copy, and leave them spinning
    return pinned
