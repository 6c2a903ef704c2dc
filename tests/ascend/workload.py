"""Requests that drive an engine through chunks, prefix hits and preemption, judged by transformers."""

import random

from crosswind import SamplingParams
from crosswind_ascend.cache_engine import AscendCacheEngine

CRAMPED = {"num_gpu_blocks_override": 4, "max_model_len": 512, "block_size": 128, "swap_space": 1 / 16}


def crowded_prompts(vocabulary=range(3, 1000), count=4):
    """They share their first block, and each outgrows its second, for which `CRAMPED` has no room."""
    rng = random.Random(0)
    prefix = rng.choices(vocabulary, k=128)
    return [prefix + rng.choices(vocabulary, k=125 - index) for index in range(count)]


def assert_follows(llm, oracle, prompts, tolerance, max_tokens=12):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
    for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
        (choice,) = output.outputs
        assert len(choice.token_ids) == max_tokens
        logprobs = [entry[token].logprob for token, entry in zip(choice.token_ids, choice.logprobs, strict=True)]
        oracle.assert_greedy(prompt, choice.token_ids, logprobs, tolerance)


def count_swaps(monkeypatch):
    """The list gets every pair of blocks that comes back from the host."""
    swapped, swap_in = [], AscendCacheEngine.swap_in
    monkeypatch.setattr(AscendCacheEngine, "swap_in", lambda self, pairs: (swapped.extend(pairs), swap_in(self, pairs)))
    return swapped
