"""Biases and penalties. Only the logits of the tokens concerned are touched."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.launch import launch, let_next_start, wait_for_previous

ENTRY_WORDS = 8
"""Of each row: its row of `history`, the prompt's length, and how much history counts; the repetition, frequency and
presence penalties as float32; and the offsets, in the table, at which its (token, float32 bias) pairs begin and end."""

SPAN = 1024
_ENTRY = tl.constexpr(ENTRY_WORDS)


@triton.jit(do_not_specialize=["row_length"])
def _adjust(
    logits: tl.tensor,
    table: tl.tensor,
    history: tl.tensor,
    counts: tl.tensor,
    row_length: tl.tensor,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    entry, steps, row = table + tl.program_id(0) * _ENTRY, tl.arange(0, SPAN), tl.program_id(0).to(tl.int64) * VOCAB
    history += tl.load(entry).to(tl.int64) * row_length
    prompt_length, length, last_bias = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 7)
    repetition = tl.load(entry + 3).to(tl.float32, bitcast=True)
    frequency, presence = (
        tl.load(entry + 4).to(tl.float32, bitcast=True),
        tl.load(entry + 5).to(tl.float32, bitcast=True),
    )
    wait_for_previous(CHAINED)

    for first in range(tl.load(entry + 6), last_bias, 2 * SPAN):
        pairs, real = table + first + 2 * steps, first + 2 * steps < last_bias
        places, bias = logits + row + tl.load(pairs, real, 0), tl.load(pairs + 1, real, 0).to(tl.float32, bitcast=True)
        tl.store(places, tl.load(places, real) + bias, real)
    for first in range(0, length, SPAN):
        tl.store(counts + row + tl.load(history + first + steps, first + steps < length, 0), 0, first + steps < length)
    tl.debug_barrier()
    for first in range(prompt_length, length, SPAN):
        real = first + steps < length
        tl.atomic_add(counts + row + tl.load(history + first + steps, real, 0), 1, real, sem="relaxed")
    tl.debug_barrier()
    for first in range(0, length, SPAN):
        real = first + steps < length
        tokens = tl.load(history + first + steps, real, 0)
        count = tl.atomic_xchg(counts + row + tokens, -1, real, sem="relaxed")  # so one occurrence alone goes on
        seen = tl.load(logits + row + tokens, real & (count >= 0), 0.0)
        seen = tl.where(seen > 0, seen / repetition, seen * repetition) - frequency * count - presence * (count > 0)
        tl.store(logits + row + tokens, seen, real & (count >= 0))


def adjust(logits: Tensor, table: Tensor, history: Tensor) -> Tensor:
    """Returns a copy in float32."""
    (rows, vocab), adjusted = logits.shape, logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    counts = torch.empty_like(adjusted, dtype=torch.int32)
    launch(_adjust, (rows,), adjusted, table, history, counts, history.shape[1], vocab, SPAN, num_warps=8)
    return adjusted
