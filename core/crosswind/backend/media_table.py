"""The running requests' media items. They decide which embeddings a step needs, and each token's RoPE position."""

from collections.abc import Sequence

import numpy as np

from crosswind.backend.batch import Ints, Layout
from crosswind.backend.media import MediaChunk, MediaItem
from crosswind.backend.setup import Setup
from crosswind.backend.step import Admission


class MediaTable:
    """Under M-RoPE an image of h by w tokens takes only max(h, w) positions.

    So a later token's position is its index plus a negative delta, which transformers calls `rope_deltas`.
    The image's own tokens have three positions each. They use extra rows of the RoPE table, after `max_model_len`,
    which the model runner fills in each step. So no kernel knows about the three axes.
    """

    def __init__(self, setup: Setup) -> None:
        self._first_extra_row = setup.max_model_len
        self._items: dict[int, Sequence[MediaItem]] = {}  # of each row that has not yet computed them all
        self._deltas: dict[int, int] = {}  # of each row's tokens after its last image, unless it is 0

    def admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            if self._items or self._deltas:
                self._items.pop(admission.row, None)
                self._deltas.pop(admission.row, None)
            if admission.media:
                self._items[admission.row] = admission.media
                if delta := sum(map(_position_delta, admission.media)):
                    self._deltas[admission.row] = delta

    def apply(self, rows: Ints, layout: Layout) -> None:
        """Set the layout's `media`, `rope_rows` and `mrope_positions`."""
        if not (self._items or self._deltas):
            return
        deltas = np.array([self._deltas.get(row, 0) for row in rows.tolist()])
        rope_rows = layout.position_ids + deltas[layout.sequence_indices]
        chunks: list[MediaChunk] = []
        grids: list[tuple[Ints, Ints]] = []
        for sequence in [index for index, row in enumerate(rows.tolist()) if row in self._items]:
            end, stop = int(layout.input_lengths[sequence]), int(layout.q_lens[: sequence + 1].sum())
            start, shift = end - int(layout.q_lens[sequence]), stop - end  # from a position to an index in the batch
            items, delta = self._items[rows[sequence]], 0
            rope_rows[start + shift : stop] = np.arange(start, end)
            for item in items:
                if chunk := _chunk(item, sequence, start, end, shift):
                    chunks.append(chunk)
                    if item.grid:
                        row, column = np.divmod(np.arange(item.length)[chunk.embeddings], item.grid[1])
                        grids.append((chunk.tokens, item.start + delta + np.stack([0 * row, row, column], axis=1)))
                delta += _position_delta(item)
                rope_rows[max(item.end, start) + shift : stop] += _position_delta(item)
            if end >= items[-1].end:
                del self._items[rows[sequence]]
        layout.media = chunks
        if grids:
            tokens, layout.mrope_positions = map(np.concatenate, zip(*grids, strict=True))
            rope_rows[tokens] = self._first_extra_row + np.arange(len(tokens))
        if grids or deltas.any():
            layout.rope_rows = rope_rows


def _position_delta(item: MediaItem) -> int:
    return max(item.grid) - item.length if item.grid else 0


def _chunk(item: MediaItem, sequence: int, start: int, end: int, shift: int) -> MediaChunk | None:
    if item.end <= start or end <= item.start:
        return None
    positions = item.start + (np.arange(item.length) if item.offsets is None else item.offsets)
    inside = slice(*positions.searchsorted([start, end]).tolist())
    return MediaChunk(item, inside, sequence, positions[inside] + shift) if inside.start < inside.stop else None
