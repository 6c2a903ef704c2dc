"""`LLM` on a tiny random model."""

import copy
import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from crosswind import InputError, RequestOutput, SamplingParams, TokensPrompt
from tests.support.front_end import EOS, cpu_llm, greedy
from tests.support.oracle import Oracle

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(talking):
    with cpu_llm(talking, max_model_len=128, async_scheduling=True) as llm:
        yield llm


def choices(outputs):
    return [[(c.token_ids, c.text, c.finish_reason, c.stop_reason) for c in output.outputs] for output in outputs]


def only_words(llm):
    """Random bytes are rarely UTF-8, and transformers then blots out their valid neighbours too."""
    return {token: -100 for name, token in llm.get_tokenizer().get_vocab().items() if name.startswith("<")}


def test_every_way_to_give_prompts_gives_the_same_output(llm):
    ids, params = llm.get_tokenizer().encode("the dog"), greedy(max_tokens=3)
    expected = choices(llm.generate("the dog", params))
    assert len(expected) == 1
    for prompts in (["the dog"], {"prompt": "the dog"}, TokensPrompt(prompt_token_ids=ids), ids, np.array([ids])):
        assert choices(llm.generate(prompts, [params], False, lora_request=None)) == expected
    assert choices(llm.generate(iter(["the dog"]), params)) == expected
    assert choices(llm.generate(prompt_token_ids=[ids], sampling_params=params)) == expected
    assert llm.generate([]) == []


def test_prompt_plus_text_is_what_transformers_decodes(llm):
    params = SamplingParams(n=8, max_tokens=6, seed=0, logit_bias=only_words(llm))
    (output,) = llm.generate("the dog", params)
    for choice in output.outputs:
        ids = output.prompt_token_ids + choice.token_ids
        assert output.prompt + choice.text == llm.get_tokenizer().decode(ids, skip_special_tokens=True)
    assert any(choice.text.startswith(" ") for choice in output.outputs)


def test_all_parameters_in_one_batch_give_what_each_gives_alone(llm, talking):
    words = only_words(llm)
    mixed = [
        {"temperature": 0, "n": 2},
        {"n": 3, "temperature": 1.5},
        {"top_k": 1},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"presence_penalty": 2, "logit_bias": {300: 100, 301: 100}, "temperature": 0},
        {"frequency_penalty": -2},
        {"repetition_penalty": 2},
        {"logit_bias": words, "stop": ["e", "o"]},
        {"logit_bias": words, "stop": ["e", "o"], "include_stop_str_in_output": True},
        {"logit_bias": {300: 100}, "stop_token_ids": [300, None]},
        {"logit_bias": {EOS: 100}, "min_tokens": 3},
        {"logit_bias": {EOS: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"logprobs": 2, "prompt_logprobs": 1, "temperature": 0.5},
        {"truncate_prompt_tokens": 2, "detokenize": False, "spaces_between_special_tokens": False},
    ]
    params = [SamplingParams(max_tokens=8, seed=1, **fields) for fields in mixed]
    untouched = copy.deepcopy(params)
    together = llm.generate(["the quick brown fox"] * len(params), params)
    assert choices(together) == choices(llm.generate("the quick brown fox", each)[0] for each in params)
    assert params == untouched

    first = [output.outputs[0] for output in together]
    assert first[0].token_ids == first[2].token_ids != first[1].token_ids
    assert first[9].text == first[8].text + first[8].stop_reason
    assert (first[10].token_ids, first[10].text, first[10].stop_reason) == ([300], "", 300)
    assert (len(first[11].token_ids), first[11].finish_reason, first[11].stop_reason) == (4, "stop", None)
    assert first[12].text == "</s>" * 8
    assert (len(together[14].prompt_token_ids), first[14].text) == (2, "")
    oracle = Oracle(talking)
    for output, choice in zip(together, first, strict=True):
        start = len(output.prompt_token_ids) - 1
        table = oracle.logprobs(output.prompt_token_ids + choice.token_ids)[start:]
        expected = sum(table[at, token].item() for at, token in enumerate(choice.token_ids))
        assert choice.cumulative_logprob == pytest.approx(expected, abs=2e-3)


