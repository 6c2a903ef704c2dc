"""The reference sampler, with the draw done by the Triton kernels."""

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Ints, Masks, Sampling
from crosswind.runtime import Sampler, noise_keys
from crosswind_cuda.kernels.sampling import RECORD_WORDS, draw

RECORD = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("keys", "u4", 2), ("place", "i8")]
)


def sampling_records(sampling: Sampling[Tensor], rows: int, places: Ints | int) -> Ints:
    """[rows, RECORD_WORDS] as the kernels read it. Rows past the batch are greedy, and their tokens go nowhere."""
    records = np.zeros(rows, RECORD)
    records["place"] = -1
    real = records[: len(sampling.rows)]
    real["place"] = places
    if sampling.temperature.any():
        real["temperature"], real["top_k"] = sampling.temperature, sampling.top_k
        real["top_p"], real["min_p"] = sampling.top_p, sampling.min_p
        real["keys"] = noise_keys(sampling.seeds, sampling.positions)
    return records.view(np.int32).reshape(rows, RECORD_WORDS)


def write_mask_table(masks: Masks, table: Ints) -> None:
    """As `draw` reads it. `table` has room for an offset for each row of logits, and then for the bits."""
    rows = len(table) - masks.bits.size
    table[:rows], table[rows:] = 0, masks.bits.ravel()
    table[masks.indices] = rows + np.arange(len(masks.indices)) * masks.bits.shape[1]


class CudaSampler(Sampler):
    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        rows = logits.shape[0]
        records = self.to_device(sampling_records(sampling, rows, -1))
        results, masks = logits.new_empty((rows, 2), dtype=torch.int32), None
        if sampling.masks:
            table = np.empty(rows + sampling.masks.bits.size, np.int32)
            write_mask_table(sampling.masks, table)
            logits, masks = logits.clone(), self.to_device(table)
        draw(logits.contiguous(), records, results, sampling.history, masks)
        return results[:, 0], results[:, 1].view(torch.float32)
