"""Biases and penalties. Only the logits of the tokens concerned are touched."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.kernels.sampling import load_float

ENTRY_WORDS = 8
"""For each row: its row of `history`, the prompt's length, and the number of tokens to count; the repetition,
frequency and presence penalties as float32; and the offsets where its (token, float32 bias) pairs begin and end."""

_ENTRY, BLOCK = tl.constexpr(ENTRY_WORDS), tl.constexpr(1024)


@triton.jit(do_not_specialize=["row_length"])
def _adjust(
    logits: tl.tensor,
    table: tl.tensor,
    history: tl.tensor,
    counts: tl.tensor,
    row_length: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    launch_dependents()
    entry, lanes, row = table + tl.program_id(0) * _ENTRY, tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * VOCAB
    history += tl.load(entry).to(tl.int64) * row_length
    prompt_length, length, last_bias = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 7)
    repetition, frequency, presence = load_float(entry + 3), load_float(entry + 4), load_float(entry + 5)
    wait_for_previous()

    for first in range(tl.load(entry + 6), last_bias, 2 * BLOCK):
        pairs, valid = table + first + 2 * lanes, first + 2 * lanes < last_bias
        pointers, bias = (
            logits + row + tl.load(pairs, valid, 0),
            tl.load(pairs + 1, valid, 0).to(tl.float32, bitcast=True),
        )
        tl.store(pointers, tl.load(pointers, valid) + bias, valid)
    for first in range(0, length, BLOCK):
        tl.store(counts + row + tl.load(history + first + lanes, first + lanes < length, 0), 0, first + lanes < length)
    tl.debug_barrier()
    for first in range(prompt_length, length, BLOCK):
        valid = first + lanes < length
        tl.atomic_add(counts + row + tl.load(history + first + lanes, valid, 0), 1, valid, sem="relaxed")
    tl.debug_barrier()
    for first in range(0, length, BLOCK):
        valid = first + lanes < length
        tokens = tl.load(history + first + lanes, valid, 0)
        count = tl.atomic_xchg(counts + row + tokens, -1, valid, sem="relaxed")  # only one occurrence gets it
        seen = tl.load(logits + row + tokens, valid & (count >= 0), 0.0)
        seen = tl.where(seen > 0, seen / repetition, seen * repetition) - frequency * count - presence * (count > 0)
        tl.store(logits + row + tokens, seen, valid & (count >= 0))


def adjust(logits: Tensor, table: Tensor, history: Tensor) -> Tensor:
    """Returns a copy in float32."""
    (rows, vocab), adjusted = logits.shape, logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    counts = torch.empty_like(adjusted, dtype=torch.int32)
    launch(_adjust, (rows,), adjusted, table, history, counts, history.shape[1], vocab, num_warps=8)
    return adjusted
