import math
import pickle

import msgspec
import numpy as np
import pytest

from crosswind import BeamSearchParams, InputError, RequestOutputKind, SamplingParams, StructuredOutputsParams
from crosswind.sampling_params import from_beam_params

NOT_NUMBERS = [math.nan, np.float16("inf"), math.inf, -math.inf, "1", [1], 10**5000]
REFUSED = {
    "n": [0, 1.5, None, True, 10**9, *NOT_NUMBERS],
    "temperature": [-0.1, 2.1, None, *NOT_NUMBERS],
    "top_p": [0, 1.5, *NOT_NUMBERS],
    "top_k": [-2, 0.5, 2**63, *NOT_NUMBERS],
    "min_p": [-0.1, 1.1, *NOT_NUMBERS],
    "seed": [0.5, 2**64, *NOT_NUMBERS],
    "presence_penalty": [2.5, *NOT_NUMBERS],
    "frequency_penalty": [-2.5, *NOT_NUMBERS],
    "repetition_penalty": [0, -1, 1e39, *NOT_NUMBERS],
    "logit_bias": [{"AI": -100}, {-1: 1}, {1: math.nan}, {1: math.inf}, {1: "2"}, [1]],
    "stop": ["", ["a", ""], [5], 5, b"a", ["\ud83d"]],
    "stop_token_ids": [[-1], ["a"], "12", [[1]], [2**63]],
    "max_tokens": [0, -1, 2**63, *NOT_NUMBERS],
    "min_tokens": [-1, 17, *NOT_NUMBERS],
    "logprobs": [-2, *NOT_NUMBERS],
    "prompt_logprobs": [-2, *NOT_NUMBERS],
    "truncate_prompt_tokens": [0, -2, *NOT_NUMBERS],
    "ignore_eos": ["false", None, np.array([True, False])],
    "detokenize": ["no"],
    "output_kind": ["delta"],
    "structured_outputs": ["json", {1: 2}],
    "guided_decoding": [5],
    "allowed_token_ids": [[], [-1], ["a"]],
    "bad_words": [[""], [" "], [5]],
    "logits_processors": [[5], "module.function"],
    "best_of": [0, *NOT_NUMBERS],
    "use_beam_search": ["yes"],
    "length_penalty": [1000, *NOT_NUMBERS],
    "early_stopping": ["always", None, True],
    "early_terminating": ["medium", True],
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_value_is_refused_by_name_whether_given_or_set_later(name):
    for value in REFUSED[name]:
        with pytest.raises(InputError, match=name) as refusal:
            SamplingParams(**{name: value})
        assert refusal.value.param == name
        params = SamplingParams()
        setattr(params, name, value)
        with pytest.raises(InputError, match=name):
            params.clone()


def test_loose_spellings_become_plain_values_that_cross_to_another_process():
    params = SamplingParams(
        n=np.int64(2),
        temperature=np.float32(0.5),
        top_k=40.0,
        seed=-1,
        logit_bias={"7": np.float16(2), np.int32(8): 1},
        stop=np.str_("end"),
        stop_token_ids=(np.int64(3), None),
        ignore_eos=np.True_,
        logprobs=True,
        output_kind=RequestOutputKind.DELTA,
    )
    assert (params.n, params.top_k, params.seed, params.logprobs) == (2, 40, None, 1)
    assert (params.logit_bias, params.stop, params.stop_token_ids) == ({7: 2.0, 8: 1.0}, ["end"], [3])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(params), type=SamplingParams) == params


def test_extreme_values_stay_positive_and_finite_in_float32():
    params = SamplingParams(temperature=1e-300, top_p=1e-300, repetition_penalty=1e-300, logit_bias={1: 1e300})
    assert params.temperature == 0.01
    values = np.float32([params.top_p, params.repetition_penalty, params.logit_bias[1]])
    assert ((values > 0) & np.isfinite(values)).all()
    assert SamplingParams(logit_bias={1: -math.inf}).logit_bias[1] < -1e9


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], stop_token_ids=[1], logit_bias={1: 1})
    clone = params.clone()
    for container in (params.stop, params.stop_token_ids, params.logit_bias):
        container.clear()
    assert (clone.stop, clone.stop_token_ids, clone.logit_bias) == (["a"], [1], {1: 1})


def test_stop_strings_need_text():
    with pytest.raises(InputError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


def test_a_refusal_survives_pickling():
    error = pickle.loads(pickle.dumps(InputError("no", "n", 3)))
    assert (str(error), error.param, error.index) == ("no", "n", 3)


def test_fields_of_vllm_that_ask_for_nothing_are_passed_over():
    idle = {"use_beam_search": False, "length_penalty": 1.0, "extra_args": {}, "flat_logprobs": None}
    assert SamplingParams(n=2, **idle) == SamplingParams(2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("flat_logprobs", True, "does not support flat_logprobs"),
        ("length_penalty", 2, "without use_beam_search"),
        ("early_terminating", "low", "without use_beam_search"),
        ("max_new_tokens", 5, "Did you mean 'max_tokens'"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused_whether_it_is_passed_or_set(name, value, message):
    with pytest.raises(InputError, match=message) as refusal:
        SamplingParams(**{name: value})
    assert refusal.value.param == name
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(InputError, match=message):
        params.clone()


def test_from_optional_takes_none_for_the_default():
    params = SamplingParams.from_optional(n=None, temperature=None, top_k=5, max_tokens=None)
    assert params == SamplingParams(top_k=5, max_tokens=None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 3, "best_of": 2}, "at least n"),
        ({"best_of": 2, "temperature": 0}, "temperature above 0"),
        ({"use_beam_search": True, "early_stopping": True, "early_terminating": "low"}, "contradicts"),
        ({"structured_outputs": {"regex": "a"}, "guided_decoding": {"regex": "a"}}, "either"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "got regex and choice"),
        ({"structured_outputs": {"json_object": False}}, "got none"),
        ({"structured_outputs": {"choice": []}}, "at least one"),
        ({"structured_outputs": {"json": {"const": math.nan}}}, "cannot be written"),
        ({"structured_outputs": {"json": dict}}, "pydantic class"),
        ({"structured_outputs": {"regexp": "a"}}, "Did you mean 'regex'"),
        ({"structured_outputs": {"regex": "a", "structural_tag": "{}"}}, "does not support structural_tag"),
        ({"structured_outputs": {"regex": "a", "reasoning": "</think>"}}, "an opening and a closing"),
    ],
)
def test_fields_that_do_not_go_together_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        SamplingParams(**fields)


def test_early_terminating_is_a_spelling_of_early_stopping():
    for level, meant in (("high", True), ("low", "never")):
        assert SamplingParams(use_beam_search=True, early_terminating=level).clone().early_stopping == meant
        assert from_beam_params(BeamSearchParams(2, 5, early_terminating=level)).early_stopping == meant


def test_a_schema_is_read_when_it_is_given_and_keeps_its_order():
    schema = {"properties": {"b": {}, "a": {}}}
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
    schema.clear()
    assert params.clone().structured_outputs.json == '{"properties": {"b": {}, "a": {}}}'
    assert StructuredOutputsParams.from_optional(json=None, json_object=False) is None
