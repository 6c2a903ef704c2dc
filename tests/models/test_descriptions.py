"""What each family makes of a `config.json`, and what it refuses."""

import copy

import pytest
import transformers

from crosswind.models.families import crosswind_families
from tests.support.reference import SMALL_CONFIG

YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, **YARN}
SLIDING = {"use_sliding_window": True, "sliding_window": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TODAYS_TYPES = """
    qwen3_5_text qwen3_5_moe_text qwen3_next gpt_oss gemma4_text gemma4_unified_text deepseek_v3 glm4_moe_lite
    minimax_m2 phi3 ministral3 qwen3_5 qwen3_5_moe gemma4 gemma4_unified muse_glimmer qwen2_5_vl qwen3_vl
""".split()  # noqa: SIM905
GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": 2}
CHATGLM3_6B = {
    "add_qkv_bias": True,
    "ffn_hidden_size": 13696,
    "hidden_size": 4096,
    "kv_channels": 128,
    "layernorm_epsilon": 1e-5,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "num_attention_heads": 32,
    "num_layers": 28,
    "padded_vocab_size": 65024,
    "seq_length": 8192,
}


def describe(model_type, config):
    return next(family for family in crosswind_families() if family.model_type == model_type).describe(config)


@pytest.mark.parametrize(
    "model_type",
    [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "mistral",
        "mixtral",
        "glm",
        "gpt2",
        "gemma2",
        "gemma3_text",
        "gemma3",
        *TODAYS_TYPES,
    ],
)
def test_a_setting_that_is_left_out_has_transformers_default(model_type):
    whole = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = """
        vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads n_embd n_head n_layer
        moe_intermediate_size num_experts num_local_experts n_routed_experts num_experts_per_tok
    """
    text = whole.get("text_config", whole)
    given = {key: text[key] for key in sizes.split() if key in text}
    assert describe(model_type, given) == describe(model_type, whole)


def test_chatglm3_is_glm_under_other_names():
    as_glm = {"num_hidden_layers": 28, "vocab_size": 65024, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    assert describe("chatglm", CHATGLM3_6B) == describe("glm", transformers.GlmConfig().to_dict() | as_glm)


def test_scaling_that_is_added_by_hand_keeps_the_models_theta():
    added = SMALL_CONFIG | {"rope_scaling": {"type": "yarn", **YARN}}
    saved = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    assert describe("llama", added | saved) == describe("llama", added | {"rope_theta": 1e6})


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", EXPERTS | {"rope_scaling": {"rope_type": "yarn", **YARN}}),
        ("gemma3_text", {"rope_theta": 5e4, "rope_parameters": {"full_attention": {"rope_theta": 2e5}}}),
        ("phi3", {"original_max_position_embeddings": 64, "rope_scaling": LONGROPE}),
    ],
)
def test_rope_settings_that_overlap_are_settled_as_in_transformers(model_type, settings):
    given = SMALL_CONFIG | {"model_type": model_type, "num_hidden_layers": 6, "pad_token_id": 0} | settings
    settled = transformers.AutoConfig.for_model(**copy.deepcopy(given)).to_dict()
    assert describe(model_type, given) == describe(model_type, settled)


def test_the_attn_factor_of_deepseeks_qwen3_cancels_yarns_magnitude():
    scaling = {"rope_type": "yarn", **YARN, "attn_factor": 0.8782488562869419}
    assert describe("qwen3", SMALL_CONFIG | {"rope_scaling": scaling}).rope.magnitude == pytest.approx(1)


@pytest.mark.parametrize(("kind", "reach"), [("linear", 1024), ("dynamic", 256), ("llama3", 256), ("yarn", 1024)])
def test_how_far_each_scaling_reaches(kind, reach):
    scaling = {"rope_type": kind, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN}
    assert describe("llama", SMALL_CONFIG | {"rope_scaling": scaling}).max_positions == reach


