"""Moves data between the host and one torch device, without making the host wait."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class TorchDevice:
    """Serves the CPU and any torch accelerator. It does without what the accelerator's module lacks.

    With no pinned memory or no events, the host waits for each copy.
    """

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
        if not self._can_pin:
            return tensor.to(self.torch, copy=True)
        return _pinned(tensor).to(self.torch, non_blocking=True)

    def upload_into(self, target: Tensor, array: NDArray[Any]) -> None:
        """Overwrite the start of a flat tensor."""
        tensor = torch.from_numpy(array)
        target[: len(array)].copy_(_pinned(tensor) if self._can_pin else tensor, non_blocking=self._can_pin)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Start copying to the host. The function returned waits for these copies, and for no later work."""
        if not self._can_pin:
            clones = [tensor.to("cpu", copy=True) for tensor in tensors]  # the next step may reuse their memory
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

    @cached_property
    def _can_pin(self) -> bool:
        return can_pin(self)


def can_pin(device: TorchDevice) -> bool:
    """Whether copies can run while the host goes on. Asking opens the current device, so select it first."""
    if device.is_host or not hasattr(device.module, "Event"):
        return False
    try:
        torch.empty(1, pin_memory=True)
    except RuntimeError:
        return False
    return True


def _pinned(tensor: Tensor) -> Tensor:
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()  # torch would wake all its threads for a large copy, and leave them spinning
    return pinned
