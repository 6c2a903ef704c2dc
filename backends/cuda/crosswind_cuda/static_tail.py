"""The second half of a step on fixed buffers: the head, penalties and masks, the draw, and writing the new tokens."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Ints, Masks, Sampling
from crosswind.runtime import Decoder, TorchDevice
from crosswind_cuda.kernels.adjust import ENTRY_WORDS, adjust
from crosswind_cuda.kernels.sampling import draw
from crosswind_cuda.sampler import adjustments, mask_offsets
from crosswind_cuda.static_step import StaticStep

MOST_BIASES = 1 << 14
MOST_ADJUSTED_ROWS = 64  # in a graph, which keeps two more copies of their logits for good


@dataclass(frozen=True, order=True)
class Tail:
    rows: int
    masked: bool
    adjusted: bool
    """Whether it has biases or penalties."""


class StaticTail:
    def __init__(self, step: StaticStep, history: Tensor, vocab_size: int, device: TorchDevice) -> None:
        self._step, self._history, self._device = step, history, device
        self._most_rows = rows = step.row_sizes[-1]
        self._masks = history.new_zeros(rows * (1 - -vocab_size // 32))
        self._offsets: Ints = np.zeros(0, np.int32)  # as they stand at the head of the masks
        self._adjustments = history.new_zeros(rows * ENTRY_WORDS + 2 * MOST_BIASES)
        self.results = history.new_zeros(rows, 2)
        """Each token, and the bits of its logprob."""

    def worth_graphs(self) -> list[Tail]:
        tails = itertools.starmap(Tail, itertools.product(self._step.row_sizes, (False, True), (False, True)))
        return [tail for tail in tails if tail.rows <= MOST_ADJUSTED_ROWS or not tail.adjusted]

    def serves(self, sampling: Sampling[Tensor]) -> bool:
        if not len(sampling.rows) or sampling.plain:
            return len(sampling.rows) > 0
        return not sampling.processors and sampling.num_top.max() < 0 and len(sampling.bias) <= MOST_BIASES

    def upload(self, sampling: Sampling[Tensor], rows: int) -> Tail:
        if sampling.masks:
            self._upload_masks(sampling.masks, rows)
        if not sampling.plain:
            self._device.upload_into(self._adjustments, adjustments(sampling, rows))
        return Tail(rows, sampling.masks is not None, not sampling.plain)

    def run(self, tail: Tail, decoder: Decoder, count: int | None = None) -> None:
        """Outside a graph, `count` leaves out the padding."""
        logits, raw = decoder.logits(self._step.hidden[: count or tail.rows]), None
        if tail.adjusted:
            logits, raw = adjust(logits, self._adjustments, self._history), logits
        masks = self._masks if tail.masked else None
        draw(logits, self._step.records(tail.rows), self.results, self._history, masks, raw)

    def _upload_masks(self, masks: Masks, rows: int) -> None:
        offsets, bits = mask_offsets(masks, rows, start=self._most_rows), masks.bits.reshape(-1)
        if not np.array_equal(offsets, self._offsets):
            self._device.upload_into(self._masks, offsets)
            self._offsets = offsets
        target = self._masks[self._most_rows : self._most_rows + len(bits)]
        if (source := torch.from_numpy(bits)).is_pinned():
            target.copy_(source, non_blocking=True)
        else:
            self._device.upload_into(target, bits)
