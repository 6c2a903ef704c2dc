import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from crosswind.backend import Masks, Sampling
from crosswind.runtime import Sampler, TorchDevice
from crosswind_cuda.kernels import sampling as kernels
from crosswind_cuda.kernels.logprobs import REPORT_WORDS, top_logprobs
from crosswind_cuda.sampler import CudaSampler, sampling_records
from crosswind_cuda.static_sampler import read_outputs
from tests.support.cuda import DEVICE, DTYPES, ON_GPU

# temperature, top-k, top-p, min-p
SETTINGS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.8, 0, 0.5, 0), (1.5, 5, 1, 0), (1, 1, 1, 0), (0.7, 20, 0.8, 0)]
SETTINGS += [(2, 0, 1, 0.3), (1.2, 300, 0.6, 0.01), (0.01, 0, 0.9, 0), (1, 0, 1e-6, 0), (1, 0, 1, 1), (3, 4000, 0.9, 0)]


def draw(sampler_class, logits, settings, masks=None):
    temperature, top_k, top_p, min_p = np.array(settings, np.float32).T.copy()
    rows, history = np.arange(len(settings)), torch.zeros(1, 1, dtype=torch.int32, device=DEVICE)
    neutral = (np.ones_like(min_p), np.zeros_like(min_p), np.zeros_like(min_p), rows * 0 - 1)
    sampling = Sampling(
        history, rows, rows % 7 + 1, rows * 0, rows, temperature, top_k.astype(int), top_p, min_p, *neutral, masks=masks
    )
    return [tensor.cpu() for tensor in sampler_class(TorchDevice(DEVICE).upload).draw(logits, sampling)]


@pytest.mark.parametrize("dtype", sorted({*DTYPES, "float32"}))
@pytest.mark.parametrize("vocab", [9001, *[151_936] * ON_GPU])
def test_draws_are_the_reference_sampler_s(dtype, vocab):
    settings = SETTINGS * (20 if ON_GPU else 2)
    logits = (2.5 * torch.randn(len(settings), vocab, device=DEVICE)).to(getattr(torch, dtype))
    logits[::3, 2048:4096] = -torch.inf
    (tokens, logprobs), (expected_tokens, expected_logprobs) = (
        draw(c, logits, settings) for c in (CudaSampler, Sampler)
    )
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-4, rtol=0)


def test_masks_bound_the_draw_and_leave_its_logprob_raw():
    rng, vocab = np.random.default_rng(0), 9001
    logits, indices = 2.5 * torch.randn(len(SETTINGS), vocab, device=DEVICE), np.array([0, 1, 2, 5, 7, 10])
    allowed = rng.random((len(indices), 32 * 282)) < np.array([0.5, 0.001, 0.3, 0.01, 0.9, 0.001])[:, None]
    masks = Masks(indices, np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    (tokens, logprobs), (expected, _) = (draw(c, logits, SETTINGS, masks) for c in (CudaSampler, Sampler))
    assert tokens.tolist() == expected.tolist() and allowed[np.arange(len(indices)), tokens[indices]].all()
    torch.testing.assert_close(logprobs, logits.cpu().log_softmax(1)[range(len(tokens)), tokens], atol=1e-4, rtol=0)

    nothing = Masks(indices, np.zeros_like(masks.bits))
    assert all(0 <= token < vocab for token in draw(CudaSampler, logits, SETTINGS, nothing)[0])


@pytest.mark.parametrize("vocab", [9001, *[151_936] * ON_GPU])
def test_ranks_top_logprobs_and_given_tokens_are_the_reference_sampler_s(vocab):
    upload, rows, num_top = TorchDevice(DEVICE).upload, np.arange(5), np.array([1, 20, -1, 0, 3])
    logits = torch.randn(5, vocab, device=DEVICE).mul(4).round().div(4).half()  # with many ties
    history, zeros, ones = upload(np.full((5, 4), 77, np.int32)), np.zeros(5, np.float32), np.ones(5, np.float32)
    draws = (rows, np.array([0, 1, 1, 2, 1], np.float32), rows * 0, ones, zeros)
    sampling = Sampling(history, rows, rows * 0 + 2, rows // 4 * 3, *draws, ones, zeros, zeros, num_top, plain=False)
    expected = Sampler(upload).sample(logits, sampling).result(num_top)

    records = upload(sampling_records(sampling, 5, rows * 4 + 2))
    results, reports = history.new_zeros(5, 2), history.new_zeros(5, REPORT_WORDS)
    top_logprobs(logits, records, kernels.draw(logits, records, results, history), results, reports)
    actual = read_outputs(num_top, [results.cpu(), reports.cpu()])
    assert actual.token_ids == expected.token_ids == history[:, 2].tolist() and actual.token_ids[4] == 77
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert actual.top.keys() == expected.top.keys()
    for row, (rank, token_ids, logprobs) in actual.top.items():
        assert (rank, logprobs) == (expected.top[row].rank, pytest.approx(expected.top[row].logprobs, abs=1e-4))
        assert token_ids == logits[row].sort(descending=True, stable=True).indices[: num_top[row]].tolist()


def test_biases_and_penalties_are_the_reference_sampler_s():
    rng, upload = np.random.default_rng(0), TorchDevice(DEVICE).upload
    logits, history = 3 * torch.randn(5, 700, device=DEVICE), upload(rng.integers(0, 600, (6, 3000), np.int32))
    rows, positions, prompt_lengths = np.array([[4, 0, 5, 2, 2], [2900, 1, 40, 9, 10], [1100, 1, 60, 3, 3]])
    strengths = np.array([[1.3, 0.7, 2, 1, 1e35], [0.2, 1, 1, 0, -0.5], [-1, 1, 1, 0, 0.3]], np.float32)
    sampling = Sampling(history, rows, positions, prompt_lengths, *[None] * 5, *strengths, num_top=None)
    sampling.bias = [(3, 9, -1e30), (0, 3, 2.5), *((4, token, token / 100) for token in range(0, 700, 2))]
    ours, expected = (kind(upload).adjust(logits, sampling) for kind in (CudaSampler, Sampler))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5)


def test_logits_that_are_not_numbers_fail_their_own_row_only():
    logits = torch.randn(5, 3000, device=DEVICE)
    logits[0], logits[1, 2500], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    tokens, logprobs = draw(CudaSampler, logits, [(1, 5, 0.5, 0.1)] * 5)
    assert ((tokens >= 0) & (tokens < 3000)).all()
    assert logprobs.isnan().tolist() == [True, True, True, True, False]


@pytest.mark.gpu
def test_draws_pass_a_chi_square_test():
    logits, draws = torch.randn(5000, device=DEVICE) * 2, 20_000
    probabilities, order = (logits.cpu().double() / 0.8).softmax(0).sort(descending=True)
    kept = probabilities.cumsum(0) - probabilities < 0.8
    tokens, _ = draw(CudaSampler, logits.expand(draws, -1), [(0.8, 0, 0.8, 0)] * draws)
    counts = tokens.bincount(minlength=5000)[order]
    assert counts[~kept].sum() == 0
    assert chisquare(counts[kept], draws * probabilities[kept] / probabilities[kept].sum()).pvalue > 1e-3