def test_the_longest_prompt_yields_one_token(llm):
    (choice,) = llm.generate([5] * 127, greedy(max_tokens=None, ignore_eos=True))[0].outputs
    assert (len(choice.token_ids), choice.finish_reason) == (1, "length")


def test_a_bad_prompt_is_named_and_nothing_runs(llm):
    steps = llm.stats().steps
    with pytest.raises(InputError, match="Prompt 1: The prompt has 201 tokens") as refusal:
        llm.generate(["the", " dog" * 200, "the"])
    assert (refusal.value.index, refusal.value.param, llm.stats().steps) == (1, "prompt", steps)
    assert len(llm.generate(["the"])) == 1


def test_the_garbage_collector_runs_more_rarely_only_during_a_call(llm):
    usual, during = gc.get_threshold(), []
    llm.generate("the", greedy(max_tokens=1, logits_processors=[lambda _, x: during.append(gc.get_threshold()) or x]))
    with pytest.raises(InputError):
        llm.generate([-1])
    assert during[0][0] > usual[0] and gc.get_threshold() == usual


def test_errors_can_be_had_by_row(llm):
    outcomes = llm.generate([7, "the", [60000], "dog"], greedy(max_tokens=2), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [InputError, RequestOutput, InputError, RequestOutput]
    assert (outcomes[2].index, outcomes[3].prompt) == (2, "dog")
    outcomes = llm.chat([[], HI], greedy(max_tokens=2), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [InputError, RequestOutput]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either prompts or prompt_token_ids"),
        ({"prompts": ["a", "b"], "sampling_params": [greedy()]}, "2 prompts but 1 values of sampling_params"),
        ({"prompts": "a", "sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
        ({"prompts": "a", "lora_request": "adapter"}, "LoRA"),
        ({"prompts": "a", "priority": [1]}, "scheduling_policy"),
    ],
)
def test_a_mistaken_call_names_its_cause(llm, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(**arguments)


def test_a_stream_adds_up_to_the_whole_text(llm):
    params = SamplingParams(seed=3, max_tokens=20, ignore_eos=True)
    pieces = list(llm.stream("the dog", params))
    assert len(pieces) > 5 and "".join(pieces) == llm.generate("the dog", params)[0].outputs[0].text
    assert "".join(llm.stream(HI, params)) == llm.chat(HI, params)[0].outputs[0].text
    with pytest.raises(InputError, match="n=1"):
        llm.stream("the dog", SamplingParams(n=2))


def test_a_cached_prefix_is_shared_only_under_the_same_salt_until_it_is_reset(llm):
    def cached(**salt):
        return llm.generate({"prompt_token_ids": [9] * 70, **salt}, greedy(max_tokens=1))[0].num_cached_tokens

    assert [cached(), cached(cache_salt="a"), cached(cache_salt="b")] == [0, 0, 0]
    assert cached() == cached(cache_salt="a") >= 64
    assert llm.reset_prefix_cache() and cached() == 0


def test_threads_share_batches_and_each_gets_its_own_outputs(llm):
    def ask(seed):
        return choices(llm.generate([[5, seed]], SamplingParams(seed=seed, max_tokens=30, ignore_eos=True), False))

    alone, steps = [ask(seed) for seed in range(6)], llm.stats().steps
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == alone
    assert llm.stats().steps - steps < 6 * 30


def test_the_more_urgent_prompt_runs_first(talking):
    with cpu_llm(talking, scheduling_policy="priority", max_num_seqs=1) as llm:
        late, early = llm.generate(["the", "dog"], greedy(max_tokens=3), priority=[5, -5])
    assert early.metrics.finished_time <= late.metrics.first_token_time


def test_the_progress_bar_shows_both_rates(llm, capsys):
    llm.generate(["the", "dog"], greedy(max_tokens=2))
    assert re.search(r"2/2 .*input [\d,.]+ tok/s, output [\d,.]+ tok/s", capsys.readouterr().err)
    llm.generate("the", greedy(max_tokens=2), use_tqdm=False)
    assert not capsys.readouterr().err
