"""The kernel's draw against the reference's, token for token."""

import math

import numpy as np
import pytest
import torch

from crosswind.backend import Masks, Sampling
from crosswind.runtime import Sampler, TorchDevice
from crosswind_cpu.sampler import CpuSampler

CPU = TorchDevice("cpu")


def mixed_settings(rows, size):
    rng = np.random.default_rng(size)

    def pick(*values):
        return rng.choice(values, rows).astype(np.float32)

    zeros = np.zeros(rows, np.int64)
    return Sampling(
        history=None,
        rows=np.arange(rows),
        positions=rng.integers(1, 5000, rows),
        prompt_lengths=zeros,
        seeds=rng.integers(0, 2**63, rows),
        temperature=pick(0, 1e-5, 0.3, 0.8, 1, 2, 100),
        top_k=rng.choice([0, 0, 1, 2, 40, size - 1], rows) % size,
        top_p=pick(1, 1, 0.951, 0.503, 0.0101, 1e-9),
        min_p=pick(0, 0, 0, 0.05, 1),
        repetition_penalty=pick(1),
        presence_penalty=pick(0),
        frequency_penalty=pick(0),
        num_top=zeros - 1,
    )


@pytest.mark.parametrize(("rows", "size"), [(8, 1), (200, 7), (200, 16), (400, 1003), (24, 49152)])
@pytest.mark.parametrize("kind", ["distinct", "tied", "banned", "masked"])
def test_it_takes_the_token_that_the_reference_takes(pool, rows, size, kind):
    torch.manual_seed(0)
    logits = torch.randn(rows, size) * torch.rand(rows, 1) * 6
    if kind == "tied":
        logits = logits.round()
    if kind == "banned":
        logits[:, 1:][torch.rand(rows, size - 1) < 0.9] = -math.inf
    sampling, before = mixed_settings(rows, size), logits.clone()
    if kind == "masked":
        bits = np.bitwise_and.reduce(torch.randint(-(2**31), 2**31, (3, rows // 2, -(-size // 32))).int().numpy())
        bits[:, 0] |= 1
        sampling.masks = Masks(np.arange(1, rows, 2), bits)
    token_ids, logprobs = CpuSampler(CPU, pool).draw(logits, sampling)
    assert token_ids.tolist() == Sampler(CPU.upload).draw(logits, sampling)[0].tolist()
    expected = logits.double().log_softmax(-1)[range(rows), token_ids]
    torch.testing.assert_close(logprobs.double(), expected, rtol=1e-6, atol=1e-5)
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    ("columns", "value"),
    [(slice(None), math.nan), (0, math.nan), (-1, math.nan), (5, math.inf), (slice(None), -math.inf)],
)
def test_logits_that_are_no_distribution_give_a_valid_token_and_nan(pool, columns, value):
    logits = torch.randn(40, 37, generator=torch.manual_seed(0))
    logits[1:, columns] = value
    token_ids, logprobs = CpuSampler(CPU, pool).draw(logits, mixed_settings(40, 37))
    assert all(0 <= token_id < 37 for token_id in token_ids.tolist())
    assert logprobs.isnan().tolist() == [False] + [True] * 39