@pytest.mark.parametrize(
    ("model_type", "settings", "windows", "reach"),
    [
        ("mistral", {}, [4096, 4096], 8192),
        ("mistral", {"sliding_window": None}, [None, None], 8192),
        ("mistral", {"sliding_window": 8192}, [None, None], 8192),
        ("mistral", {"sliding_window": 64, "layer_types": ["full_attention", "sliding_attention"]}, [None, 64], 8192),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 0}, [None, None], 8192),
        ("qwen2", SLIDING | {"max_window_layers": 0}, [64, 64], 8192),
        ("qwen2", SLIDING | {"max_window_layers": 1}, [None, 64], 8192),
        ("qwen2", SLIDING | {"max_window_layers": 2}, [None, None], 8192),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 512, "local_size": 64}}, [None, None], 512),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention"] * 2}, [64, 64], 8192),
        ("qwen3_moe", SLIDING | EXPERTS | {"max_window_layers": 2}, [64, 64], 8192),
        ("gemma2", {}, [4096, None], 8192),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8}}, [4096, 4096], 8192),
    ],
    ids=str,
)
def test_each_layer_has_its_own_window(model_type, settings, windows, reach):
    spec = describe(model_type, SMALL_CONFIG | {"max_position_embeddings": 8192} | settings)
    assert ([layer.mixer.window for layer in spec.layers], spec.max_positions) == (windows, reach)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"hidden_size": "32"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": True}, "num_hidden_layers"),
        ("llama", {"vocab_size": 99.5}, "vocab_size"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"attention_bias": "false"}, "attention_bias must be True or False"),
        ("llama", {"rope_scaling": {"factor": 4}}, "no rope_type"),
        ("mistral", {"layer_types": ["sliding_attention"]}, "for each layer"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "longrope"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "kind of layer"),
        ("llama", {"rope_theta": 1, "rope_scaling": {"type": "yarn", **YARN}}, "rope_theta"),
        ("mistral", {"sliding_window": -1}, "sliding_window"),
        ("mistral", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 3}, "num_experts_per_tok"),
        ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_5", {"linear_num_value_heads": 24}, "linear_num_value_heads"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("gpt_oss", EXPERTS | {"swiglu_limit": 10}, "swiglu_limit"),
        ("gemma4", {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 0}, "num_kv_shared_layers"),
        ("deepseek_v3", EXPERTS | {"n_group": 3, "topk_group": 1}, "n_group"),
        ("deepseek_v2", EXPERTS | {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", EXPERTS | {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", EXPERTS | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3_5_moe", EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob"),
        ("minimax_m2", EXPERTS | {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("muse_glimmer", {"layer_rope_theta": [1e4, 1e6]}, "layer_rope_theta"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear", "factor": 8}}, "rope_parameters"),
        ("gemma4", {"rope_parameters": {"full_attention": {}}, "hidden_size_per_layer_input": 0}, "rope_parameters"),
        ("mistral3", {"text_config": {"model_type": "llama"}}, "model_type"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma2", {"attn_logit_softcapping": 0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"text_config": "gemma"}, "text_config"),
        ("glm", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("chatglm", {"position_encoding_2d": True}, "version 2 and later"),
        ("chatglm", CHATGLM3_6B | {"pre_seq_len": 128}, "pre_seq_len"),
        ("chatglm", CHATGLM3_6B | {"quantization_bit": 4}, "quantization_bit"),
        ("chatglm", CHATGLM3_6B | {"rope_ratio": 16}, "rope_ratio 16, by which ChatGLM2 divides"),
        ("chatglm", CHATGLM3_6B | {"rmsnorm": False}, "rmsnorm"),
        ("gpt2", GPT2 | {"activation_function": "relu"}, "activation_function"),
        ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", GPT2 | {"rope_theta": 1e4}, "rope_theta"),
        ("gpt2", GPT2 | {"n_head": 5}, "n_head"),
    ],
    ids=str,
)
def test_a_setting_that_the_decoder_would_not_reproduce_is_refused_by_name(model_type, settings, named):
    with pytest.raises(ValueError, match=named):
        describe(model_type, SMALL_CONFIG | settings)
