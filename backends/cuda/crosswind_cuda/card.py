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


@functools.cache
def current() -> Card:
    properties = torch.cuda.get_device_properties(0)
    return Card(properties.major == 9, properties.major >= 9, properties.multi_processor_count)
