"""Each family against transformers, in float32, through the whole engine."""

import pytest
import torch

from crosswind.models.families import llama, qwen
from crosswind.sampling_params import SamplingParams
from tests.support.checkpoints import FAMILIES, SMOLLM2, write_tiny
from tests.support.oracle import Oracle
from tests.support.reference import (
    SMALL_CONFIG,
    assert_greedy,
    edit_config,
    generate,
    ids,
    random_prompts,
    running,
)

SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 256},
}


def assert_matches_transformers(folder, oracle=None):
    prompts = random_prompts(70, 1, 17)
    with running(folder, max_num_batched_tokens=48) as engine:
        assert_greedy(oracle or Oracle(folder), prompts, generate(engine, prompts))


def assert_matches_under_pressure(model, oracle, preemption_mode):
    prompts = [[5] * 32 + tail for tail in random_prompts(0, 13, 30, 0, 1, 22)]
    options = {"num_gpu_blocks_override": 7, "max_num_batched_tokens": 40, "async_scheduling": True}
    with running(model, preemption_mode=preemption_mode, **options) as engine:
        assert_greedy(oracle, prompts, generate(engine, prompts, max_tokens=20))
        assert engine.stats().preemptions and engine.stats().prefix_hits


@pytest.mark.parametrize("preemption_mode", [pytest.param("recompute", marks=pytest.mark.slow), "swap"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_chunked_cached_and_preempted_requests_match(tiny, family, preemption_mode):
    assert_matches_under_pressure(tiny(family), Oracle(tiny(family)), preemption_mode)


@pytest.mark.slow
@pytest.mark.parametrize("preemption_mode", ["recompute", "swap"])
def test_they_match_on_real_weights_too(smollm2_oracle, preemption_mode):
    assert_matches_under_pressure(SMOLLM2, smollm2_oracle, preemption_mode)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True, "rms_norm_eps": 0.01}),
        ("llama", {"num_key_value_heads": 6, "head_dim": 32}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 20}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_variant_of_the_decoder_matches(tmp_path, family, settings):
    assert_matches_transformers(write_tiny(tmp_path, family, **settings))


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        *((kind, {}) for kind in SCALINGS),
        ("yarn", {"attention_factor": 1.5, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}),
        ("yarn", {"mscale": 2.0, "mscale_all_dim": 0.5}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_rope_scaling_matches_in_the_old_spelling_and_the_new(tmp_path, kind, extra):
    folder, scaling = write_tiny(tmp_path, "llama"), SCALINGS[kind] | extra
    edit_config(folder, "rope_parameters", rope_theta=5000.0, rope_scaling={"type": kind, **scaling})
    oracle = Oracle(folder)
    assert_matches_transformers(folder, oracle)
    edit_config(folder, "rope_theta", "rope_scaling", rope_parameters={"rope_type": kind, "rope_theta": 5e3, **scaling})
    assert_matches_transformers(folder, oracle)


def test_scaling_that_is_added_by_hand_keeps_the_models_theta():
    added = SMALL_CONFIG | {"rope_scaling": {"type": "yarn", **SCALINGS["yarn"]}}
    saved = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    assert llama.describe(added | saved) == llama.describe(added | {"rope_theta": 1e6})


@pytest.mark.parametrize(("kind", "reach"), [("linear", 1024), ("dynamic", 256), ("llama3", 256), ("yarn", 1024)])
def test_how_far_each_scaling_reaches(kind, reach):
    assert llama.describe(SMALL_CONFIG | {"rope_scaling": {"rope_type": kind, **SCALINGS[kind]}}).max_positions == reach


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": True}, "num_hidden_layers"),
        ({"vocab_size": 99.5}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
    ],
    ids=str,
)
def test_a_setting_that_the_decoder_would_not_reproduce_is_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=named):
        llama.describe(SMALL_CONFIG | settings)


def test_a_prompt_is_scored_alike_with_a_cold_cache_and_a_warm_one(tiny):
    (prompt,) = random_prompts(50)
    expected = Oracle(tiny()).logprobs(prompt)
    params = SamplingParams(temperature=0, prompt_logprobs=2, logprobs=3)
    with running(tiny(), max_num_batched_tokens=16) as engine:
        for _ in range(2):
            (tokens,) = generate(engine, [prompt], params, max_tokens=1)
            assert ids(tokens)[:-1] == prompt[1:]
            assert [len(token.top.token_ids) for token in tokens] == [2] * 49 + [3]
            for token, row in zip(tokens, expected, strict=True):
                best = row.topk(len(token.top.token_ids))
                assert token.top.token_ids == best.indices.tolist()
                assert token.top.logprobs == pytest.approx(best.values.tolist(), abs=2e-3)
                assert token.logprob == pytest.approx(row[token.token_id].item(), abs=2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.05), (torch.bfloat16, 0.3)])
@pytest.mark.slow
def test_16_bit_dtypes_stay_near_float32(tiny, dtype, tolerance):
    (prompt,) = random_prompts(20)
    with running(tiny("qwen3"), dtype=dtype) as engine:
        (tokens,) = generate(engine, [prompt])
    Oracle(tiny("qwen3")).assert_greedy(prompt, ids(tokens), [token.logprob for token in tokens], tolerance)
