"""`LLM` on SmolLM2 in float32. The expected texts are those of transformers."""

import logging

import pytest
import torch

from crosswind import InputError, SamplingParams
from tests.support.checkpoints import SMOLLM2
from tests.support.front_end import cpu_llm, greedy, smollm2_copy

pytestmark = pytest.mark.slow

COUNTING = "1, 2, 3, 4,"  # 11 tokens; each of the next is one character
CAPITAL = "The capital of France is"
CHINESE = "你好🌶你好🌶你好🌶"  # none of the next ten tokens is a whole character
COMMA = 28
STORY = "Once upon a time, in a village by the sea, there lived an old fisherman who had never caught a fish. " * 2


@pytest.fixture(scope="module")
def llm():
    with cpu_llm(SMOLLM2) as llm:
        yield llm


def complete(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def assert_scores(table, token_ids, entries, count):
    """Row `i` of transformers' table gives `token_ids[i]`, which `entries[i]` reports with the best `count`."""
    for row, token, entry in zip(table, token_ids, entries, strict=True):
        assert next(iter(entry)) == token and count <= len(entry) <= count + 1
        reported = torch.tensor([item.logprob for item in entry.values()])
        torch.testing.assert_close(reported, row[list(entry)], atol=2e-3, rtol=0)
        by_rank = row.sort(descending=True).values[[item.rank - 1 for item in entry.values()]]
        torch.testing.assert_close(reported, by_rank, atol=2e-3, rtol=0)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("preemption_mode", ["recompute", "swap"])
def test_ragged_chunked_cached_and_preempted_requests_match_transformers(
    smollm2_oracle, preemption_mode, async_scheduling
):
    prompts = [STORY + "One day", CHINESE, STORY + "His wife", COUNTING, CAPITAL]
    params = [greedy(max_tokens=10, ignore_eos=True, logprobs=2, prompt_logprobs=score) for score in (3, 3, None, 3, 3)]
    options = {"preemption_mode": preemption_mode, "async_scheduling": async_scheduling}
    with cpu_llm(SMOLLM2, block_size=16, num_gpu_blocks_override=8, max_num_batched_tokens=32, **options) as llm:
        outputs = llm.generate(prompts, params)
        assert llm.stats().preemptions > 0
    assert outputs[2].num_cached_tokens >= 32
    for output in outputs:
        prompt, (choice,) = output.prompt_token_ids, output.outputs
        table = smollm2_oracle.logprobs(prompt + choice.token_ids[:-1])
        assert choice.token_ids == table[len(prompt) - 1 :].argmax(-1).tolist()
        assert_scores(table[len(prompt) - 1 :], choice.token_ids, choice.logprobs, 2)
        if output is not outputs[2]:
            assert output.prompt_logprobs[0] is None
            assert_scores(table[: len(prompt) - 1], prompt[1:], output.prompt_logprobs[1:], 3)


def test_texts_and_where_they_end(llm):
    cases = [
        (CHINESE, greedy(max_tokens=10), "！🌶！🌶", None),
        (CAPITAL, greedy(max_tokens=3), " Paris. Paris", None),
        (COUNTING, greedy(stop=["6, 7"]), " 5, ", "6, 7"),
        (COUNTING, greedy(stop=["6, 7"], include_stop_str_in_output=True), " 5, 6, 7", "6, 7"),
        (CAPITAL, greedy(stop=["ari"]), " P", "ari"),
        (COUNTING, greedy(min_tokens=4, stop=[","]), " 5, 6", ","),
        (COUNTING, greedy(stop_token_ids=[COMMA]), " 5", COMMA),
        (COUNTING, greedy(stop=[f"stop {n}" for n in range(63)] + ["6"]), " 5, ", "6"),
    ]
    prompts, params, *expected = zip(*cases, strict=True)
    got = [(output.outputs[0].text, output.outputs[0].stop_reason) for output in llm.generate(prompts, params)]
    assert got == list(zip(*expected, strict=True))


def test_a_stream_shows_neither_half_a_character_nor_the_start_of_a_stop_string(llm):
    assert list(llm.stream(CHINESE, greedy(max_tokens=10))) == ["！", "🌶", "！", "🌶"]
    assert "".join(llm.stream(COUNTING, greedy(stop=["6, 7"]))) == " 5, "
    cut = complete(llm, CHINESE, greedy(max_tokens=14, logprobs=0))
    assert "".join(llm.stream(CHINESE, greedy(max_tokens=14))) == cut.text == llm.get_tokenizer().decode(cut.token_ids)
    names = [entry[token].decoded_token for token, entry in zip(cut.token_ids, cut.logprobs, strict=True)]
    assert len(set(names[:5])) == 5


def test_seeded_choices_differ_from_each_other_and_repeat(llm):
    params = SamplingParams(n=4, seed=7, stop=["."], max_tokens=8)
    first, second = (output.outputs for output in llm.generate(["Once upon a time"] * 2, params))
    assert [choice.text for choice in first] == [choice.text for choice in second]
    assert len({choice.text for choice in first}) == 4
    assert [choice.index for choice in first if choice.finish_reason] == [0, 1, 2, 3]


def test_a_seed_holds_wherever_it_stands_in_a_batch(llm):
    seeded, free = SamplingParams(seed=42, temperature=0.8, max_tokens=5), SamplingParams(max_tokens=5)
    alone = complete(llm, CAPITAL, seeded).token_ids
    first, *_, last = llm.generate([CAPITAL, *["Well"] * 7, CAPITAL], [seeded, *[free] * 7, seeded])
    assert first.outputs[0].token_ids == last.outputs[0].token_ids == alone


def test_a_cached_prompt_is_still_scored_and_still_yields_a_token(llm):
    first, second = (llm.generate(COUNTING * 6, greedy(prompt_logprobs=1, max_tokens=1))[0] for _ in range(2))
    assert len(first.prompt_logprobs) == 66 and first.prompt_logprobs == second.prompt_logprobs
    cold, warm = (llm.generate(list(range(100, 132)), greedy(max_tokens=1))[0] for _ in range(2))
    assert warm.num_cached_tokens > 0 and len(warm.outputs[0].token_ids) == 1
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids


def test_chat_takes_parts_and_null_content_and_ends_at_eos(llm):
    parts = [{"type": "text", "text": "Hi."}, {"type": "text", "text": "What is the capital of France?"}]
    history = [{"role": "assistant", "content": None}, {"role": "tool", "content": "4"}]
    answered, odd = llm.chat([[{"role": "user", "content": parts}], history], [greedy(), greedy(max_tokens=1)])
    assert "Hi.\nWhat is" in answered.prompt and "tool\n4" in odd.prompt
    (choice,) = answered.outputs
    assert "Paris" in choice.text
    assert (choice.token_ids[-1], choice.finish_reason, choice.stop_reason) == (2, "stop", None)


def test_mistaken_requests_do_not_disturb_a_stream(llm):
    stream = llm.stream(COUNTING, greedy(max_tokens=6))
    opening = next(stream)
    for prompt, params in [(CAPITAL, greedy(logit_bias={"60000": 5})), ("", None), ([60000], None)]:
        with pytest.raises(InputError):
            llm.generate(prompt, params)
    assert opening + "".join(stream) == " 5, 6,"


def test_the_context_shrinks_to_the_cache_and_ends_an_output():
    with cpu_llm(SMOLLM2, block_size=16, num_gpu_blocks_override=2) as llm:
        with pytest.raises(InputError, match="Prompt 0: The prompt has 220 tokens, but max_model_len is 32"):
            llm.generate([COUNTING * 20, CAPITAL])
        choice = complete(llm, COUNTING, greedy(max_tokens=4096))
    assert (len(choice.token_ids), choice.finish_reason) == (21, "length")


def test_generation_config_adds_stop_tokens_and_applies_when_no_parameters_are_passed(tmp_path, caplog, monkeypatch):
    config = {"eos_token_id": [2, COMMA], "top_k": 1, "do_sample": True, "max_new_tokens": 3}
    monkeypatch.setattr(logging.getLogger("crosswind"), "propagate", True)
    caplog.set_level(logging.INFO, "crosswind")
    with cpu_llm(smollm2_copy(tmp_path, generation_config=config)) as llm:
        assert "generation_config.json: top_k=1, max_tokens=3" in caplog.text
        params = [greedy(max_tokens=12), greedy(max_tokens=12, ignore_eos=True)]
        stopped, endless = llm.generate([COUNTING] * 2, params)
        assert params == [greedy(max_tokens=12), greedy(max_tokens=12, ignore_eos=True)]
        assert (stopped.outputs[0].text, stopped.outputs[0].finish_reason) == (" 5", "stop")
        assert endless.outputs[0].text == " 5, 6, 7, 8,"
        assert {output.outputs[0].text for output in llm.generate([CAPITAL] * 4)} == {" Paris. Paris"}
        free = [SamplingParams(temperature=1.5, n=4, max_tokens=3, **top_k) for top_k in ({}, {"top_k": -1})]
        for output in llm.generate([CAPITAL] * 2, free):
            assert len({choice.text for choice in output.outputs}) > 1
