import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from crosswind.backend import BiasGroup, Masks, Sampling
from crosswind.sampler import penalties, sampler
from crosswind.sampler.noise import noise_keys, token_noise
from crosswind.sampler.sampler import Sampler
from crosswind.sampling_params import SamplingParams
from tests.support.reference import generate, ids, random_prompts, running

VOCABULARY = 40
FLOATS = {
    "temperature": 1,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
DEFAULTS = FLOATS | {"top_k": 0, "num_top": -1, "prompt": [0], "output": [], "bias": {}}


def sample(logits, rows, plain=False, **guidance):
    """Each row is a dict of what differs from `DEFAULTS`. Its seed is its index, unless it names one."""
    rows = [DEFAULTS | {"seeds": index} | row for index, row in enumerate(rows)]
    texts = [row["prompt"] + row["output"] for row in rows]
    # Stored in reverse, and padded with ids that would be out of range if they were read.
    history = torch.tensor([text + [10**6] * (24 - len(text)) for text in reversed(texts)], dtype=torch.int32)
    sampling = Sampling(
        history=history,
        rows=np.arange(len(rows))[::-1].copy(),
        positions=np.array([row.get("position", len(text)) for row, text in zip(rows, texts, strict=True)]),
        prompt_lengths=np.array([len(row["prompt"]) for row in rows]),
        bias=[(index, *entry) for index, row in enumerate(rows) for entry in row["bias"].items()],
        plain=plain,
        **guidance,
        **{name: np.array([row[name] for row in rows]) for name in ("seeds", "top_k", "num_top")},
        **{name: np.array([row[name] for row in rows], np.float32) for name in FLOATS},
    )
    return Sampler(torch.from_numpy).sample(logits, sampling)


def random_logits(rows):
    return 2 * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(0))


def distribution(logits, row):
    """The definition in plain Python, as a probability for each token that can be drawn."""
    row, logits = DEFAULTS | row, dict(enumerate(logits.tolist()))
    for token, value in row["bias"].items():
        logits[token] += value
    for token in {*row["prompt"], *row["output"]}:
        logits[token] *= 1 / row["repetition_penalty"] if logits[token] > 0 else row["repetition_penalty"]
    for token, count in Counter(row["output"]).items():
        logits[token] -= row["frequency_penalty"] * count + row["presence_penalty"]
    order = sorted(logits, key=logits.get, reverse=True)
    if not row["temperature"]:
        return {order[0]: 1.0}
    weights = {token: math.exp((logits[token] - logits[order[0]]) / row["temperature"]) for token in order}
    order = [token for token in order if weights[token] >= row["min_p"] and weights[token]][: row["top_k"] or None]
    total, head = sum(weights[token] for token in order), {}
    for token in order:
        if sum(head.values()) < row["top_p"] * total:
            head[token] = weights[token]
    return {token: weight / sum(head.values()) for token, weight in head.items()}


def random_row(rng):
    return {
        "temperature": rng.choice([0, 0.3, 1, 2]),
        "top_k": rng.choice([0, 0, 1, 5, VOCABULARY - 1]),
        "top_p": rng.choice([1, 1, 0.9, 0.4]),
        "min_p": rng.choice([0, 0, 0.05, 0.5]),
        "repetition_penalty": rng.choice([1, 0.5, 1.8]),
        "presence_penalty": rng.choice([0, -2, 1]),
        "frequency_penalty": rng.choice([0, -1, 0.7]),
        "prompt": rng.choices(range(20), k=rng.randint(1, 10)),
        "output": rng.choices(range(10, 25), k=rng.randint(0, 12)),
        "bias": {rng.randrange(VOCABULARY): rng.choice([-math.inf, -3, 4]) for _ in range(rng.choice([0, 3]))},
        "seeds": rng.randrange(2**63),
    }


def test_every_mix_of_parameters_draws_what_the_definition_does():
    rng = random.Random(0)
    logits, rows = random_logits(1000), [random_row(rng) for _ in range(1000)]
    expected = []
    for row_logits, row in zip(logits, rows, strict=True):
        tokens, probabilities = zip(*distribution(row_logits, row).items(), strict=True)
        keys = noise_keys(np.array([row["seeds"]]), np.array([len(row["prompt"] + row["output"])]))
        noise = token_noise(torch.from_numpy(keys.astype(np.int64)), torch.tensor([tokens]))
        expected.append(tokens[(torch.tensor(probabilities, dtype=torch.float64).log() + noise).argmax()])
    sampled = sample(logits, rows)
    assert sampled.token_ids.tolist() == expected
    assert torch.equal(logits, random_logits(1000))
    torch.testing.assert_close(sampled.logprobs, logits.log_softmax(-1)[range(1000), expected])


@pytest.mark.parametrize("max_bytes", [1, 4000])
def test_penalties_are_the_same_when_rows_are_taken_in_groups(monkeypatch, max_bytes):
    rng = random.Random(2)
    logits, rows = random_logits(100), [random_row(rng) for _ in range(100)]
    at_once = sample(logits, rows)
    monkeypatch.setattr(penalties, "MAX_GROUP_BYTES", max_bytes)
    assert torch.equal(sample(logits, rows).token_ids, at_once.token_ids)


