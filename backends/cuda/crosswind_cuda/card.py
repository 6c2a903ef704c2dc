"""What the kernels need to know about the GPU."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    hopper: bool
    """The generation that the tiles were measured on. Every other card gets small ones, which fit anywhere."""
    chains_launches: bool
    """Programmatic dependent launch: a kernel may start before the one ahead of it has ended."""
    processors: int
    fp8: bool = False
    """It converts FP8 in one instruction."""


@functools.cache
def current() -> Card:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    version = (properties.major, properties.minor)
    return Card(properties.major == 9, version >= (9, 0), properties.multi_processor_count, fp8=version >= (8, 9))
