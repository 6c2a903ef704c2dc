"""A real model on a device that runs out of memory, or with weights that are not numbers."""

import asyncio
import math

import pytest
import safetensors.torch

from crosswind import LLM, AsyncLLM, EngineError, SamplingParams
from crosswind.backend.registry import installed
from tests.support.checkpoints import write_tiny
from tests.support.front_end import greedy
from tests.support.ranks import HUNGRY, FlawedBackend, install_flawed

pytestmark = pytest.mark.slow

OPTIONS = {"device": "flawed", "dtype": "float32", "skip_tokenizer_init": True, "num_gpu_blocks_override": 32}
SHORT = greedy(max_tokens=4, ignore_eos=True)
PREFIX, POISON = list(range(10, 42)), 7
CROWD = [[*PREFIX, 5], [*PREFIX, HUNGRY], [*PREFIX, 6], [*PREFIX, 8]]  # two run at a time


@pytest.fixture(autouse=True)
def flawed(monkeypatch):
    monkeypatch.setitem(installed().backends, "flawed", FlawedBackend())


def tokens(output):
    return [choice.token_ids for choice in output.outputs]


def assert_only_the_step_was_lost(outcomes, again, stats):
    for error in outcomes[:2]:
        assert isinstance(error, EngineError)
        assert "OutOfMemoryError: Tried to allocate" in str(error) and "lower gpu_memory_utilization" in str(error)
    assert outcomes[2].num_cached_tokens == 0  # the failed step had published the prefix
    assert list(map(tokens, outcomes[2:])) == list(map(tokens, again))
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)


def test_out_of_memory_fails_the_requests_of_that_step_with_the_remedy_and_the_others_go_on(tiny):
    with LLM(tiny(), max_num_seqs=2, **OPTIONS) as llm:
        outcomes = llm.generate(CROWD, SHORT, return_exceptions=True)
        llm.reset_prefix_cache()
        assert_only_the_step_was_lost(outcomes, llm.generate(CROWD[2:], SHORT), llm.stats())


def test_so_it_does_in_an_engine_process(tiny, tmp_path, monkeypatch, pytestconfig):
    install_flawed(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{pytestconfig.rootpath}")

    async def complete(llm, prompt, params=SHORT):
        return [output async for output in llm.generate(prompt, params)][-1]

    async def run(llm):
        bystander = llm.generate(CROWD[0], greedy(max_tokens=400, ignore_eos=True))
        await anext(bystander)
        hungry = asyncio.create_task(complete(llm, CROWD[1]))
        with pytest.raises(EngineError) as failure:
            async for _ in bystander:
                pass
        outcomes = [failure.value, *await asyncio.gather(hungry, return_exceptions=True)]
        outcomes += [await complete(llm, prompt) for prompt in CROWD[2:]]
        await llm.reset_prefix_cache()
        again = [await complete(llm, prompt) for prompt in CROWD[2:]]
        await llm.check_health()
        assert_only_the_step_was_lost(outcomes, again, llm.stats())

    with AsyncLLM(tiny(), max_num_seqs=2, **OPTIONS) as llm:
        asyncio.run(run(llm))


@pytest.fixture
def poisoned(tmp_path):
    """A model in which one token's embedding is NaN."""
    write_tiny(tmp_path, "llama", tie_word_embeddings=False)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    weights["model.embed_tokens.weight"][POISON] = math.nan
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


def test_nan_in_one_request_does_not_fail_those_that_share_its_prefix(poisoned):
    prompts = [[*PREFIX, 5], [*PREFIX, 6], [*PREFIX, 8]]
    params = [SHORT, SamplingParams(seed=1, n=2, max_tokens=4), greedy(use_beam_search=True, n=2, max_tokens=4)]
    with LLM(poisoned, **OPTIONS) as llm:
        sick, *sound = llm.generate([[*PREFIX, POISON, 5], *prompts], [SHORT, *params], return_exceptions=True)
        assert llm.stats().used_blocks == 0
        alone = llm.generate(prompts, params)
    assert isinstance(sick, EngineError) and "not numbers" in str(sick) and "try bfloat16" in str(sick)
    assert [output.num_cached_tokens for output in sound] == [len(PREFIX)] * 3
    assert list(map(tokens, sound)) == list(map(tokens, alone))


def test_a_logits_processor_never_sees_nan_and_another_request_s_nan_does_not_fail_it(poisoned):
    calls = []

    def record(prompt, output, logits):
        calls.append((prompt[-1], len(output), bool(logits.isnan().any())))

    processed = greedy(max_tokens=4, ignore_eos=True, logits_processors=[record])
    with LLM(poisoned, **OPTIONS) as llm:
        sick, sound = llm.generate([[*PREFIX, POISON, 5], [*PREFIX, 6]], processed, return_exceptions=True)
        (plain,) = llm.generate([[*PREFIX, 6]], SHORT)
    assert isinstance(sick, EngineError) and "try bfloat16" in str(sick)
    assert tokens(sound) == tokens(plain)
    assert calls == [(6, length, False) for length in range(4)]
