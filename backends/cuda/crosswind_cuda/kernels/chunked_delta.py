"""The gated delta rule for prompts, on tensor cores. `gated_delta.py` describes the tensors.

Within a chunk, let G be the running sum of the log decays, and D[i, j] = exp(G[i] - G[j]) for j <= i. The tokens'
updates U depend on one another through a triangular system, which does not involve the state S:

    T = inverse(I + strictly_lower(beta * K @ K.T * D)) * beta.T      P = Q @ K.T * D

`_solve_chunks` computes those two for all chunks at once. `_scan_chunks` then takes a sequence's chunks in order:

    U = T @ (V - exp(G) * K @ S)      O = exp(G) * Q @ S + P @ U      S = exp(G[-1]) * S + K.T @ (exp(G[-1] - G) * U)
"""

import torch
import triton
import triton.language as tl

from crosswind.backend import GatedDeltaSpec
from crosswind_cuda import delta_segments, gpu
from crosswind_cuda.kernels.gated_delta import DeltaTensors, beta_and_log_decay, head_shape, load_segment
from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous

CHUNK = tl.constexpr(delta_segments.CHUNK)
LOG2_CHUNK = tl.constexpr(delta_segments.CHUNK.bit_length() - 1)
SCAN_VALUES = 64
MAX_SCAN_PROGRAMS = 16  # they need so much shared memory that even those with no sequence run only a few at a time


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + the part of `lower` below the diagonal, from that of ever larger blocks on the diagonal.

    [[A, 0], [C, B]] has the inverse [[A', 0], [-B' C A', B']]. The entries are at most about 1, so float16 suits them.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    distance = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(distance == 1, -lower, 0.0)).to(tl.float16)
    for level in tl.static_range(1, LOG2_CHUNK):
        corners = tl.where(distance >> level == 1, lower, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, corners).to(tl.float16), inverse).to(tl.float16)
    return inverse


@triton.jit
def _solve_chunks(
    work: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    decay_log: tl.tensor,
    decay_bias: tl.tensor,
    solved: tl.tensor,
    totals: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """For each token and head, `solved` gets a row of T and a row of P, and `totals` gets G."""
    launch_dependents()
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    CHANNELS: tl.constexpr = 2 * ALL_KEYS + VALUE_HEADS * VALUE_SIZE
    head, rows, keys = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :]
    key_columns = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + keys
    rate, bias = tl.exp(tl.load(decay_log + head)), tl.load(decay_bias + head)
    for index in tl.range(tl.load(work) + tl.program_id(1), tl.load(work + 3), tl.num_programs(1), disable_licm=True):
        first, count, _, _, _, _ = load_segment(work, index)
        valid = rows < count
        wait_for_previous()
        queries = mixed + first * CHANNELS + (rows[:, None] * CHANNELS + key_columns)
        query = tl.load(queries, valid[:, None] & (keys < KEY_SIZE), 0.0)
        key = tl.load(queries + ALL_KEYS, valid[:, None] & (keys < KEY_SIZE), 0.0)
        gate_inputs = gates + (first + tl.minimum(rows, count - 1)) * 2 * VALUE_HEADS + head
        beta, log_decay = beta_and_log_decay(gate_inputs, rate, bias, VALUE_HEADS)
        total = tl.cumsum(log_decay)
        tl.store(totals + (first + rows) * VALUE_HEADS + head, total, valid)
        decay = tl.exp(tl.where(rows[:, None] >= rows[None, :], total[:, None] - total[None, :], -float("inf")))
        targets = solved + (first * VALUE_HEADS + head) * 2 * CHUNK + (rows[:, None] * VALUE_HEADS * 2 * CHUNK + rows)
        tl.store(targets + CHUNK, tl.dot(query, key.T) * decay, valid[:, None])
        inverse = _invert(tl.dot(key, key.T) * decay * beta[:, None])
        tl.store(targets, inverse * beta[None, :], valid[:, None])
    if tl.program_id(1) == 0:
        wait_for_previous()


