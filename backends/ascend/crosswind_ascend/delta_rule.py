"""The gated delta rule, for one token of each sequence or for several. Each has a fused form and a plain one.

Inputs are float32. Queries and keys are [tokens, key heads, key size] and have length 1. Values and outputs are
[tokens, value heads, value size], and `log_decay` and `beta` [tokens, value heads]. A state is [value heads, value
size, key size], as the fused ops have it: the transpose of the reference's.
"""

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from crosswind.backend import GatedDeltaSpec
from crosswind_ascend.self_check import passes_self_check, random

CHUNK = 64


def fused_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, pool: Tensor, slots: Tensor
) -> Tensor:
    """Updates the states `pool[slots]` in place, in float32. The op takes no more tokens than the pool has slots."""
    query, key, value, beta = (each.bfloat16().contiguous() for each in (query, key, value, beta))
    slots = slots.int()
    return torch_npu.npu_recurrent_gated_delta_rule(
        query,
        key,
        value,
        pool,
        beta=beta,
        scale=query.shape[2] ** -0.5,
        actual_seq_lengths=torch.ones_like(slots),
        ssm_state_indices=slots,
        g=log_decay.contiguous(),
    )


def plain_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each sequence's new state."""
    # The value heads that share a key head get an axis of their own, and each vector is a matrix of one column.
    query, key = query[:, :, None, :, None] * query.shape[2] ** -0.5, key[:, :, None, :, None]
    value, decay, beta, state = (
        each.unflatten(1, (key.shape[1], -1))
        for each in (value[..., None], log_decay.exp()[..., None, None], beta[..., None, None], state)
    )
    state = state * decay
    state.addcmul_(beta * (value - state @ key), key.mT)
    return (state @ query)[..., 0].flatten(1, 2), state.flatten(1, 2)


def fused_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each sequence's last state, which the op rounds to bfloat16."""
    query, key, value, beta, state = (each.bfloat16().contiguous() for each in (query, key, value, beta, state))
    output, state = torch_npu.npu_chunk_gated_delta_rule(
        query,
        key,
        value,
        beta=beta,
        initial_state=state,
        actual_seq_lengths=lengths,
        scale=query.shape[2] ** -0.5,
        g=log_decay.contiguous(),
    )
    return output, state.float()


def plain_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """As `fused_chunks`, but in float32, and one sequence at a time."""
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], dim=1) for each in (query, key))
    by_token = query * query.shape[2] ** -0.5, key, value, log_decay[..., None], beta[..., None]
    outputs, states = [], []
    for length, own, *parts in zip(lengths, state.mT, *(each.split(lengths) for each in by_token), strict=True):
        size = min(CHUNK, 1 << (length - 1).bit_length())
        # [chunks, heads, tokens, size]. A token of zeros leaves the state as it is.
        padded = (functional.pad(part, (0, 0, 0, 0, 0, -length % size)) for part in parts)
        q, k, v, g, b = (part.unflatten(0, (-1, size)).transpose(1, 2) for part in padded)
        total = g.cumsum(2)
        decay = (total - total.mT).tril().exp().tril()
        solved, scores = _inverse(b * k @ k.mT * decay) * b.mT, q @ k.mT * decay
        q, k, k_at_end = q * total.exp(), k * total.exp(), k * (total[:, :, -1:] - total).exp()
        for index in range(len(q)):
            updates = solved[index] @ (v[index] - k[index] @ own)
            outputs.append((q[index] @ own + scores[index] @ updates).transpose(0, 1)[: length - index * size])
            own = own * total[index, :, -1:].exp() + k_at_end[index].mT @ updates
        states.append(own.mT)
    return torch.cat(outputs), torch.stack(states)


def passes_step_self_check(spec: GatedDeltaSpec, device: torch.device) -> bool:
    """Older releases of CANN take only states in bfloat16, or only a pool with no gaps between its slots."""

    def fused(rows: Tensor, slots: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = tokens
        return fused_step(query, key, value, log_decay, beta, rows[:, 1:], slots), rows

    def reference(rows: Tensor, slots: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = tokens
        output, rows[slots, 1:] = plain_step(query, key, value, log_decay, beta, rows[slots, 1:])
        return output, rows

    # The first head of each slot stands for the convolution's history.
    inputs = random(3, 1 + spec.value_heads, spec.value_size, spec.key_size) / 8, torch.tensor([2, 0])
    return passes_self_check(
        "gated delta rule for decodes", fused, reference, (*inputs, *_random_tokens(spec, 2)), device
    )


def passes_chunks_self_check(spec: GatedDeltaSpec, device: torch.device) -> bool:
    lengths = [CHUNK + 3, 2]
    states = random(len(lengths), spec.value_heads, spec.value_size, spec.key_size) / 8
    inputs = *_random_tokens(spec, sum(lengths)), states, torch.tensor(lengths, dtype=torch.int32)

    def reference(*given: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta, states, _ = given
        return plain_chunks(query, key, value, log_decay, beta, states, lengths)

    return passes_self_check("gated delta rule for prompts", fused_chunks, reference, inputs, device, tolerance=0.04)


def _random_tokens(spec: GatedDeltaSpec, count: int) -> tuple[Tensor, ...]:
    """Huawei documents log decays down to -1 only. Trained models have far stronger ones, and so have these."""
    heads = spec.value_heads
    return (
        *functional.normalize(random(2, count, spec.key_heads, spec.key_size), dim=3),
        random(count, heads, spec.value_size),
        -random(count, heads).abs() * torch.logspace(-2, 1, heads),
        random(count, heads, seed=1).sigmoid(),
    )


def _inverse(matrices: Tensor) -> Tensor:
    """Of each matrix, as if it had ones on its diagonal and zeros above. CANN would run `inverse` on its ARM cores.

    Each round joins pairs of blocks on the diagonal, by [[A, 0], [C, B]]^-1 = [[A^-1, 0], [-B^-1 C A^-1, B^-1]].
    """
    places = torch.arange(matrices.shape[-1], device=matrices.device).float()
    inverse, size = (places[:, None] == places).float(), 1
    while size < len(places):
        blocks = (places / size).floor()
        is_corner = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse, size = inverse - inverse @ (matrices * is_corner) @ inverse, 2 * size
    return inverse.expand_as(matrices)
