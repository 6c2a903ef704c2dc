"""The LoRA term for tokens of many adapters, in any order: x times A, and that times B.

LoRA ranks are small, so a tile of tokens makes one pass for each slot among them, and keeps that slot's rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crosswind.runtime import Adapters
from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.kernels.matmul import store_tile
from crosswind_cuda.kernels.rowwise import empty_padded, is_gated
from crosswind_cuda.tiles import GATED, Epilogue, adapter_tile

MAX_PARTS = 4


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    slots: tl.tensor,
    low_rank: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    STEPS: tl.constexpr = (INPUTS + SPLITS * BLOCK - 1) // (SPLITS * BLOCK)
    rows, slot, split = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1), tl.program_id(2) % SPLITS
    columns = tl.program_id(2) // SPLITS * COLUMNS + tl.arange(0, COLUMNS)
    wait_for_previous()
    own = tl.load(slots + rows, rows < tokens, -1) == slot
    if tl.max(own.to(tl.int32)) > 0:
        result = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for step in range(STEPS):
            inputs = (split * STEPS + step) * BLOCK + tl.arange(0, BLOCK)[None, :]
            left = tl.load(x + rows[:, None].to(tl.int64) * INPUTS + inputs, own[:, None] & (inputs < INPUTS), 0.0)
            pointers = a + (slot * WIDTH + columns)[:, None].to(tl.int64) * INPUTS + inputs
            right = tl.load(pointers, (columns < WIDTH)[:, None] & (inputs < INPUTS), 0.0)
            result = tl.dot(left, right.T, result, input_precision="ieee")
        pointers = low_rank + (split * tokens + rows)[:, None] * WIDTH + columns[None, :]
        tl.store(pointers, result, own[:, None] & (columns < WIDTH)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    low_rank: tl.tensor,
    b: tl.tensor,
    slots: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    FIRST_END: tl.constexpr,
    SECOND_END: tl.constexpr,
    THIRD_END: tl.constexpr,
    LORA_RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    EPILOGUE: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    left, rows = tl.program_id(0) * BLOCK, tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    outputs = left + tl.arange(0, BLOCK)
    if is_gated(EPILOGUE):  # gate and up are interleaved in the base's output, but not in B
        parts, b_rows = outputs % 2, outputs // 2 + outputs % 2 * FIRST_END
    else:
        parts, b_rows = (outputs >= FIRST_END).to(tl.int32) + (outputs >= SECOND_END) + (outputs >= THIRD_END), outputs
    wait_for_previous()
    own = tl.load(slots + rows, rows < tokens, -1).to(tl.int32)
    mask = (rows < tokens)[:, None] & (outputs < OUTPUTS)[None, :]
    result = tl.load(base + rows[:, None].to(tl.int64) * OUTPUTS + outputs[None, :], mask, 0.0).to(tl.float32)
    lowest, highest = tl.min(tl.where(own < 0, 1 << 30, own)), tl.max(own)
    # `low_rank` has LORA_RANK columns for each part (q, k and v, say). A tile reads those of its own parts.
    start, end = tl.min(parts) * LORA_RANK, tl.minimum((tl.max(parts) + 1) * LORA_RANK, WIDTH)
    for first in range(start // COLUMNS, tl.cdiv(end, COLUMNS)):
        columns = first * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        summed = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for split in tl.static_range(SPLITS):
            pointers = low_rank + (split * tokens + rows)[:, None] * WIDTH + columns
            summed += tl.load(pointers, (own >= 0)[:, None] & (columns < WIDTH), 0.0)
        within = columns - parts[:, None] * LORA_RANK
        wanted = (within >= 0) & (within < LORA_RANK) & (outputs < OUTPUTS)[:, None]
        for slot in range(lowest, highest + 1):
            factor = tl.load(b + (slot * OUTPUTS + b_rows)[:, None].to(tl.int64) * LORA_RANK + within, wanted, 0.0)
            taken = tl.where((own == slot)[:, None], summed, 0.0).to(factor.dtype)
            result = tl.dot(taken, factor.T, result, input_precision="ieee")
    store_tile(result, None, out, rows, rows < tokens, left, OUTPUTS, EPILOGUE)


def add_adapters(base: Tensor, x: Tensor, adapters: Adapters, slots: Tensor, epilogue: Epilogue) -> Tensor:
    """`base` plus the adapters' term for `x`, in place. A gated epilogue returns a new tensor."""
    (tokens, inputs), (count, outputs, lora_rank), width = x.shape, adapters.b.shape, adapters.a.shape[1]
    tile, gated = adapter_tile(tokens, x.element_size()), epilogue in GATED
    low_rank = x.new_empty((tile.splits, tokens, width), dtype=torch.float32)
    token_tiles, columns = -(-tokens // tile.tokens), min(max(triton.next_power_of_2(width), 16), 64)
    launch(
        _shrink,
        (token_tiles, count, tile.splits * -(-width // columns)),
        *(x, adapters.a, slots, low_rank, tokens, inputs, width, tile.splits, tile.tokens, columns, tile.inputs),
        num_stages=tile.stages,
    )
    out = empty_padded(base, tokens, outputs // 2) if gated else base
    ends = (*adapters.ends, outputs, outputs)[: MAX_PARTS - 1]
    launch(
        _expand,
        (-(-outputs // tile.outputs), token_tiles),
        *(
            low_rank,
            adapters.b,
            slots,
            base,
            out,
            tokens,
            outputs,
            *ends,
            lora_rank,
            width,
            epilogue if gated else "store",
        ),
        *(tile.splits, tile.tokens, min(columns, 32) if gated else 16, tile.outputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
