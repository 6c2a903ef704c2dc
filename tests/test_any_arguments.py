"""Whatever is passed is either refused with a `ValueError` that names it, or kept as plain values."""

from fractions import Fraction

import msgspec
import numpy as np
from hypothesis import example, given, settings

from crosswind import InputError, LoRARequest, PoolingParams, SamplingParams
from crosswind.config import OPTION_NAMES, EngineConfig
from crosswind.vllm_options import UNSUPPORTED_OPTIONS
from tests.support.front_end import input_processor, tokenizer
from tests.support.junk import JUNK, keywords

quickly = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def made(make, **fields):
    try:
        return make(**fields)
    except InputError as error:
        assert error.param


@quickly
@given(keywords([*vars(SamplingParams()), "extra_args", "flat_logprobs"]))
@example({"stop": np.array(1)})
@example({"extra_args": np.array([1, 2])})
@example({"use_beam_search": True, "early_terminating": np.array([1, 2])})
def test_sampling_params(fields):
    if params := made(SamplingParams, **fields):
        assert params.clone() == params
        if not params.logits_processors:
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(params), type=SamplingParams) == params


@quickly
@given(keywords([*vars(PoolingParams()), "task", "normalize"]))
def test_pooling_params(fields):
    if params := made(PoolingParams, **fields):
        assert all(value is None or type(value) is int for value in vars(params).values())


@quickly
@given(keywords(["lora_name", "lora_int_id", "lora_path", "lora_local_path", "base_model_name"]))
@example({"base_model_name": []})
@example({"lora_int_id": np.array([1, 2])})
def test_adapters(fields):
    if request := made(LoRARequest, **{"lora_name": "a", "lora_int_id": 1, "lora_path": "b"} | fields):
        assert request in {request} and (type(request.lora_int_id), type(request.lora_path)) == (int, str)


@quickly
@given(JUNK)
@example(["\ud800"])
@example([Fraction(10**400)])
def test_prompts(prompt):
    (job,) = input_processor(tokenizer()).read([prompt], [SamplingParams()])
    assert isinstance(job, InputError) or {type(token) for token in job.prompt_token_ids} == {int}


@quickly
@given(keywords([*OPTION_NAMES, *UNSUPPORTED_OPTIONS]))
@example({"swap_space": 10**400})
@example({"max_model_len": np.array([1, 2])})
def test_engine_options(options):
    try:
        config = EngineConfig.from_options(**{"model": "m"} | options)
    except ValueError as error:
        assert getattr(error, "param", None) or any(name.removesuffix("config") in str(error) for name in options)
    else:
        assert not config.backend_options
