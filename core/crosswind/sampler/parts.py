"""Cuts a step's `Sampling` into parts of fewer rows, so that no float32 copy holds all of the step's logits."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from torch import Tensor

from crosswind.backend import Ints, Masks, Sampling, group_bias
from crosswind.backend.bias import LazyBiasList

ROWS_PER_PART = 256


def take_arrays(sampling: Sampling[Tensor], rows: slice | Ints) -> dict[str, Any]:
    """These rows of each host array, by its field's name. A slice gives views, and indices give copies."""
    values = {field.name: getattr(sampling, field.name) for field in fields(sampling)}
    return {name: each[rows] for name, each in values.items() if isinstance(each, np.ndarray)}


def slice_sampling(sampling: Sampling[Tensor], start: int, end: int) -> Sampling[Tensor]:
    """Every part asks for the step's largest `num_top`, so that the parts' results have one shape."""
    per_row = take_arrays(sampling, slice(start, end))
    per_row["num_top"] = np.full_like(per_row["num_top"], sampling.num_top.max())
    groups = [
        group._replace(indices=indices)
        for group in group_bias(sampling.bias)
        if (indices := [index - start for index in group.indices if start <= index < end])
    ]
    return replace(
        sampling,
        **per_row,
        bias=LazyBiasList.from_groups(groups),
        processors=[(index - start, process) for index, process in sampling.processors if start <= index < end],
        masks=sampling.masks and _take_masks(sampling.masks, start, end),
    )


def _take_masks(masks: Masks, start: int, end: int) -> Masks | None:
    first, last = np.searchsorted(masks.indices, [start, end])
    return Masks(masks.indices[first:last] - start, masks.bits[first:last]) if first < last else None
