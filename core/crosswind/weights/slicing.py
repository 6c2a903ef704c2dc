"""Which rows and columns of which stored tensors make up one rank's share of a module."""

from typing import NamedTuple

import torch
from torch import Tensor

from crosswind.backend import Storage
from crosswind.backend.spec_fields import own_experts
from crosswind.weights.table import ModuleSpec


class Part(NamedTuple):
    """Rows of a module that come from one stored tensor: the queries of `qkv`, say, or one expert's gate."""

    module: str
    """The checkpoint's name for it. Empty for a norm that has no stored weight."""
    shape: tuple[int, ...]
    """Of all that is stored under that name: [outputs, inputs], or a vector's [size]."""
    rows: slice
    columns: slice
    order: tuple[int, ...] | None = None
    """If given, only these rows are taken from each `period` of the selected rows, and in this order."""
    period: int = 1
    padding: int = 0
    """Rows of zeros that follow, so that every rank has the same share of the vocabulary."""
    expert: int | None = None
    """Its index, if `module` is one tensor of all the experts."""

    @property
    def height(self) -> int:
        selected = self.rows.stop - self.rows.start
        return (selected // self.period * len(self.order) if self.order else selected) + self.padding

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    def row_order(self) -> Tensor | slice:
        """An index that takes the selected rows from the checkpoint's order to the decoder's."""
        if self.order is None:
            return slice(None)
        return torch.arange(self.rows.stop - self.rows.start).view(-1, self.period)[:, list(self.order)].flatten()

    def select(self, tensor: Tensor) -> Tensor:
        """From any tensor with a row for each stored output, such as a bias or an adapter's B."""
        return tensor[self.rows][self.row_order()]


def parts_of(module: ModuleSpec, storage: Storage | None, rank: int, ranks: int) -> list[Part]:
    """One rank's parts of a module, in the order in which they stack. Without a `storage`, their names are numbers."""

    def share(size: int, pieces: int) -> slice:
        piece, length = rank * pieces // ranks, -(-size // pieces)
        return slice(min(piece * length, size), min((piece + 1) * length, size))

    names = module.stored_names(storage) if storage else [str(index) for index in range(len(module.parts))]
    is_interleaved = storage is not None and module.storage_key(storage) in storage.interleaved
    inputs = () if module.inputs is None else (module.inputs,)
    columns = share(module.inputs or 0, ranks if module.sharded == "inputs" else 1)
    parts: list[Part] = []
    for index, (name, (size, max_shards, order, copy_of)) in enumerate(zip(names, module.parts, strict=True)):
        if copy_of is not None:
            parts.append(parts[copy_of]._replace(order=order))
            continue
        total, start = module.stored_rows(names, name), module.stored_rows(names[:index], name)
        pieces = min(ranks, max_shards or ranks) if module.sharded == "outputs" else 1
        if is_interleaved and total > size:
            runs = module.interleaved
            picked = tuple(start // runs + row for row in order or range(size // runs))
            parts.append(Part(name, (total, *inputs), share(total, pieces), columns, picked, total // runs))
        else:
            own = share(size, pieces)
            rows, padding = slice(start + own.start, start + own.stop), -(-size // pieces) - (own.stop - own.start)
            parts.append(Part(name, (total, *inputs), rows, columns, order, len(order or [0]), padding))
    experts = own_experts(module.experts, rank, ranks) if module.sharded == "experts" else range(module.experts or 1)
    return [
        part._replace(
            module=part.module.format(module.layer, expert),
            expert=expert if module.experts and part.module.count("{}") < 2 else None,
        )
        for expert in experts
        for part in parts
    ]
