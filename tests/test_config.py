import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from crosswind.config import OPTION_NAMES, EngineConfig
from crosswind.options import check_options, option
from crosswind.vllm_options import IGNORED_OPTIONS, UNSUPPORTED_OPTIONS

DEFAULT = EngineConfig("m")


def read(**options):
    return EngineConfig.from_options(**{"model": "m"} | options)


def test_each_name_has_one_meaning():
    names = [*OPTION_NAMES, *IGNORED_OPTIONS, *UNSUPPORTED_OPTIONS]
    assert len(names) == len(set(names))


def test_vllms_tuning_options_are_ignored():
    assert read(disable_log_stats=True, compilation_config={"level": 3}, num_scheduler_steps=8) == DEFAULT


def test_replicas_are_refused_with_the_places_that_have_them():
    with pytest.raises(ValueError, match=r"Only the server.*data_parallel_size=2"):
        read(data_parallel_size=2)


def test_a_feature_that_is_not_asked_for_may_be_named():
    assert read(pipeline_parallel_size=1, quantization=None, kv_cache_dtype="auto", hf_token=True) == DEFAULT


@pytest.mark.parametrize(
    "options",
    [{"decode_context_parallel_size": 2}, {"calculate_kv_scales": True}, {"pooler_config": {"a": 1}}],
    ids=str,
)
def test_a_feature_that_is_lacking_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"does not support {next(iter(options))}="):
        read(**options)


def test_a_token_is_not_repeated_in_the_error():
    with pytest.raises(ValueError, match="HF_TOKEN") as error:
        read(hf_token="made-up")
    assert "made-up" not in str(error.value)


def test_vllms_ways_to_ask_for_the_default():
    assert read(dtype=None, swap_space=None, max_model_len=-1) == read(max_model_len="auto") == DEFAULT
    assert read(seed=None).seed is None


def test_paths_torch_objects_and_numpy_numbers_become_plain_values():
    config = read(
        model=Path("m"),
        dtype=torch.bfloat16,
        device=torch.device("cuda", 0),
        seed=np.int64(2**62 + 1),
        kv_cache_memory_bytes=2e9,
        gpu_memory_utilization=np.float32(0.5),
    )
    assert config == EngineConfig(
        "m",
        dtype="bfloat16",
        device="cuda:0",
        seed=2**62 + 1,
        kv_cache_memory_bytes=2 * 10**9,
        gpu_memory_utilization=0.5,
    )


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("model", None, "a string"),
        ("dtype", torch.int8, "one of 'auto'"),
        ("preemption_mode", "Swap", "one of 'recompute', 'swap'"),
        ("enforce_eager", "false", "True or False"),
        ("max_num_seqs", True, "a whole number"),
        ("max_num_seqs", 1.5, "a whole number"),
        ("max_num_seqs", "8", "a whole number"),
        ("max_num_seqs", math.inf, "a whole number"),
        ("max_num_seqs", 0, "at least 1"),
        ("max_model_len", 1, "at least 2"),
        ("swap_space", -1, "at least 0"),
        ("swap_space", math.nan, "a number"),
        ("gpu_memory_utilization", 0, "above 0 and at most 1"),
        ("gpu_memory_utilization", 90, "above 0 and at most 1"),
    ],
)
def test_a_bad_value_is_told_what_it_must_be(name, value, wanted):
    with pytest.raises(ValueError, match=f"{name} must be {wanted}"):
        read(**{name: value})


def test_speculative_config_is_read_into_the_plain_options():
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4, "prompt_lookup_min": None}
    plain = {"speculative_model": "[ngram]", "num_speculative_tokens": 3, "ngram_prompt_lookup_max": 4}
    assert read(speculative_config=lookup) == read(**plain)
    assert read(speculative_config={"model": Path("small")}) == read(speculative_model="small")


@pytest.mark.parametrize(
    ("options", "embeds"),
    [
        ({}, None),
        ({"convert": "none"}, None),
        ({"runner": "pooling"}, True),
        ({"task": "embed"}, True),
        ({"convert": "embed"}, True),
        ({"task": "generate"}, False),
    ],
)
def test_there_are_three_ways_to_ask_for_embeddings(options, embeds):
    assert read(**options).embeds is embeds


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runner": "generate", "task": "embed"}, "both to generate and to embed"),
        ({"task": "transcription"}, "task must be one of"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "uni"}, "runs one device"),
        ({"max_loras": 3, "max_cpu_loras": 2}, "at least max_loras"),
        ({"override_generation_config": {"max_tokens": 5}}, "max_new_tokens; not 'max_tokens'"),
        ({"override_generation_config": {"top_p": 2}}, "top_p must be"),
        ({"hf_overrides": print}, "hf_overrides must be a dict"),
        ({"num_speculative_tokens": 3}, "needs speculative_model"),
        ({"speculative_model": "small", "ngram_prompt_lookup_max": 3}, r"need speculative_model='\[ngram\]'"),
        ({"speculative_model": "ngram", "ngram_prompt_lookup_min": 4, "ngram_prompt_lookup_max": 3}, "not be above"),
        ({"speculative_config": {"method": "eagle"}}, "not 'eagle'"),
        ({"speculative_config": {"model": "small", "revision": "x"}}, "not 'revision'"),
        ({"speculative_config": {"model": "small", "num_speculative_tokens": 0}}, "at least 1"),
        ({"speculative_config": {"model": "small"}, "speculative_model": "other"}, "contradicts speculative_model"),
    ],
)
def test_options_that_make_no_sense_together_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        read(**options)


def test_a_backends_option_may_be_of_any_class():
    @dataclasses.dataclass
    class Options:
        blob: bytes = option(b"", "")

    with pytest.raises(ValueError, match=r"blob must be .*bytes"):
        check_options(Options("text"))
