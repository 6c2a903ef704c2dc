"""Each family against transformers, in float32, through the whole engine."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from crosswind.sampling_params import SamplingParams
from tests.support.architectures import randomise
from tests.support.checkpoints import FAMILIES, GPT2, MIXED_WINDOWS, SMOLLM2, tiny_model, write_tiny
from tests.support.oracle import Oracle
from tests.support.reference import (
    assert_greedy,
    decide,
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


@pytest.mark.parametrize(
    ("family", "preemption_mode"),
    [
        *(pytest.param(family, "swap", marks=[pytest.mark.slow] * (family != "llama")) for family in FAMILIES),
        *(pytest.param(family, "recompute", marks=pytest.mark.slow) for family in ("qwen3", "mistral", "gpt2")),
    ],
)
def test_ragged_chunked_cached_and_preempted_requests_match(tiny, family, preemption_mode):
    assert_matches_under_pressure(tiny(family), Oracle(tiny(family)), preemption_mode)


@pytest.mark.slow
def test_they_match_on_real_weights_too(smollm2_oracle):
    assert_matches_under_pressure(SMOLLM2, smollm2_oracle, "recompute")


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
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}),
        ("qwen2", MIXED_WINDOWS),
        ("gemma2", {"tie_word_embeddings": True, "attn_logit_softcapping": None, "attention_bias": True}),
        ("gemma3_text", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2, "query_pre_attn_scalar": 64}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 32, "norm_topk_prob": True}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("mistral", {"sliding_window": None}),
        ("mixtral", {"sliding_window": 16, "num_experts_per_tok": 1}),
        ("glm", {"partial_rotary_factor": 1.0, "attention_bias": False, "tie_word_embeddings": True}),
        ("chatglm", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("gpt2", {"n_inner": None, "tie_word_embeddings": False, "layer_norm_epsilon": 0.01}),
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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_scaling_leaves_alone_the_part_of_a_head_that_does_not_turn(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 5e3, "partial_rotary_factor": 0.5, **SCALINGS[kind]}
    assert_matches_transformers(write_tiny(tmp_path, "glm", rope_parameters=rope))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "original", "name"),
    [
        ("mixtral", True, "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
        ("mixtral", False, "model.layers.1.mlp.experts.down_proj"),
        ("qwen3_moe", True, "model.layers.1.mlp.experts.5.down_proj.weight"),
        ("qwen3_moe", False, "model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_experts_load_one_by_one_as_on_the_hub_or_stacked(tmp_path, family, original, name):
    tiny_model(family).save_pretrained(tmp_path, save_original_format=original)
    assert name in load_file(tmp_path / "model.safetensors")
    assert_matches_transformers(str(tmp_path))


@pytest.mark.slow
def test_gemma3_has_a_rope_for_each_type_of_layer_in_the_old_spelling_and_the_new(tmp_path):
    folder, scaling = write_tiny(tmp_path, "gemma3_text"), {"rope_type": "linear", "factor": 8.0}
    old = {"rope_theta": 5e3, "rope_local_base_freq": 50.0, "rope_scaling": scaling, "sliding_window_pattern": 2}
    edit_config(folder, "rope_parameters", "layer_types", **old)
    oracle = Oracle(folder)
    assert_matches_transformers(folder, oracle)
    oracle.model.config.save_pretrained(folder)
    assert "rope_local_base_freq" not in (tmp_path / "config.json").read_text()
    assert_matches_transformers(folder, oracle)


@pytest.mark.slow
@pytest.mark.parametrize(("original", "prefix"), [(True, "language_model.model."), (False, "model.language_model.")])
def test_gemma3s_language_model_loads_natively_from_beside_its_vision_tower(tmp_path, original, prefix):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_model("gemma3_text").config, vision_config=vision, tie_word_embeddings=False
    )
    randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        tmp_path, save_original_format=original
    )
    assert prefix + "norm.weight" in load_file(tmp_path / "model.safetensors")
    assert decide(tmp_path).setup.architecture == "decoder"
    assert_matches_transformers(str(tmp_path))


@pytest.mark.slow
def test_chatglm_loads_from_shards_of_pickled_tensors(tmp_path):
    write_tiny(tmp_path, "chatglm")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_matches_transformers(str(tmp_path))


@pytest.mark.slow
def test_real_gpt2_matches():
    prompts = random_prompts(70, 1, 17, vocab_size=50257)
    with running(GPT2, max_num_batched_tokens=48) as engine:
        assert_greedy(Oracle(GPT2), prompts, generate(engine, prompts))


@pytest.mark.slow
def test_learned_positions_reach_the_end_of_their_table(tmp_path):
    assert_matches_transformers(write_tiny(tmp_path, "gpt2", max_position_embeddings=76))


@pytest.mark.slow
def test_an_fp8_cache_gives_what_transformers_does_with_its_keys_and_values_rounded(tiny):
    def attend_rounded(module, query, key, value, mask, **options):
        key, value = (heads.to(torch.float8_e4m3fn).float() for heads in (key, value))
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, **options)

    transformers.AttentionInterface.register("rounded", attend_rounded)
    oracle, prompts = Oracle(tiny()), random_prompts(40, 1, 17)
    with running(tiny(), kv_cache_dtype="fp8", max_num_batched_tokens=32) as engine:
        outputs = generate(engine, prompts)

    def judge():
        for prompt, tokens in zip(prompts, outputs, strict=True):
            oracle.assert_greedy(prompt, ids(tokens), [token.logprob for token in tokens], tolerance=0.02)

    with pytest.raises(AssertionError):
        judge()
    oracle.model.set_attn_implementation("rounded")
    judge()  # a value on the edge may round the other way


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
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "qwen3_moe", "gemma2"])
@pytest.mark.slow
def test_16_bit_dtypes_stay_near_float32(tiny, family, dtype, tolerance):
    (prompt,) = random_prompts(20)
    with running(tiny(family), dtype=dtype) as engine:
        (tokens,) = generate(engine, [prompt])
    Oracle(tiny(family)).assert_greedy(prompt, ids(tokens), [token.logprob for token in tokens], tolerance)
