"""Windows and recurrent state on real layers, in a cache that is too small, against transformers."""

import pytest

from crosswind.engine.messages import BeamSearchConfig, NewRequest
from crosswind.sampling_params import SamplingParams
from tests.support.oracle import Oracle
from tests.support.published import write_published
from tests.support.reference import GREEDY, assert_greedy, generate, ids, random_prompts, running

pytestmark = pytest.mark.slow

OPTIONS = {"block_size": 8, "max_num_batched_tokens": 24, "max_num_seqs": 4, "num_gpu_blocks_override": 12}


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, Oracle(write_published(folder, request.param))


def assert_logprobs(oracle, prompt, tokens):
    table = oracle.logprobs(prompt + ids(tokens))[len(prompt) - 1 : -1]
    expected = [float(row[token.token_id]) for row, token in zip(table, tokens, strict=True)]
    assert [token.logprob for token in tokens] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("preemption_mode", ["recompute", "swap"])
def test_shared_prefixes_preemption_and_beams_leave_the_results_unchanged(model, preemption_mode):
    (folder, oracle), (prefix, *tails) = model, random_prompts(34, 3, 9, 14, 20)
    prompts = [prefix + tail for tail in tails]
    with running(folder, preemption_mode=preemption_mode, async_scheduling=True, **OPTIONS) as engine:
        outputs = generate(engine, prompts, max_tokens=30)
        stats, results = engine.stats(), []
        engine.add(NewRequest(9, prompts[0], GREEDY, 0, 10, beams=BeamSearchConfig(3)))
        while engine.busy:
            results += engine.step().beam_results
        (scored,) = generate(engine, prompts[:1], SamplingParams(temperature=0, prompt_logprobs=0), max_tokens=1)
    assert stats.preemptions and stats.prefix_hits >= 2 * 32
    assert_greedy(oracle, prompts, outputs)
    for prompt, tokens in [(prompts[0][:1], scored), *((prompts[0], tokens) for tokens, _ in results[0].hypotheses)]:
        assert_logprobs(oracle, prompt, tokens)


def test_accepted_and_rejected_drafts_leave_the_logprobs_unchanged(model):
    (folder, oracle), prompts = model, random_prompts(30, 41, vocab_size=3)
    few_tokens = SamplingParams(temperature=0, logit_bias=dict.fromkeys(range(3), 100))  # so that n-grams recur
    with running(folder, speculative_model="[ngram]", **OPTIONS | {"num_gpu_blocks_override": 32}) as engine:
        outputs = generate(engine, prompts, few_tokens, max_tokens=40)
        stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert_logprobs(oracle, prompt, tokens)
