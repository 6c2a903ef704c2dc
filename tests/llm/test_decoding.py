"""Structured output, filters, processors, `best_of` and beams on SmolLM2, in a cache small enough to be fought over."""

import json
import math
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

from crosswind import BeamSearchParams, EngineError, GuidedDecodingParams, InputError, SamplingParams
from crosswind.sampling_params import StructuredOutputsParams
from tests.support.checkpoints import SMOLLM2
from tests.support.front_end import cpu_llm, greedy

pytestmark = pytest.mark.slow

CAPITAL = "The capital of France is"
COUNTING = "1, 2, 3, 4,"
STORY = "Once upon a time, in a village by the sea, there lived an old fisherman who had never caught a"
EOS, NEWLINE, SPACE = 2, 198, 216


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Pet | None


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    Home.model_json_schema(),
    record(name={"type": "string", "minLength": 2, "maxLength": 12}, ok={"type": "boolean"}),
    record(城市={"enum": ["北京", 'a "b"', None, 1.5]}),
    {"type": "array", "items": {"type": "integer", "minimum": -5, "exclusiveMaximum": 70}, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "number", "maximum": 9}], "items": False},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"anyOf": [{"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999}, record(a={"type": "null"})]},
    {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1},
]


@pytest.fixture(scope="module")
def llm():
    with cpu_llm(SMOLLM2, block_size=16, num_gpu_blocks_override=64) as llm:
        yield llm


def choices(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def structured(**fields):
    return {"structured_outputs": StructuredOutputsParams(**fields)}


def test_of_200_sampled_outputs_every_one_that_stops_is_valid(llm):
    params = [SamplingParams(n=20, seed=0, max_tokens=28, **structured(json=schema)) for schema in SCHEMAS]
    preemptions, stopped = llm.stats().preemptions, 0
    for schema, output in zip(SCHEMAS, llm.generate(["As JSON:\n"] * 10, params, use_tqdm=False), strict=True):
        texts = [choice.text for choice in output.outputs if choice.finish_reason == "stop"]
        for text in texts:
            value = json.loads(text.replace('"0000-', '"2000-'))  # RFC 3339 has a year 0, but Python's dates do not
            jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
        assert texts
        stopped += len(texts)
    assert stopped > 150 and llm.stats().preemptions > preemptions


def test_a_pydantic_class_serves_as_a_schema_under_the_older_name(llm):
    params = greedy(max_tokens=40, guided_decoding=GuidedDecodingParams(json=Pet, backend="xgrammar"))
    text = "".join(llm.stream([{"role": "user", "content": "Describe a dog that is 3 years old, as JSON."}], params))
    assert Pet.model_validate_json(text) == Pet(kind="dog", age=3)


def test_a_model_that_loves_white_space_still_finishes(llm):
    fields = {"logit_bias": {NEWLINE: 20, SPACE: 20}, **structured(json=record(ok={"type": "boolean"}))}
    params = [
        greedy(max_tokens=64, **fields),
        SamplingParams(n=3, max_tokens=64, **fields),
        greedy(max_tokens=3, **fields),
    ]
    *whole, cut = (choice for output in llm.generate(["Is it?"] * 3, params) for choice in output.outputs)
    assert all(choice.finish_reason == "stop" and set(json.loads(choice.text)) == {"ok"} for choice in whole)
    assert cut.finish_reason == "length"


def test_the_form_outranks_min_tokens_and_ignore_eos_pads_it(llm):
    digits, word = structured(regex=" [0-9]+"), structured(choice=[" Paris"])
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 8}
    params = [
        greedy(min_tokens=5, **eager, **digits),
        greedy(min_tokens=5, **word),
        greedy(ignore_eos=True, max_tokens=4, **word),
    ]
    held, short, padded = (output.outputs[0] for output in llm.generate([CAPITAL] * 3, params))
    assert re.fullmatch(" [0-9]{4}", held.text) and held.finish_reason == "stop"
    assert (short.text, short.finish_reason) == (" Paris", "stop")
    assert (padded.text, padded.token_ids[1:], padded.finish_reason) == (" Paris", [EOS] * 3, "length")


def test_filters_draw_the_likeliest_token_that_is_left_and_report_its_raw_logprob(llm):
    (free,) = choices(llm, CAPITAL, greedy(max_tokens=1, logprobs=4))
    _, second, third, fourth = free.logprobs[0]
    assert free.text == " Paris"
    for fields, token in [({"bad_words": ["Paris"]}, second), ({"allowed_token_ids": [fourth, third]}, third)]:
        (choice,) = choices(llm, CAPITAL, greedy(max_tokens=1, **fields))
        assert choice.token_ids == [token]
        assert choice.cumulative_logprob == pytest.approx(free.logprobs[0][token].logprob, abs=1e-4)
    (choice,) = choices(llm, COUNTING, greedy(max_tokens=5, bad_words=["5, 6"]))
    assert choice.text.startswith(" 5, ") and "6" not in choice.text


def test_processors_see_the_ids_and_change_the_logits(llm):
    seen = []

    def watch(prompt_ids, output_ids, logits):
        seen.append((list(prompt_ids), list(output_ids), logits.shape))
        return logits

    def count_up(output_ids, logits, first=100):
        return torch.where(torch.arange(len(logits)) == first + len(output_ids), 0, -math.inf)

    (choice,) = choices(llm, [7, 8], SamplingParams(max_tokens=3, logits_processors=[watch, count_up]))
    assert choice.token_ids == [100, 101, 102]
    assert seen == [([7, 8], choice.token_ids[:count], (llm.info.vocab_size,)) for count in range(3)]


def test_a_bad_schema_or_a_processor_that_raises_harms_no_other_request(llm):
    def broken(output_ids, logits):
        return logits if len(output_ids) < 2 else {}["missing"]

    stream = llm.stream(COUNTING, greedy(max_tokens=6))
    opening = next(stream)
    params = [greedy(logits_processors=[broken]), greedy(**structured(json={"type": "text"})), greedy(max_tokens=1)]
    failed, refused, fine = llm.generate([CAPITAL] * 3, params, return_exceptions=True)
    assert isinstance(failed, EngineError) and "KeyError: 'missing'" in str(failed)
    assert isinstance(refused, InputError) and "Invalid type" in str(refused)
    assert (fine.outputs[0].text, opening + "".join(stream)) == (" Paris", " 5, 6,")


def test_best_of_keeps_the_likeliest_of_what_n_would_give(llm):
    fields = {"seed": 3, "max_tokens": 6, "stop": ["."]}
    drawn = choices(llm, CAPITAL, SamplingParams(n=5, **fields))
    best = sorted(drawn, key=lambda choice: -choice.cumulative_logprob)[:2]
    kept = choices(llm, CAPITAL, SamplingParams(n=2, best_of=5, **fields))
    assert [(choice.index, choice.text) for choice in kept] == [(0, best[0].text), (1, best[1].text)]
    assert best != drawn[:2]
    assert list(llm.stream(CAPITAL, SamplingParams(best_of=5, **fields))) == [best[0].text]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"early_terminating": "high", "length_penalty": 0.5}, {"early_stopping": True, "length_penalty": 0.5}),
        ({"early_terminating": "low", "length_penalty": 2.0}, {"early_stopping": "never", "length_penalty": 2.0}),
    ],
)
def test_beams_are_those_of_transformers_cold_and_from_the_prefix_cache(llm, smollm2_oracle, ours, theirs):
    tokenizer = llm.get_tokenizer()
    text = "<|im_start|>user\nAnswer in one word only. What is the capital of France?<|im_end|>\n"
    text += "<|im_start|>assistant\nParis"
    prompt = tokenizer.encode(text)
    rows = smollm2_oracle.model.generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=8, do_sample=False, **theirs
    )
    expected = [row[: row.index(EOS) + 1] if EOS in row else row for row in rows[:, len(prompt) :].tolist()]
    assert any(EOS in tokens for tokens in expected)

    llm.reset_prefix_cache()
    (searched,) = llm.beam_search([{"prompt": text}], BeamSearchParams(beam_width=3, max_tokens=8, **ours))
    assert [beam.tokens for beam in searched.sequences] == [prompt + tokens for tokens in expected]
    (output,) = llm.generate(text, SamplingParams(n=2, best_of=3, use_beam_search=True, max_tokens=8, **ours))
    assert output.num_cached_tokens and [choice.token_ids for choice in output.outputs] == expected[:2]
    for beam, choice in zip(searched.sequences, output.outputs, strict=False):
        assert beam.text == text + choice.text and beam.finish_reason == choice.finish_reason
        scores = [entry[token].logprob for token, entry in zip(choice.token_ids, beam.logprobs, strict=True)]
        assert beam.cum_logprob == pytest.approx(sum(scores)) == pytest.approx(choice.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize(("stop", "penalty"), [(["is is", "ity"], 1.0), ([], 1.8)])
def test_stop_strings_and_penalties_steer_beams_as_in_transformers(llm, smollm2_oracle, stop, penalty):
    tokenizer = llm.get_tokenizer()
    prompt = tokenizer.encode(CAPITAL)

    def has_stopped(row):
        return EOS in row or any(each in tokenizer.decode(row) for each in stop)

    rows = smollm2_oracle.model.generate(
        torch.tensor([prompt]),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=7,
        repetition_penalty=penalty,
        stopping_criteria=[lambda rows, _: torch.tensor([has_stopped(row[len(prompt) :].tolist()) for row in rows])],
    )[:, len(prompt) :].tolist()
    expected = [next((row[:end] for end in range(len(row)) if has_stopped(row[:end])), row) for row in rows]
    fields = {"n": 3, "use_beam_search": True, "max_tokens": 7}
    beams = choices(llm, prompt, SamplingParams(stop=stop, repetition_penalty=penalty, **fields))
    assert [beam.token_ids for beam in beams] == expected
    assert expected != [beam.token_ids for beam in choices(llm, prompt, SamplingParams(**fields))]
    for beam in beams:
        text = tokenizer.decode(beam.token_ids, skip_special_tokens=True)
        assert beam.text == (text.partition(beam.stop_reason)[0] if beam.stop_reason else text)
    assert any(beam.stop_reason for beam in beams) == bool(stop)


def test_each_kind_gives_the_same_alone_and_in_a_crowd_that_is_preempted():
    kinds = [
        {},
        structured(regex=r"( [a-z]+){30}"),
        {"bad_words": ["fish", "the sea"]},
        {"allowed_token_ids": list(range(250, 900))},
        {"logits_processors": [lambda output_ids, logits: logits.roll(len(output_ids) % 2)]},
        {"best_of": 2},
        {"best_of": 2, "n": 2, "use_beam_search": True, "stop": " the sea", "repetition_penalty": 1.2},
    ]
    params = [SamplingParams(seed=1, max_tokens=14, ignore_eos=True, **fields) for fields in kinds]
    with cpu_llm(SMOLLM2, block_size=16, num_gpu_blocks_override=9) as llm:
        alone = [[choice.token_ids for choice in choices(llm, STORY, each)] for each in params]
        assert not llm.stats().preemptions
        for order in (slice(None), slice(None, None, -1)):
            crowd = llm.generate([STORY] * len(params), params[order], use_tqdm=False)
            assert [[choice.token_ids for choice in output.outputs] for output in crowd] == alone[order]
        assert llm.stats().preemptions > 3 and not llm.stats().used_blocks
