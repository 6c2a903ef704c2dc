"""Keeps some of the layers' weights in pinned host memory, and copies them to the device ahead of their layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crosswind.backend import Setup
from crosswind.log import logger
from crosswind.models.layers import Layer

GIB = 1 << 30
NUM_BUFFERS = 2  # one layer computes while the next is copied
ALIGNMENT = 512  # as that of torch's allocator, which kernels may rely on
PIECE_BYTES = 64 << 20  # torch rounds each pinned allocation up to a power of two, which small pieces make cheap


class _Offloaded(NamedTuple):
    tensor: Tensor
    """The one that the ops hold. It becomes a view of a buffer."""
    shape: torch.Size
    offset: int
    pieces: list[Tensor]
    """Its bytes, on the host."""


class Offloader:
    """Layers with offloaded weights take turns in two buffers on the device.

    A weight is always at the same place in the same buffer. So the ops know nothing of offloading, and a graph can
    capture the copies along with the kernels.
    """

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.nbytes = 0
        self._wanted_bytes, self._layers = setup.config.cpu_offload_gb * GIB, setup.layer_range
        self._device, self._module = device, torch.get_device_module(device)
        self._offloaded: dict[int, list[_Offloaded]] = defaultdict(list)  # by layer
        self._layer_bytes: dict[int, int] = defaultdict(int)
        self._copies: dict[int, list[tuple[Tensor, Tensor]]] = {}  # (target, source), by layer
        self._stream = self._module.Stream()
        self._fence = torch.zeros(1, device=device)

    def offer(self, layer: int, packed: Any) -> None:
        """Take a module that has just been loaded, unless enough of the layers so far is offloaded.

        With the copies spread evenly over the layers, they overlap the most work, and the buffers are smallest.
        """
        if self.nbytes >= self._wanted_bytes * (self._layers.index(layer) + 1) / len(self._layers):
            return
        for tensor in _tensors_in(packed):
            if tensor.device.type == self._device.type and tensor.numel() and tensor.is_contiguous():
                pieces = [self._to_host(piece) for piece in tensor.view(-1).view(torch.uint8).split(PIECE_BYTES)]
                self._offloaded[layer].append(_Offloaded(tensor, tensor.shape, self._layer_bytes[layer], pieces))
                self._layer_bytes[layer] += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
                self.nbytes += tensor.nbytes
                tensor.data = tensor.new_empty(0)

    def allocate_buffers(self) -> None:
        """Call it after the last `offer`."""
        sizes = list(self._layer_bytes.values())
        sizes = [max(sizes[turn::NUM_BUFFERS], default=0) for turn in range(NUM_BUFFERS)]
        buffers = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]
        for turn, (layer, weights) in enumerate(self._offloaded.items()):
            self._copies[layer] = []
            for tensor, shape, offset, pieces in weights:
                place = buffers[turn % NUM_BUFFERS][offset : offset + sum(map(len, pieces))]
                tensor.data = place.view(tensor.dtype).view(shape)
                self._copies[layer] += zip(place.split(PIECE_BYTES), pieces, strict=True)
        message = "%.2f GiB of weights are in host memory, and pass through %.2f GiB of buffers on the device."
        logger.info(message, self.nbytes / GIB, sum(sizes) / GIB)

    def prefetching(self, layers: Sequence[Layer]) -> Iterator[Layer]:
        """Yield each layer once its weights are on their way. The caller launches all its work before it goes on."""
        upcoming = [layer.number for layer in layers if layer.number in self._copies]
        copied = {number: self._start_copying(number) for number in upcoming[:NUM_BUFFERS]}
        upcoming = upcoming[NUM_BUFFERS:]
        for layer in layers:
            if event := copied.get(layer.number):
                event.wait()
                # A kernel may start reading weights while the one before it still runs. This one waits in full.
                self._fence.neg_()
            yield layer
            if event and upcoming:
                number = upcoming.pop(0)
                copied[number] = self._start_copying(number)

    def _start_copying(self, layer: int) -> Any:
        """The copies wait for the work launched so far, which may still read their buffer. Returns their event."""
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            for target, source in self._copies[layer]:
                target.copy_(source, non_blocking=True)
            event = self._module.Event()
            event.record()
        return event

    def _to_host(self, piece: Tensor) -> Tensor:
        try:
            host = torch.empty(len(piece), dtype=torch.uint8, pin_memory=self._device.type != "cpu")
        except RuntimeError as error:
            raise ValueError(
                f"The host has no more pinned memory after {self.nbytes / GIB:.1f} GiB of weights. "
                f"Lower cpu_offload_gb. ({error})"
            ) from None
        return host.copy_(piece)


def _tensors_in(packed: Any) -> Iterator[Tensor]:
    """What `Ops.pack` returns is the backend's own. Tensors that are not found in it stay on the device."""
    if isinstance(packed, Tensor):
        yield packed
    elif is_dataclass(packed):
        yield from _tensors_in([getattr(packed, field.name) for field in fields(packed)])
    elif isinstance(packed, list | tuple):
        for member in packed:
            yield from _tensors_in(member)
