"""The kinds of function that the parts of a model are given."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import Batch

Upload = Callable[[NDArray[Any]], Tensor]
"""Copies an array from the host to the device."""
Forward = Callable[[Batch[Tensor]], Tensor]
