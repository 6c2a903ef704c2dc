"""Which rows and columns of which stored tensors make up one rank's share of a module."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crosswind.weights.table import ModuleSpec


class Part(NamedTuple):
    """Rows of a module that come from one stored tensor: the queries of `qkv`, say, or one expert's gate."""

    module: str
    """The checkpoint's name for it."""
    shape: tuple[int, ...]
    """Of all that is stored under that name: [outputs, inputs], or a vector's [size]."""
    rows: slice
    columns: slice
    order: tuple[int, ...] | None = None
    padding: int = 0
    """Rows of zeros that follow, so that every rank has the same share of the vocabulary."""
    expert: int | None = None
    """Its index, if `module` is one tensor of all the experts."""

    @property
    def height(self) -> int:
        return self.rows.stop - self.rows.start + self.padding

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    def row_order(self) -> Tensor | slice:
        """An index that takes the selected rows from the checkpoint's order to the decoder's."""
        if self.order is None:
            return slice(None)
        return torch.arange(self.height).view(-1, len(self.order))[:, list(self.order)].flatten()

    def take_rows(self, tensor: Tensor) -> Tensor:
        """From any tensor with a row for each stored output, such as a bias or an adapter's B."""
        return tensor[self.rows][self.row_order()]


def parts_of(module: ModuleSpec, names: Sequence[str], rank: int, ranks: int) -> list[Part]:
    """One rank's parts of a module, in the order in which they stack. `names` is its entry in `Storage.modules`."""

    def share(size: int, pieces: int) -> slice:
        piece, length = rank * pieces // ranks, -(-size // pieces)
        return slice(min(piece * length, size), min((piece + 1) * length, size))

    fused = len(names) < len(module.parts)  # one stored tensor holds all the parts
    inputs = () if module.inputs is None else (module.inputs,)
    columns = share(module.inputs or 0, ranks if module.sharded == "inputs" else 1)
    parts, start, total = [], 0, sum(rows.size for rows in module.parts)
    for name, (size, max_shards, order) in zip(
        [*names] * len(module.parts) if fused else names, module.parts, strict=True
    ):
        pieces = min(ranks, max_shards or ranks) if module.sharded == "outputs" else 1
        own = share(size, pieces)
        padding = -(-size // pieces) - (own.stop - own.start)
        rows = slice(start + own.start, start + own.stop)
        parts.append(Part(name, (total if fused else size, *inputs), rows, columns, order, padding))
        start += size if fused else 0
    return [
        part._replace(
            module=part.module.format(module.layer, expert),
            expert=expert if module.experts and part.module.count("{}") < 2 else None,
        )
        for expert in range(module.experts or 1)
        for part in parts
    ]
