"""From the name of one tensor to the rows that it fills: the inverse of the loader, for updates of a live model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from crosswind.backend import Setup, Storage
from crosswind.weights.slicing import Part, parts_of
from crosswind.weights.table import ModuleSpec

Shape = tuple[int, ...]


class Destination(NamedTuple):
    """Rows of a module's weight or bias, from `start` on."""

    module: ModuleSpec
    part: Part
    start: int
    is_bias: bool

    @property
    def key(self) -> tuple[int | None, str, int, bool]:
        """The same under every name that these rows have."""
        return self.module.layer, self.module.name, self.start, self.is_bias

    def shapes(self, storage: Storage) -> list[Shape]:
        """Those that the whole tensor may have."""
        shape = self.part.shape[:1] if self.is_bias else self.part.shape
        if self.part.expert is not None:
            return [(self.module.experts, *each) for each in (shape, shape[::-1])[: 1 + storage.transposed_experts]]
        if storage.transposed and self.module.kind == "projection":
            return [shape[::-1]]
        return [shape, (shape[0], 1, *shape[1:])] if self.module.kind == "parameter" else [shape]

    def take(self, tensor: Tensor, storage: Storage) -> Tensor:
        """This rank's share of the whole tensor. `storage.transposed_experts` must hold for this very tensor."""
        part = self.part
        if part.expert is not None:
            tensor = tensor[part.expert].t() if storage.transposed_experts else tensor[part.expert]
        elif storage.transposed and self.module.kind == "projection":
            tensor = tensor.t()
        if self.is_bias or not self.module.inputs:
            return part.select(tensor.flatten())
        return part.select(tensor.reshape(part.shape)[:, part.columns])


def destinations(table: Sequence[ModuleSpec], setup: Setup) -> dict[str, list[Destination]]:
    """By each name that a checkpoint or transformers may give the tensor, with the family's `optional_prefix`."""
    found: defaultdict[str, dict[object, Destination]] = defaultdict(dict)
    alternative = replace(setup.storage, modules={**setup.storage.modules, **setup.storage.alternatives})
    for module in table:
        spellings = {tuple(module.stored_names(each)): each for each in (setup.storage, alternative)}
        for storage in spellings.values():
            start = 0
            for part in parts_of(module, storage, setup.rank, setup.ranks):
                for name, is_bias in _names(module, part):
                    destination = Destination(module, part, start, is_bias)
                    found[name][destination.key] = destination
                start += part.height
    return {name: list(each.values()) for name, each in found.items()}


def with_usual_prefix(name: str, storage: Storage) -> Iterator[str]:
    """The names under which `destinations` may have this tensor."""
    yield name
    for prefix in (*storage.other_prefixes, ""):
        if name.startswith(prefix):
            yield storage.optional_prefix + name.removeprefix(prefix)


def _names(module: ModuleSpec, part: Part) -> Iterator[tuple[str, bool]]:
    """Each with whether it is that of the bias."""
    if not part.module:
        return
    if part.expert is None:
        yield f"{part.module}.weight", False
    yield part.module, False
    if module.bias:
        yield part.module + (".bias" if part.expert is None else "_bias"), True
