"""The gated delta net's two recurrent steps. Each takes a sequence's tokens in order, in prefill as in decode.

`sequences` is [sequences, (first token, first draft, end)]. Drafts get outputs, but leave the stored state unchanged.
A sequence's slot is the first entry of its block table. At position 0 it starts from zeros, whatever the slot holds.
"""

import math

from numba import float32

from crosswind_cpu.kernels.compiler import Kernel, helper
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast, multiply_add
from crosswind_cpu.kernels.intrinsics.pointers import Pointer, load, stack_floats, store
from crosswind_cpu.kernels.rowwise import dot
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import load_up_to, silu, store_up_to

CHANNELS_PER_TASK = 256
_L2_EPS = 1e-6


@Kernel
def convolve(
    task: int,
    histories: Pointer,
    slot_stride: int,
    block_tables: Pointer,
    table_stride: int,
    sequences: Pointer,
    positions: Pointer,
    x: Pointer,
    stride: int,
    weight: Pointer,
    channels: int,
    width: int,
) -> None:
    """The causal convolution and SiLU, in place. `weight` is [channels, width], and a history [width - 1, channels]."""
    sequence, part = divmod(task, (channels + CHANNELS_PER_TASK - 1) // CHANNELS_PER_TASK)
    start, first_draft, end = sequences[3 * sequence], sequences[3 * sequence + 1], sequences[3 * sequence + 2]
    history, last = histories + block_tables[sequence * table_stride] * slot_stride, width - 1
    taps, window = stack_floats(width * LANES), stack_floats(width * LANES)  # the window has the oldest input first
    for channel in range(part * CHANNELS_PER_TASK, min((part + 1) * CHANNELS_PER_TASK, channels), LANES):
        count = channels - channel
        for j in range(width):
            for lane in range(LANES):
                taps[j * LANES + lane] = weight[(channel + lane) * width + j] if lane < count else float32(0)
        for j in range(last):
            stored = load_up_to(history + (j * channels + channel), count, 0.0)
            store(window + j * LANES, stored if positions[start] else broadcast(0.0, LANES))
        for token in range(start, end):
            values = x + (token * stride + channel)
            store(window + last * LANES, load_up_to(values, count, 0.0))
            sums = load(window, LANES) * load(taps, LANES)
            for j in range(1, width):
                sums = multiply_add(load(window + j * LANES, LANES), load(taps + j * LANES, LANES), sums)
                store(window + (j - 1) * LANES, load(window + j * LANES, LANES))
            store_up_to(values, count, silu(sums))
            if token == first_draft - 1:
                for j in range(last):
                    store_up_to(history + (j * channels + channel), count, load(window + j * LANES, LANES))


@helper
def _step(
    out: Pointer,
    state: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    decay: float,
    beta: float,
    key_size: int,
    value_size: int,
) -> None:
    """One token of one head: S = decay * S;  S += outer(k, beta * (v - S.T @ k));  out = S.T @ q."""
    query_factor = float32(1 / math.sqrt((dot(query, query, key_size) + _L2_EPS) * key_size))
    key_factor = float32(1 / math.sqrt(dot(key, key, key_size) + _L2_EPS))
    update, result = stack_floats(value_size), stack_floats(value_size)
    for j in range(value_size):
        update[j] = result[j] = 0.0
    for i in range(key_size):
        row, k = state + i * value_size, key[i] * key_factor
        for j in range(value_size):
            update[j] += k * row[j]
    for j in range(value_size):
        update[j] = beta * (value[j] - decay * update[j])
    for i in range(key_size):
        row, k, q = state + i * value_size, key[i] * key_factor, query[i] * query_factor
        for j in range(value_size):
            row[j] = decay * row[j] + k * update[j]
            result[j] += q * row[j]
    for j in range(value_size):
        out[j] = result[j]


@Kernel
def delta_rule(
    task: int,
    states: Pointer,
    slot_stride: int,
    block_tables: Pointer,
    table_stride: int,
    sequences: Pointer,
    positions: Pointer,
    qkv: Pointer,
    stride: int,
    out: Pointer,
    gates: Pointer,
    decay_log: Pointer,
    decay_bias: Pointer,
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
) -> None:
    """A task is one value head of one sequence. `gates` is [tokens, (beta's input, the decay's input), value heads]."""
    sequence, head = divmod(task, value_heads)
    start, first_draft, end = sequences[3 * sequence], sequences[3 * sequence + 1], sequences[3 * sequence + 2]
    size, key_head = key_size * value_size, head // (value_heads // key_heads)
    state, scratch = states + (block_tables[sequence * table_stride] * slot_stride + head * size), stack_floats(size)
    if positions[start] == 0:
        for index in range(size):
            state[index] = 0.0
    for token in range(start, end):
        if token == first_draft:
            for index in range(size):
                scratch[index] = state[index]
            state = scratch
        row, head_gates = qkv + token * stride, gates + (2 * token * value_heads + head)
        query, key = row + key_head * key_size, row + (key_heads + key_head) * key_size
        value = row + (2 * key_heads * key_size + head * value_size)
        decay_input = head_gates[value_heads] + decay_bias[head]
        softplus = max(decay_input, 0.0) + math.log1p(math.exp(-abs(decay_input)))
        decay, beta = math.exp(-math.exp(decay_log[head]) * softplus), 1 / (1 + math.exp(-head_gates[0]))
        result = out + (token * value_heads + head) * value_size
        _step(result, state, query, key, value, float32(decay), float32(beta), key_size, value_size)
