"""Memory for weights and for activations."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

REGION_BYTES = 256 << 20
ALIGNMENT = 64


class Arena:
    """Holds weights contiguously, on huge pages where Linux gives them, since every step reads all of them.

    A region takes memory only as it fills, and is unmapped when its last tensor is freed.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        memory, self._free = self._free[:nbytes], self._free[size:]
        return memory.view(dtype).view(shape)


class Workspace:
    """Buffers by name. Every layer uses the same few, which therefore stay in the processor's caches."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._views: dict[str, Tensor] = {}

    def get(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """It reuses the memory of the last buffer with this name, which must have had the same dtype."""
        view = self._views.get(name)
        if view is None or view.shape != shape:
            size = math.prod(shape)
            if name not in self._buffers or len(self._buffers[name]) < size:
                # Recorded steps keep the older, smaller buffers alive. Doubling limits their total size.
                self._buffers[name] = torch.empty(1 << size.bit_length(), dtype=dtype)
            view = self._views[name] = self._buffers[name][:size].view(shape)
        return view
