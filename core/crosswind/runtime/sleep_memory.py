"""Frees a sleeping engine's memory. Tensors keep their identity and lose their storage, so any layout is covered."""

import ctypes
import mmap
import sys
from collections import deque
from collections.abc import Iterator
from types import MethodType, ModuleType

import torch
from torch import Tensor, UntypedStorage

from crosswind.backend import Setup
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.weight_updater import WeightUpdater


class SleepMemory:
    """Between `release` and `restore`, no kernel may touch these tensors. Afterwards their addresses differ."""

    def __init__(self, device: TorchDevice) -> None:
        self._device = device
        self._freed: deque[tuple[UntypedStorage, int, UntypedStorage | None]] = deque()  # with its size and its copy

    def release(self, owner: object, dropped: object) -> None:
        """Move all that `owner` has on the device to the host, except for what `dropped` has, which is lost.

        Small tensors move too, since each would keep a whole segment of torch's allocator alive.
        """
        if self._device.is_host:
            for tensor in tensors_of(dropped):
                _release_pages(tensor)
            return
        lost = self._storages_of(dropped)
        for address, storage in self._storages_of(owner).items():
            self._freed.append((storage, storage.nbytes(), None if address in lost else self._host_copy(storage)))
            storage.resize_(0)

    def restore(self) -> None:
        """If memory runs out, a later call goes on from there. What was dropped comes back with no defined values."""
        while self._freed:
            storage, size, copy = self._freed[0]
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy)
            self._freed.popleft()

    def _host_copy(self, storage: UntypedStorage) -> UntypedStorage:
        """Pinned memory is copied ten times faster, and torch keeps it for the next sleep."""
        try:
            host = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # the device has none, or the system allows no more
            return storage.cpu()
        host.untyped_storage().copy_(storage)
        return host.untyped_storage()

    def _storages_of(self, owner: object) -> dict[int, UntypedStorage]:
        kind = self._device.torch.type
        storages = (tensor.untyped_storage() for tensor in tensors_of(owner) if tensor.device.type == kind)
        return {storage.data_ptr(): storage for storage in storages if storage.nbytes() and storage.resizable()}


def tensors_of(owner: object) -> Iterator[Tensor]:
    """Through containers and attributes. The standard library's other objects could lead to the application's."""
    seen: dict[int, object] = {}
    stack = [owner]
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | Setup | WeightUpdater):
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, list | tuple | deque):
            stack += value
        elif isinstance(value, MethodType):
            stack.append(value.__self__)
        elif type(value).__module__.partition(".")[0] not in sys.stdlib_module_names:
            stack += getattr(value, "__dict__", {}).values()
            slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
            stack += (getattr(value, name, None) for name in slots)


def _release_pages(tensor: Tensor) -> None:
    """Give the system the pages that lie wholly within a tensor on the host. It maps new ones when they are touched."""
    if tensor.device == torch.device("cpu") and tensor.is_contiguous() and hasattr(mmap, "MADV_DONTNEED"):
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
