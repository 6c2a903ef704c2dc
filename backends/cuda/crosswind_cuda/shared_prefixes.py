"""Finds the decoding sequences whose block tables begin alike, so that attention reads those blocks once for all."""

from typing import NamedTuple

import numpy as np

from crosswind.backend import Ints, Layout

MIN_PREFIX_TOKENS = 256  # below this, writing and merging a part costs about what reading the prefix again would


class SharedPrefixes(NamedTuple):
    order: Ints
    """The sequences, with the members of each group side by side."""
    firsts: Ints
    """Where in `order` each group starts."""
    sizes: Ints
    lengths: Ints
    """The tokens in each group's prefix. Every member has at least one token after it."""


def find_shared_prefixes(
    layout: Layout, sequences: Ints, block_size: int, unit: int, min_saved_tokens: int
) -> SharedPrefixes | None:
    """Lengths are multiples of `unit`. None if sharing would save fewer reads than it is worth."""
    if len(sequences) <= 2:
        return None
    lengths = layout.input_lengths[sequences]
    probe = -(-MIN_PREFIX_TOKENS // block_size) - 1
    (candidates,) = (lengths > MIN_PREFIX_TOKENS).nonzero()
    if len(candidates) < 2 or len(set(layout.block_tables[sequences[candidates], probe].tolist())) == len(candidates):
        return None

    # Sorted as byte strings, tables with a common start are neighbours, and a group's prefix is their shortest match.
    tables = layout.block_tables[sequences]
    order = tables.view(f"V{tables.strides[0]}").ravel().argsort()
    tables, lengths = tables[order], lengths[order]
    common = np.logical_and.accumulate(tables[1:] == tables[:-1], axis=1).sum(axis=1) * block_size
    common = np.minimum(common, np.minimum(lengths[1:], lengths[:-1]) - 1) // unit * unit
    depths = np.sort(common[common >= MIN_PREFIX_TOKENS])
    if not len(depths):
        return None
    # A short prefix that all have, such as a system prompt, must not hide long ones that groups have.
    options = [_group(sequences[order], common, depth) for depth in {depths[0], depths[len(depths) // 2]}]
    best = max(options, key=_saved_tokens)
    return best if _saved_tokens(best) >= min_saved_tokens else None


def _group(order: Ints, common: Ints, depth: int) -> SharedPrefixes:
    linked = common >= depth
    firsts, lasts = np.diff(linked, prepend=False, append=False).nonzero()[0].reshape(-1, 2).T
    lengths = np.minimum.reduceat(np.where(linked, common, common.max()), firsts)
    return SharedPrefixes(order, firsts, lasts - firsts + 1, lengths)


def _saved_tokens(prefixes: SharedPrefixes) -> int:
    """The prefill tile's pass over a prefix is counted as two reads."""
    return int(((prefixes.sizes - 2) * prefixes.lengths).sum())
