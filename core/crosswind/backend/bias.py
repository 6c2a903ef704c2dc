"""A step's logit biases. Each is stored once, however many rows of logits use it."""

from collections import UserList, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BiasEntry = tuple[int, int, float]
"""A row of logits, a token id, and the value to add."""


class BiasGroup(NamedTuple):
    """Add `values` to the logits of `token_ids`, in each of the rows `indices`. No row is in two groups."""

    indices: list[int]
    token_ids: NDArray[np.int64]
    values: NDArray[np.float64]


class LogitBias:
    """One request's bias as arrays. It is compared by identity, so it is cheap to use as a key."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        self.token_ids = np.fromiter(bias, np.int64, len(bias))
        self.values = np.fromiter(bias.values(), np.float64, len(bias))


class LazyBiasList(UserList[BiasEntry]):
    """`Sampling.bias`. The list has an entry for every row and token, so it is built only if a backend reads it."""

    groups: list[BiasGroup] | None = None
    """None once the list exists, because the backend may then change it."""

    @classmethod
    def from_groups(cls, groups: list[BiasGroup]) -> "LazyBiasList":
        lazy = cls.__new__(cls)
        lazy.groups = groups
        return lazy

    @cached_property
    def data(self) -> list[BiasEntry]:  # type: ignore[override]
        groups, self.groups = self.groups or [], None
        entries: list[BiasEntry] = []
        for indices, token_ids, values in groups:
            pairs = list(zip(token_ids.tolist(), values.tolist(), strict=True))
            entries += [(index, *pair) for index in indices for pair in pairs]
        return sorted(entries, key=lambda entry: entry[0])

    def __len__(self) -> int:
        if self.groups is None:
            return len(self.data)
        return sum(len(group.indices) * len(group.token_ids) for group in self.groups)

    def __iter__(self) -> Iterator[BiasEntry]:
        return iter(self.data)

    def __copy__(self) -> "LazyBiasList":
        return LazyBiasList(self.data)


def group_bias(bias: Iterable[BiasEntry]) -> Sequence[BiasGroup]:
    """`Sampling.bias` as groups of rows that share a bias. Its cost does not depend on how large the biases are."""
    if isinstance(bias, LazyBiasList) and bias.groups is not None:
        return bias.groups
    by_row: defaultdict[int, dict[int, float]] = defaultdict(dict)
    for index, token_id, value in bias:
        by_row[index][token_id] = value
    arrays = {index: LogitBias(row) for index, row in by_row.items()}
    return [BiasGroup([index], each.token_ids, each.values) for index, each in arrays.items()]
