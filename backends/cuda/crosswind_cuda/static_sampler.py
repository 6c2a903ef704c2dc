"""The LM head, penalties, masks and sampling on fixed buffers, so that a CUDA graph can replay them."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Ints, Masks, Sampling
from crosswind.runtime import Decoder, TorchDevice
from crosswind_cuda.kernels.penalties import ENTRY_WORDS, adjust
from crosswind_cuda.kernels.sampling import draw
from crosswind_cuda.sampler import adjustments, mask_offsets
from crosswind_cuda.static_forward import StaticForward

MAX_BIASES = 1 << 14
MAX_ADJUSTED_ROWS = 64  # a graph with penalties keeps two more copies of the logits for as long as it lives


@dataclass(frozen=True, order=True)
class SamplerKey:
    rows: int
    masked: bool
    adjusted: bool
    """Whether it has biases or penalties."""


class StaticSampler:
    def __init__(self, forward: StaticForward, history: Tensor, vocab_size: int, device: TorchDevice) -> None:
        self._forward, self._history, self._device = forward, history, device
        self._max_rows = rows = forward.row_sizes[-1]
        self._masks = history.new_zeros(rows * (1 - -vocab_size // 32))
        self._offsets: Ints = np.zeros(0, np.int32)  # as last uploaded to the start of `_masks`
        self._adjustments = history.new_zeros(rows * ENTRY_WORDS + 2 * MAX_BIASES)
        self.results = history.new_zeros(rows, 2)
        """Each token, and the bits of its logprob."""

    def graph_keys(self) -> list[SamplerKey]:
        keys = itertools.starmap(SamplerKey, itertools.product(self._forward.row_sizes, (False, True), (False, True)))
        return sorted((key for key in keys if key.rows <= MAX_ADJUSTED_ROWS or not key.adjusted), reverse=True)

    def supports(self, sampling: Sampling[Tensor]) -> bool:
        if not len(sampling.rows) or sampling.processors:
            return False
        return sampling.plain or (sampling.num_top.max() < 0 and len(sampling.bias) <= MAX_BIASES)

    def upload(self, sampling: Sampling[Tensor], rows: int) -> SamplerKey:
        if sampling.masks:
            self._upload_masks(sampling.masks, rows)
        if not sampling.plain:
            self._device.upload_into(self._adjustments, adjustments(sampling, rows))
        return SamplerKey(rows, sampling.masks is not None, not sampling.plain)

    def run(self, key: SamplerKey, decoder: Decoder, count: int | None = None) -> None:
        """Outside a graph, `count` leaves out the padding."""
        logits, raw = decoder.logits(self._forward.hidden[: count or key.rows]), None
        if key.adjusted:
            logits, raw = adjust(logits, self._adjustments, self._history), logits
        masks = self._masks if key.masked else None
        draw(logits, self._forward.records(key.rows), self.results, self._history, masks, raw)

    def _upload_masks(self, masks: Masks, rows: int) -> None:
        offsets, bits = mask_offsets(masks, rows, start=self._max_rows), masks.bits.reshape(-1)
        if not np.array_equal(offsets, self._offsets):
            self._device.upload_into(self._masks, offsets)
            self._offsets = offsets
        target = self._masks[self._max_rows : self._max_rows + len(bits)]
        if (source := torch.from_numpy(bits)).is_pinned():
            target.copy_(source, non_blocking=True)
        else:
            self._device.upload_into(target, bits)