@triton.jit
def _scan_chunks(
    work: tl.tensor,
    mixed: tl.tensor,
    solved: tl.tensor,
    totals: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program has `VALUES` columns of one head's state.

    Everything is transposed, so that each product's result is the next one's left operand, and stays in registers.
    """
    launch_dependents()
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    ALL_VALUES: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * ALL_KEYS + ALL_VALUES
    head, rows, keys = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :]
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    in_key, in_value = keys < KEY_SIZE, values < VALUE_SIZE
    dtype = mixed.dtype.element_ty
    query_offsets = rows[:, None] * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + keys
    value_offsets = rows[:, None] * CHANNELS + 2 * ALL_KEYS + head * VALUE_SIZE + values
    solved_offsets = (rows[:, None] * VALUE_HEADS + head) * 2 * CHUNK + rows
    for sequence in tl.range(tl.program_id(2), tl.load(work + 2), tl.num_programs(2), disable_licm=True):
        first, _, slot, position, _, kept = load_segment(work, tl.load(work) + sequence)
        stored = states + (slot * SLOT_STRIDE + head * KEY_SIZE * VALUE_SIZE) + (keys * VALUE_SIZE + values[:, None])
        wait_for_previous()
        state = tl.load(stored, in_key & in_value[:, None] & (position > 0), 0.0)
        for offset in tl.range(0, kept, CHUNK, num_stages=STAGES):
            token, valid = first + offset, rows < kept - offset
            query = tl.load(mixed + token * CHANNELS + query_offsets, valid[:, None] & in_key, 0.0)
            key = tl.load(mixed + token * CHANNELS + ALL_KEYS + query_offsets, valid[:, None] & in_key, 0.0)
            value = tl.load(mixed + token * CHANNELS + value_offsets, valid[:, None] & in_value, 0.0)
            inverse = tl.load(solved + token * VALUE_HEADS * 2 * CHUNK + solved_offsets, valid[:, None], 0.0)
            scores = tl.load(solved + token * VALUE_HEADS * 2 * CHUNK + CHUNK + solved_offsets, valid[:, None], 0.0)
            total = tl.load(totals + token * VALUE_HEADS + (rows * VALUE_HEADS + head), valid, 0.0)[None, :]
            last, decay, rounded = tl.min(total, 1, keep_dims=True), tl.exp(total), state.to(dtype)  # G only falls
            updates = tl.dot((value.T - tl.dot(rounded, key.T) * decay).to(dtype), inverse.T)
            output = tl.dot(updates.to(dtype), scores.T, tl.dot(rounded, query.T) * decay)
            state = tl.dot((updates * tl.exp(last - total)).to(dtype), key, state * tl.exp(last))
            targets = out + token * ALL_VALUES + (rows[:, None] * ALL_VALUES + head * VALUE_SIZE + values)
            tl.store(targets, output.to(dtype).T, valid[:, None] & in_value)
        tl.store(stored, state, in_key & in_value[:, None])
    if tl.program_id(2) == 0:
        wait_for_previous()


def chunked_delta(tensors: DeltaTensors, programs: int, spec: GatedDeltaSpec) -> None:
    """Computes the chunks' outputs, and updates their sequences' states. The activations must have 16 bits."""
    work, mixed, gates, decay_log, decay_bias, states, out = tensors
    heads, shape = spec.value_heads, head_shape(spec)
    solved = mixed.new_empty(len(mixed), heads, 2, CHUNK.value)
    totals = mixed.new_empty(len(mixed), heads, dtype=torch.float32)
    arguments = work, mixed, gates, decay_log, decay_bias, solved, totals
    launch(_solve_chunks, (heads, programs), *arguments, *shape, num_stages=1)
    launch(
        _scan_chunks,
        (-(-spec.value_size // SCAN_VALUES), heads, min(programs, MAX_SCAN_PROGRAMS)),
        *(work, mixed, solved, totals, states, out, states.stride(0), *shape, SCAN_VALUES),
        2 if gpu.current().hopper else 1,
    )
