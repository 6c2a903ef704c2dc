"""Decoding features, adapters and embeddings reach the engine from every method, in this process and in another."""

import asyncio
import re
import threading

import numpy as np
import psutil
import pytest

from crosswind import AsyncLLM, BeamSearchParams, InputError, PoolingParams, RequestOutputKind, SamplingParams
from tests.support.adapters import save, with_adapter
from tests.support.front_end import cpu_llm, greedy
from tests.support.oracle import Oracle

pytestmark = pytest.mark.slow

OPTIONS = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 128}
HI = [{"role": "user", "content": "Hi"}]
PATTERN = r"( the| dog|[0-9]){12}"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def llm(talking):
    with cpu_llm(talking, enable_lora=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def remote(talking):
    with AsyncLLM(talking, enable_lora=True, **OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="module")
def adapter(talking, tmp_path_factory):
    return save(with_adapter(Oracle(talking)), tmp_path_factory.mktemp("adapter"))


async def collect(outputs):
    return [output async for output in outputs]


def tokens(output):
    return [choice.token_ids for choice in output.outputs]


def test_an_adapter_applies_in_every_method_to_all_prompts_or_to_each(llm, adapter):
    params = greedy(max_tokens=6, ignore_eos=True)
    plain, adapted = llm.chat([HI, HI], params, lora_request=[None, adapter])
    assert tokens(plain) != tokens(adapted) and (plain.lora_request, adapted.lora_request) == (None, adapter)
    prompt = adapted.prompt_token_ids
    assert list(map(tokens, llm.generate([prompt] * 2, params, lora_request=adapter))) == [tokens(adapted)] * 2
    assert "".join(llm.stream(HI, params, lora_request=adapter)) == adapted.outputs[0].text
    first, wrong, last = llm.generate_iter([HI] * 3, params, lora_request=iter([adapter, "name", None]))
    assert (tokens(first), wrong.param, tokens(last)) == (tokens(adapted), "lora_request", tokens(plain))
    (searched,) = llm.beam_search([prompt], BeamSearchParams(1, 6, ignore_eos=True), adapter)
    assert searched.sequences[0].tokens == prompt + tokens(adapted)[0]
    with pytest.raises(InputError, match="2 prompts but 1 values of lora_request"):
        llm.generate(["a", "a"], params, lora_request=[adapter])


def test_another_process_gives_the_same_and_ranked_outputs_come_in_one_piece(llm, remote, adapter):
    kinds = [
        {"structured_outputs": {"regex": PATTERN}, "n": 2},
        {"allowed_token_ids": [40, 41, 300], "bad_words": ["dog"]},
        {"best_of": 3, "n": 2, "output_kind": RequestOutputKind.DELTA},
        {"use_beam_search": True, "n": 2, "best_of": 3, "early_terminating": "low", "prompt_logprobs": 0},
        {"use_beam_search": True, "n": 2, "stop": ["e", "o"], "frequency_penalty": 1},
    ]
    params = [SamplingParams(seed=0, max_tokens=50, **fields) for fields in kinds]
    expected = llm.generate(["the dog"] * len(kinds), params, lora_request=adapter)

    async def run():
        streams = [remote.generate("the dog", each, lora_request=adapter) for each in params]
        beams = remote.beam_search("the dog", None, BeamSearchParams(3, 50, early_stopping="never"), adapter)
        return await asyncio.gather(*map(collect, [*streams, beams]))

    *streams, (beams,) = asyncio.run(run())
    assert [tokens(outputs[-1]) for outputs in streams] == list(map(tokens, expected))
    assert all(re.fullmatch(PATTERN, choice.text) for choice in streams[0][-1].outputs)
    assert len(streams[2]) == len(streams[3]) == 1 and len(streams[3][0].prompt_logprobs) == 3
    assert tokens(beams)[:2] == tokens(expected[3])


def test_another_process_refuses_processors_and_serves_others_while_a_grammar_is_checked(remote):
    async def run():
        with pytest.raises(InputError, match="logits_processors need the engine in the caller's process"):
            await anext(remote.generate("a", greedy(logits_processors=[lambda ids, logits: logits])))
        endless = greedy(structured_outputs={"regex": "a?" * 100_000})
        slow = asyncio.ensure_future(anext(remote.generate("a", endless)))
        await asyncio.sleep(0)
        *_, last = await collect(remote.generate("a", greedy(structured_outputs={"choice": ["dog"]})))
        assert last.outputs[0].text == "dog" and not slow.done()
        with pytest.raises(InputError, match="too large or too intricate"):
            await slow

    asyncio.run(run())


def test_an_aborted_beam_search_ends_every_choice_and_frees_its_blocks(remote):
    async def run():
        search = asyncio.ensure_future(collect(remote.beam_search("a", "id", BeamSearchParams(3, 2000, True))))
        while not remote.stats().running:
            await asyncio.sleep(0.002)
        await remote.abort("id")
        (output,) = await search
        assert [choice.finish_reason for choice in output.outputs] == ["abort"] * 3
        while remote.stats().used_blocks:
            await asyncio.sleep(0.002)

    asyncio.run(asyncio.wait_for(run(), 60))


def test_drafts_change_nothing_under_a_grammar_and_closing_leaves_no_helper(talking, llm):
    fields = {"structured_outputs": {"regex": "(1 2 3 ){4,}[0-9]"}, "max_tokens": 40, "logit_bias": {2: 100}}
    params = [SamplingParams(seed=0, n=3, **fields), SamplingParams(seed=0, bad_words=["the dog"], **fields)]
    expected = list(map(tokens, llm.generate(["1 2 3 1 2 3"] * 2, params)))
    before = set(threading.enumerate()), set(psutil.Process().children())
    with cpu_llm(talking, speculative_model="[ngram]", num_speculative_tokens=3) as drafting:
        assert list(map(tokens, drafting.generate(["1 2 3 1 2 3"] * 2, params, use_tqdm=False))) == expected
        stats = drafting.stats()
        assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert (set(threading.enumerate()), set(psutil.Process().children())) == before


def test_embeddings_are_cut_as_asked_and_each_model_refuses_the_others_work(llm):
    text = "one two three four five six"
    with cpu_llm(MINILM) as encoder:
        whole, short = encoder.embed([text, "one two"])
        (truncated,) = encoder.embed(text, truncate_prompt_tokens=4)
        (narrow,) = encoder.encode(text, PoolingParams(dimensions=8))
        long, cut = encoder.embed(
            ["a " * 600] * 2, [None, PoolingParams(truncate_prompt_tokens=-1)], return_exceptions=True
        )
        with pytest.raises(InputError, match="cannot generate"):
            encoder.generate(text)
        with pytest.raises(InputError, match="only 384"):
            encoder.embed(text, PoolingParams(dimensions=385))
    assert truncated.prompt_token_ids == short.prompt_token_ids
    assert truncated.outputs.embedding == pytest.approx(short.outputs.embedding, abs=1e-5)
    leading = np.array(whole.outputs.embedding[:8])
    assert narrow.outputs.data.numpy() == pytest.approx(leading / np.linalg.norm(leading), abs=1e-5)
    assert "truncate_prompt_tokens" in str(long) and len(cut.prompt_token_ids) == encoder.info.max_model_len
    with pytest.raises(InputError, match="cannot embed"):
        llm.embed(text)

    with AsyncLLM(MINILM, device="cpu") as remote:
        (output,) = asyncio.run(collect(remote.encode(text, request_id="name")))
    assert output.request_id == "name" and output.outputs.embedding == pytest.approx(whole.outputs.embedding, abs=1e-5)
