"""The bytes that a table of modules takes, found by making its weights on torch's meta device, which holds no data."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from crosswind.backend import Setup, WeightFormat
from crosswind.weights.dummy import DummyWeights
from crosswind.weights.loader import Module, weight_bytes
from crosswind.weights.table import ModuleSpec

META = torch.device("meta")


class _MetaGenerator(torch.Generator):
    """torch has no generator for that device. Formats make their tensors wherever the generator says that it is."""

    device = META


class _MetaWeights(DummyWeights):
    def __init__(self, setup: Setup) -> None:
        super().__init__((), setup, torch.device("cpu"))
        self._generator = _MetaGenerator()


def table_bytes(table: Iterable[ModuleSpec], setup: Setup) -> int:
    """This rank's share. Every module that a format may quantise counts as quantised."""
    source = _MetaWeights(setup if knows_sizes(setup.weight_format) else replace(setup, weight_format=None))
    counts = Counter(replace(module, layer=None) for module in table)  # most layers are alike
    return sum(count * weight_bytes(Module(each.name, None, *source.load(each))) for each, count in counts.items())


def knows_sizes(weight_format: WeightFormat | None) -> bool:
    """False for a plugin's format that cannot make random weights. Its modules then count as dense."""
    return weight_format is not None and type(weight_format).random is not WeightFormat.random
