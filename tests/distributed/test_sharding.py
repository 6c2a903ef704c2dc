"""Ranks in real processes say what one rank says."""

import re

import pytest

from crosswind import SamplingParams
from tests.support import quantised
from tests.support.adapters import save, with_adapter
from tests.support.checkpoints import GPT2, SMOLLM2, write_tiny
from tests.support.front_end import cpu_llm, greedy, small_tokenizer
from tests.support.oracle import Oracle
from tests.support.published import write_published
from tests.support.ranks import assert_same

pytestmark = pytest.mark.slow


def complete(model, ranks):
    prompts = ["The capital of France is", "1, 2, 3, 4, " * 6]
    with cpu_llm(model, tensor_parallel_size=ranks, max_model_len=128, max_num_batched_tokens=32) as llm:
        return llm.generate(prompts, [SamplingParams(seed=1, max_tokens=4), greedy(max_tokens=3, prompt_logprobs=2)])


@pytest.mark.parametrize(("model", "ranks"), [(SMOLLM2, 3), (GPT2, 4)])
def test_real_models(model, ranks):
    """GPT-2's vocabulary does not divide, and its layers have biases. The second prompt takes three steps."""
    outputs, expected = complete(model, ranks), complete(model, 1)
    assert_same(outputs, expected)
    for scores, wanted in zip(outputs[1].prompt_logprobs[1:], expected[1].prompt_logprobs[1:], strict=True):
        assert {token: entry.logprob for token, entry in scores.items()} == pytest.approx(
            {token: entry.logprob for token, entry in wanted.items()}, abs=1e-3
        )


def test_quantised_weights_and_an_adapter_on_more_ranks_than_kv_heads(tmp_path):
    adapter = save(with_adapter(Oracle(quantised.write_original(tmp_path / "original"))), tmp_path / "adapter")

    def run(ranks):
        options = {"tensor_parallel_size": ranks, "enable_lora": True, "skip_tokenizer_init": True}
        with cpu_llm(quantised.FOLDER / "gptq-act-order", **options) as llm:
            params = SamplingParams(seed=0, temperature=2, max_tokens=8, ignore_eos=True)
            return llm.generate([quantised.PROMPT] * 2, params, lora_request=[None, adapter])

    base, adapted = expected = run(1)
    assert abs(base.outputs[0].cumulative_logprob - adapted.outputs[0].cumulative_logprob) > 0.1
    assert_same(run(4), expected)


def test_experts_with_guidance_beams_swapping_and_a_draft_model_at_two_steps_in_flight(tmp_path):
    tokenizer = small_tokenizer("byte-level")
    tokenizer.save_pretrained(tmp_path)
    model = write_tiny(tmp_path, "qwen3_moe", vocab_size=len(tokenizer))
    options = {"speculative_model": model, "num_speculative_tokens": 2, "async_scheduling": True}
    options |= {"preemption_mode": "swap", "num_gpu_blocks_override": 8, "max_model_len": 64}

    def run(ranks):
        seen = []

        def count_up(output_ids, logits):  # no pickle could carry it to a worker
            seen.append(len(output_ids))
            logits[40 + len(output_ids)] += 100
            return logits

        requests = [
            greedy(max_tokens=30, ignore_eos=True),
            SamplingParams(seed=1, n=3, max_tokens=30, ignore_eos=True),
            SamplingParams(seed=2, structured_outputs={"regex": "[a-c]{5}"}),
            greedy(max_tokens=3, logits_processors=[count_up]),
            SamplingParams(use_beam_search=True, best_of=2, max_tokens=4),
        ]
        with cpu_llm(model, tensor_parallel_size=ranks, **options) as llm:
            outputs = llm.generate(["the quick dog"] * len(requests), requests)
            outputs += llm.generate("the fox", SamplingParams(seed=3, ignore_eos=True))  # alone, it gets drafts
            stats = llm.stats()
        assert re.fullmatch("[a-c]{5}", outputs[2].outputs[0].text)
        assert outputs[3].outputs[0].token_ids == [40, 41, 42] and seen == [0, 1, 2]
        assert stats.accepted_tokens and stats.preemptions
        return outputs

    assert_same(run(2), run(1))


def test_sandwich_norms_follow_the_sum_over_ranks(tmp_path):
    model = write_tiny(tmp_path, "gemma2")

    def run(ranks):
        with cpu_llm(model, tensor_parallel_size=ranks, skip_tokenizer_init=True) as llm:
            return llm.generate([list(range(5, 45))], SamplingParams(seed=0, max_tokens=8, ignore_eos=True))

    assert_same(run(2), run(1))


def test_recurrent_state_is_sized_snapshotted_and_swapped_on_every_rank(tmp_path):
    oracle = Oracle(write_published(tmp_path, "qwen3_5"))
    prompts = [[*range(5, 40), token] for token in (1, 3, 4)]
    options = {"preemption_mode": "swap", "num_gpu_blocks_override": 6, "block_size": 16, "max_num_seqs": 4}
    with cpu_llm(tmp_path, tensor_parallel_size=2, skip_tokenizer_init=True, **options) as llm:
        outputs = llm.generate(prompts, greedy(max_tokens=24, ignore_eos=True))
        assert llm.stats().preemptions and llm.stats().prefix_hits == 2 * 32
    for prompt, output in zip(prompts, outputs, strict=True):
        oracle.assert_greedy(prompt, output.outputs[0].token_ids)