WARPERS = {  # in the order that they apply
    "repetition_penalty": lambda penalty: transformers.RepetitionPenaltyLogitsProcessor(penalty),
    "temperature": lambda temperature: transformers.TemperatureLogitsWarper(temperature),
    "min_p": lambda min_p: transformers.MinPLogitsWarper(min_p),
    "top_k": lambda top_k: transformers.TopKLogitsWarper(top_k),
    "top_p": lambda top_p: transformers.TopPLogitsWarper(top_p),
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.0},
        {"top_k": 5},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"repetition_penalty": 1.7},
        {"temperature": 1.5, "min_p": 0.1, "top_k": 12, "top_p": 0.85, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(settings):
    draws, logits, prompt = 8000, random_logits(1), list(range(0, VOCABULARY, 2))
    warped = logits.clone()
    for name, warper in WARPERS.items():
        if name in settings:
            warped = warper(settings[name])(torch.tensor([prompt]), warped)
    expected = warped[0].double().softmax(-1).numpy() * draws
    rows = [settings | {"prompt": prompt}] * draws
    sampled = sample(logits.expand(draws, -1), rows, plain="repetition_penalty" not in settings)
    counts = np.bincount(sampled.token_ids, minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    cells = np.where(expected >= 5, np.arange(VOCABULARY), expected.argmax())  # the test needs five in each
    counts, expected = (np.bincount(cells, values)[np.unique(cells)] for values in (counts, expected))
    assert stats.chisquare(counts, expected).pvalue > 1e-4


def drawn(logits, **row):
    return set(sample(torch.tensor([logits] * 200), [row] * 200).token_ids.tolist())


def test_top_k_keeps_ties():
    assert drawn([1.0, 0.5, 0.4, 0.5], top_k=2) == {0, 1, 3}


@pytest.mark.parametrize(
    "row", [{"temperature": 1e-44}, {"top_p": 1e-44}, {"top_p": 1e-60}, {"min_p": 1}, {"top_k": 1}], ids=str
)
def test_the_narrowest_settings_leave_the_best_token(row):
    assert drawn([-3e38, 60000.0, 59999.0, -math.inf], **row) == {1}


def test_a_masked_token_is_never_drawn_however_hot():
    assert drawn([-math.inf, 50.0, 0.0, 1.0], temperature=1e38, bias={3: -math.inf}) == {1, 2}


@pytest.mark.parametrize(("penalty", "expected"), [(1e-60, {2}), (math.inf, {1, 2, 3})])
def test_a_repetition_penalty_beyond_float32_still_draws_sensibly(penalty, expected):
    row = {"prompt": [0, 1, 2], "bias": {0: -math.inf}, "repetition_penalty": penalty}
    assert drawn([1.0, 0.0, 9.0, 0.0], **row) == expected


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize(
    ("columns", "value"), [(3, math.nan), (3, math.inf), (slice(None), math.nan), (slice(None), -math.inf)], ids=str
)
def test_a_row_that_is_not_numbers_reports_nan_and_harms_no_other(columns, value, plain):
    rng = random.Random(1)
    logits, rows = random_logits(64), [random_row(rng) | {"num_top": 2} for _ in range(64)]
    healthy = sample(logits, rows, plain)
    logits[::2, columns] = value
    sampled = sample(logits, rows, plain)
    assert sampled.logprobs[::2].isnan().all()
    assert set(sampled.token_ids.tolist()) <= set(range(VOCABULARY))
    for before, after in zip(healthy.arrays(), sampled.arrays(), strict=True):
        assert torch.equal(before[1::2], after[1::2])


@pytest.mark.parametrize("rows_per_report", [128, 1])
def test_reports_are_of_the_models_own_logits(monkeypatch, rows_per_report):
    monkeypatch.setattr("crosswind.sampler.sampler.ROWS_PER_REPORT", rows_per_report)
    logits = torch.tensor([[0.0, 3.0, 1.0, 2.0]] * 3, dtype=torch.bfloat16)
    rows = [{"bias": {2: 100}, "num_top": 2}, {"prompt": [3, 0, 1], "position": 1, "num_top": 9}, {"temperature": 0}]
    result = sample(logits, rows).result(np.array([2, 9, -1]))
    logprobs = logits[0].float().log_softmax(-1)
    assert result.token_ids == [2, 0, 1]
    assert result.logprobs == logprobs[[2, 0, 1]].tolist()
    assert result.top == {
        0: (3, [1, 3], logprobs[[1, 3]].tolist()),
        1: (4, [1, 3, 2, 0], logprobs[[1, 3, 2, 0]].tolist()),
    }


@pytest.mark.slow
def test_min_tokens_masks_every_stop_token_for_exactly_that_long(tiny):
    eager_to_stop = [SamplingParams(logit_bias={7: 100, 8: 60}, min_tokens=count) for count in (0, 3)]
    with running(tiny(), async_scheduling=True) as engine:
        at_once, later = generate(engine, [[1, 2]] * 2, eager_to_stop, stop_token_ids=(7, 8))
    assert ids(at_once) == [7]
    assert ids(later)[3:] == [7] and not {7, 8} & set(ids(later)[:3])


@pytest.mark.slow
@pytest.mark.parametrize("preemption_mode", ["recompute", "swap"])
def test_a_seed_holds_in_any_batch_and_after_preemption(tiny, preemption_mode):
    prompts, seeds = random_prompts(14, 20, 9, 30), [11, 12, 13, 14]
    params = [
        SamplingParams(temperature=0),
        SamplingParams(temperature=0.8),
        SamplingParams(top_k=30, top_p=0.9, logprobs=1),
        SamplingParams(temperature=0.3, repetition_penalty=0.6, frequency_penalty=0.5, presence_penalty=-1),
    ]
    with running(tiny(), num_gpu_blocks_override=6, preemption_mode=preemption_mode, async_scheduling=True) as engine:
        alone = [ids(generate(engine, [prompts[i]], params[i], 30, [seeds[i]])[0]) for i in range(4)]
        assert [ids(tokens) for tokens in generate(engine, prompts, params, 30, seeds)] == alone
        assert [ids(tokens) for tokens in generate(engine, prompts[::-1], params[::-1], 30, seeds[::-1])] == alone[::-1]
        assert engine.stats().preemptions >= 2
        assert ids(generate(engine, [prompts[1]], params[1], 30, [99])[0]) != alone[1]


def masks_of(allowed):
    """From the token ids that each masked row allows."""
    words = [sum(1 << token_id for token_id in token_ids) for token_ids in allowed.values()]
    return Masks(np.array(list(allowed)), np.array(words, np.uint64).view(np.int32).reshape(-1, 2))


@pytest.mark.parametrize("plain", [True, False])
def test_a_mask_bounds_its_rows_draw_before_the_filters_and_leaves_the_logprob_raw(plain):
    logits, allowed = random_logits(4), {1: [0, 31, 32], 3: [39, 5]}
    before = logits.clone()
    sampled = sample(logits, [{"temperature": 0}] * 2 + [{"top_k": 1}] * 2, plain, masks=masks_of(allowed))
    best = [max(allowed.get(row, range(VOCABULARY)), key=logits[row].__getitem__) for row in range(4)]
    assert sampled.token_ids.tolist() == best != logits.argmax(-1).tolist()
    torch.testing.assert_close(sampled.logprobs, before.log_softmax(-1)[range(4), best])
    assert torch.equal(logits, before)


def test_a_processor_sees_masked_logits_and_may_force_a_token_with_infinity_but_not_past_the_mask():
    seen = []

    def force(row):
        seen.append(row.isfinite().nonzero().flatten().tolist())
        row[7] = math.inf

    sampled = sample(random_logits(2), [{}, {}], masks=masks_of({1: [3]}), processors=[(0, force), (1, force)])
    assert sampled.token_ids.tolist() == [7, 3] and sampled.logprobs.isfinite().all()
    assert seen == [list(range(VOCABULARY)), [3]]


def test_a_large_shared_bias_is_uploaded_once_and_a_small_one_entry_by_entry():
    rng, uploaded = np.random.default_rng(0), []
    large = BiasGroup(list(range(1, 60)), rng.permutation(VOCABULARY)[:30], rng.normal(size=30))
    small = BiasGroup([63, 0], np.array([5, 2]), np.array([-1e30, 0.5]))
    logits, expected = random_logits(64), random_logits(64)
    for indices, token_ids, values in (large, small):
        for index in indices:
            expected[index, token_ids] += torch.tensor(values, dtype=torch.float32)
    penalties.apply_bias(logits, [large, small], lambda array: uploaded.append(array.size) or torch.from_numpy(array))
    assert torch.equal(logits, expected)
    assert sum(uploaded) == 59 + VOCABULARY + 3 * 4


@pytest.mark.parametrize(("plain", "processed_logprobs"), [(True, False), (False, False), (False, True)])
def test_a_step_that_is_sampled_in_parts_gives_the_same_results(monkeypatch, plain, processed_logprobs):
    rng, logits = random.Random(0), random_logits(11)
    rows = [{} if plain else random_row(rng) | {"num_top": [-1, 0, -1, 2, 5][index // 2 % 5]} for index in range(11)]
    options = {"masks": masks_of({0: [3, 4], 3: [9], 9: [1, 2, 30]}), "processed_logprobs": processed_logprobs}
    options["processors"] = [] if plain else [(5, lambda row: row[7:8].add_(100)), (10, lambda row: row[:20].sub_(100))]
    whole = sample(logits, rows, plain, **options)
    monkeypatch.setattr(sampler, "ROWS_PER_PART", 4)
    in_parts = sample(logits, rows, plain, **options)
    torch.testing.assert_close(in_parts.arrays(), whole.arrays())
