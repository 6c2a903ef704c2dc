"""Plans a step for the gated delta net's kernels, on the host.

A *segment* is a run of one sequence's tokens. A few tokens form one short segment, which is computed token by token.
A longer sequence is cut into chunks for the tensor cores, and only its drafts form a short segment. The kernels find
everything in one int32 array, and each program takes every n-th segment, so any grid is valid for any batch:

    header    the number of short segments; a spare word; the number of long sequences; the number of all segments
    segments  the short ones; each long sequence's first chunk, longest sequence first; and then the other chunks
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crosswind.backend import GatedDeltaSpec, Ints, Layout
from crosswind_cuda.work_list import WorkList

HEADER, SEGMENT = 4, 6
FIRST, COUNT, SLOT, POSITION, BEFORE, KEPT = range(SEGMENT)
"""A segment's first token in the batch, its tokens, its state's slot, and its first token's position. BEFORE is the
number of the sequence's tokens that precede it in this step. KEPT is the number of the sequence's tokens that are not
drafts, or 0 if this is not the sequence's first segment."""

CHUNK = 64
MAX_SHORT_TOKENS = 8
MAX_SHORT_PROGRAMS = 64  # in a graph with prompts, where more would mostly find no segment, and take time to start


class DeltaPlanner:
    """In its work lists, `decode_programs` is the grid for short segments, and `prefill_programs` that for chunks."""

    def __init__(self, spec: GatedDeltaSpec, chunked: bool) -> None:
        # Only a sequence's first segment may need the convolution's stored inputs, since it also replaces them.
        self._max_short = max(MAX_SHORT_TOKENS, spec.conv_width) if chunked else 1 << 30

    def plan(self, layout: Layout) -> WorkList:
        counts = layout.q_lens
        kept = counts if layout.draft_counts is None else counts - layout.draft_counts
        short: Ints = np.zeros((len(counts), SEGMENT), np.int32)
        chunks = short[:0]
        short[:, FIRST], short[:, COUNT], short[:, KEPT] = counts.cumsum() - counts, counts, kept
        short[:, SLOT], short[:, POSITION] = layout.block_tables[:, 0], layout.input_lengths - counts
        (long,) = (kept > self._max_short).nonzero()
        if len(long):
            chunks = _chunks(short[long[(-kept[long]).argsort()]])
            short[long] = _skip(short[long], kept[long])
            short = short[short[:, COUNT] > 0]
        header = (len(short), 0, len(long), len(short) + len(chunks))
        words = np.concatenate([header, short, chunks], axis=None, dtype=np.int32)
        return WorkList(words, len(short), len(chunks), has_parts=False)

    def fits(self, layout: Layout) -> bool:
        return True

    def max_words(self, tokens: int, sequences: int) -> int:
        return HEADER + SEGMENT * (2 * sequences + tokens // CHUNK)

    def plan_for_graph(self, layouts: Sequence[Layout], tokens: int) -> list[WorkList]:
        return [self.plan(layout) for layout in layouts]

    def graph_plan(self, words: Any, tokens: int, has_prefill: bool) -> WorkList:
        chunks = tokens // CHUNK + 2 if has_prefill and tokens > self._max_short else 0
        short = min(tokens, MAX_SHORT_PROGRAMS) if has_prefill else tokens
        return WorkList(words, short, chunks, has_parts=False)


def _chunks(sequences: Ints) -> Ints:
    """Cuts the kept tokens of segments that are whole sequences. Their first chunks come first, in the same order."""
    offsets = np.arange(0, sequences[:, KEPT].max(), CHUNK)
    number, owner = (offsets[:, None] < sequences[:, KEPT]).nonzero()
    chunks = _skip(sequences[owner], offsets[number])
    chunks[:, COUNT] = np.minimum(sequences[owner, KEPT] - offsets[number], CHUNK)
    return chunks


def _skip(sequences: Ints, tokens: Ints) -> Ints:
    """What is left of each after that many tokens."""
    rest = sequences.copy()
    rest[:, [FIRST, POSITION, BEFORE]] += tokens[:, None]
    rest[:, COUNT] -= tokens
    rest[tokens > 0, KEPT] = 0
    return rest
