"""The properties of the GPU that decide which tiles the kernels use, and how they are launched."""

import functools
from typing import NamedTuple

import torch


class GpuInfo(NamedTuple):
    hopper: bool
    """The tiles were tuned on Hopper. Every other GPU gets small ones, which fit in any shared memory."""
    has_pdl: bool
    """Programmatic dependent launch: a kernel may start before the previous one has ended."""
    num_sms: int
    device_index: int = -1


@functools.cache
def current() -> GpuInfo:
    index = torch.cuda.current_device()
    properties = torch.cuda.get_device_properties(index)
    return GpuInfo(properties.major == 9, properties.major >= 9, properties.multi_processor_count, index)
