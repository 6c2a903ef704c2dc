"""Whatever a model's settings hold, they give a sound description or a `ValueError` that says where the fault is."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from crosswind.backend import GatedDeltaSpec
from crosswind.models.encoder.families import ENCODERS
from crosswind.models.families import crosswind_families
from crosswind.models.rope import rope_table
from tests.support.any_input import fuzz
from tests.support.architectures import tiny_config, write_architecture
from tests.support.reference import SMALL_CONFIG, decide, running, write_config
from tests.support.spoiling import assert_names_a_cause, spoilt
from tests.support.vision import MODELS as VISION_MODELS

pytestmark = pytest.mark.slow

OPTIONAL = """
    head_dim hidden_act rms_norm_eps tie_word_embeddings attention_bias mlp_bias rope_theta rope_scaling
    rope_parameters partial_rotary_factor dtype torch_dtype eos_token_id architectures auto_map is_causal
"""
LLAMA = SMALL_CONFIG | dict.fromkeys(OPTIONAL.split())
WINDOW = {"sliding_window": 64, "layer_types": ["sliding_attention"] * 2}
QWEN = LLAMA | WINDOW | {"use_sliding_window": True, "max_window_layers": 0}
QWEN |= {"dual_chunk_attention_config": {"chunk_size": 128}}
BERT = SMALL_CONFIG | {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1}
BERT |= dict.fromkeys(["architectures", "auto_map", "is_decoder", "position_embedding_type"])
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
DELTA = LLAMA | {"head_dim": 16, "partial_rotary_factor": 0.5, "full_attention_interval": 2, "layer_types": None}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4, "attn_output_gate": True}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA_MOE = DELTA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "n_shared_experts": 1}
GROUPED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "mlp_layer_types": ["dense", "sparse"]}
GROUPED |= dict.fromkeys(["scoring_func", "topk_method", "moe_layer_freq"])
LATENT = LLAMA | GROUPED | {"q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8, "rope_interleave": True}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
LATENT |= {"rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}}
SPARSE = LATENT | {"index_n_heads": 2, "index_head_dim": 8, "index_topk": 16, "indexer_types": ["full", "shared"]}
SPARSE |= dict.fromkeys(["index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"])
QWEN4 = {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 16, "indexer_compress_ratio": 4}
QWEN4 |= {"hc_count": 2, "hc_lowrank": 8, "output_gate_type": "sigmoid"}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "ngram_size": 3, "heads_per_ngram": 2, "eos_token_id": 2}
NGRAMS |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 2, "ple_conv_kernel_size": 4}
GEMMA = LLAMA | {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA |= {"query_pre_attn_scalar": 8, "final_logit_softcapping": 30.0}
GEMMA |= dict.fromkeys(["attn_logit_softcapping", "hidden_activation", "use_bidirectional_attention"])
BY_TYPE = {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_type": "linear", "factor": 2.0}}
GEMMA3 = GEMMA | {"rope_parameters": BY_TYPE, "rope_local_base_freq": 1e4, "sliding_window_pattern": 2}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 1.0}
GEMMA4 = GEMMA | {"rope_parameters": BY_TYPE | {"full_attention": PROPORTIONAL}, "attention_k_eq_v": True}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 100, "num_kv_shared_layers": 0}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_HEADS = {"global_head_dim": 16, "num_global_key_value_heads": 1, "use_double_wide_mlp": True}
MUSE = GEMMA | {"layer_rope_theta": [1e4, 0], "qk_scale_factor": 2.0, "output_multiplier": 0.2, "post_norm_eps": 1e-8}
MINISTRAL = LLAMA | WINDOW | {"rope_parameters": {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 64}}
LONGROPE = {"type": "su", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "attention_factor": None}
TEXT_CONFIGS = {
    "gemma3": GEMMA3,
    "gemma4": GEMMA4 | GEMMA4_HEADS,
    "gemma4_unified": GEMMA4 | {"per_layer_config": {"1": {"head_dim": 16, "num_key_value_heads": 1}}},
    "qwen3_5": DELTA,
    "qwen3_5_moe": DELTA_MOE,
    "qwen4": DELTA | QWEN4,
    "qwen4_moe": DELTA_MOE | QWEN4,
    "qwen4_exp": DELTA_MOE | QWEN4 | NGRAMS,
}
NESTED_CONFIGS = TEXT_CONFIGS | {
    "qwen2_5_vl": QWEN,
    "idefics3": LLAMA | {"model_type": "llama"},
    "qwen3_vl": LLAMA,
    "qwen3_vl_moe": LLAMA | QWEN_EXPERTS,
    "kimi_k25": LATENT,
    "muse_glimmer": MUSE,
    "mistral3": MINISTRAL | {"model_type": "ministral3"},
}
CONFIGS = {
    **{f"{name}_text": config for name, config in TEXT_CONFIGS.items()},
    **{name: {"text_config": config, "tie_word_embeddings": None} for name, config in NESTED_CONFIGS.items()},
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"], LATENT),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], SPARSE),
    "glm4_moe": LLAMA | GROUPED | {"use_qk_norm": True},
    "qwen3_next": DELTA_MOE,
    "gemma2": GEMMA,
    "gpt_oss": LLAMA | WINDOW | EXPERTS | {"num_local_experts": 4, "swiglu_limit": 7.0},
    "minimax_m2": LLAMA | EXPERTS | {"num_local_experts": 4, "head_dim": 8, "rotary_dim": 4, "attn_type_list": [1, 1]},
    "ministral3": MINISTRAL,
    "phi3": LLAMA | WINDOW | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 64},
    "llama": LLAMA,
    "qwen2": QWEN,
    "qwen3": QWEN,
    "qwen3_moe": QWEN | QWEN_EXPERTS,
    "mistral": LLAMA | WINDOW,
    "mixtral": LLAMA | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm": LLAMA | {"partial_rotary_factor": 0.5},
    "chatglm": {"hidden_size": 32, "ffn_hidden_size": 48, "num_layers": 2, "padded_vocab_size": 100, "seq_length": 64}
    | {"num_attention_heads": 4, "multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 8}
    | {"layernorm_epsilon": 1e-5, "rope_ratio": 1, "add_qkv_bias": True, "add_bias_linear": False, "rmsnorm": True},
    "gpt2": {"vocab_size": 100, "n_embd": 32, "n_head": 4, "n_layer": 2, "n_inner": None, "n_positions": 64}
    | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True, "activation_function": "gelu_new"},
    **dict.fromkeys(ENCODERS, BERT),
    "distilbert": BERT | {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "activation": "gelu"},
}
SCALING = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = [
    SCALING | {"type": "linear"},
    SCALING | {"rope_type": "dynamic"},
    SCALING | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    SCALING | {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1, "truncate": True, "attn_factor": 1},
    SCALING | {"rope_type": "yarn", "mscale": 1, "mscale_all_dim": 0.7, "attention_factor": None},
]
RECIPE = {
    "modules.json": [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in {"Transformer": "", "Pooling": "pool", "Dense": "dense", "Normalize": "norm"}.items()
    ],
    "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": False, "modality_config": {"text": {}}},
    "tokenizer_config.json": {"model_max_length": 1e30},
    "config_sentence_transformers.json": {"prompts": {"a": ""}, "default_prompt_name": "a", "truncate_dim": None},
    "pool/config.json": {"pooling_mode": ["mean"], "pooling_mode_mean_tokens": True, "include_prompt": True},
    "dense/config.json": {"in_features": 32, "out_features": 8, "bias": False, "activation_function": "torch.nn.Tanh"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


def described(folder, config, **options):
    """None if it is refused."""
    (folder / "config.json").write_text(json.dumps(config))
    try:
        spec = decide(folder, load_format="dummy", **options).setup.whole
    except ValueError as error:
        assert_names_a_cause(error, "config.json", "partial_rotary_factor", str(folder))
        return None
    sizes = [spec.vocab_size, spec.hidden_size, spec.intermediate_size, spec.num_kv_heads, spec.max_positions]
    assert all(type(size) is int and 0 < size <= 2**24 for size in (*sizes, spec.head_size, spec.window or 1))
    for mixer in {layer.mixer for layer in spec.layers}:
        if isinstance(mixer, GatedDeltaSpec):
            assert mixer.value_heads % mixer.key_heads == 0
            continue
        rotated = getattr(mixer, "rope_size", mixer.head_size)
        assert mixer.num_heads % mixer.num_kv_heads == 0 and len(mixer.rope.frequencies) == rotated // 2
        assert np.abs(rope_table(mixer.rope, 64)).max(initial=0) <= 100 and 0 < (mixer.scale or 1) < math.inf
    return spec


def test_each_family_is_tried_from_a_config_that_is_sound(folder):
    assert CONFIGS.keys() == {family.model_type for family in crosswind_families()} | ENCODERS.keys()
    assert all(described(folder, config | {"model_type": name}) for name, config in CONFIGS.items())
    assert all(described(folder, LLAMA | {"rope_scaling": rope}) for rope in ROPES)


@settings(fuzz, max_examples=600)
@given(st.one_of([spoilt(config | {"model_type": name}) for name, config in CONFIGS.items()]))
@example(LLAMA | {"tie_word_embeddings": "false"})
@example(LLAMA | {"rope_theta": 10**400})
@example(LLAMA | {"head_dim": 2**63})
@example(BERT | {"model_type": "bert", "architectures": 1})
@example(BERT | {"model_type": "roberta", "pad_token_id": 256})
def test_any_config(folder, config):
    spec = described(folder, config, model_impl="native")
    if spec and config["model_type"] == "llama":
        assert (spec.num_layers, spec.tied_head) == (
            config["num_hidden_layers"],
            config.get("tie_word_embeddings") == 1,
        )


@fuzz
@given(
    st.sampled_from(["llama", "glm"]),
    st.sampled_from(["rope_scaling", "rope_parameters"]),
    st.one_of([spoilt(rope) for rope in ROPES]),
)
def test_any_rope_settings(folder, model_type, spelling, rope):
    described(folder, CONFIGS[model_type] | {"model_type": model_type, spelling: rope})


@fuzz
@given(files=spoilt(RECIPE))
@example(files=RECIPE | {"modules.json": [{"a\ud800": None}]})
@example(files=RECIPE | {"sentence_bert_config.json": {"max_seq_length": math.inf}})
@example(files=RECIPE | {"sentence_bert_config.json": {"modality_config": 1}})
def test_any_sentence_transformers_files(tmp_path_factory, files):
    folder = write_config(tmp_path_factory.mktemp("recipe"))
    for name in ("pool", "dense"):
        (folder / name).mkdir()
    save_file({"linear.weight": torch.ones(8, 32)}, folder / "dense/model.safetensors")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    try:
        setup = decide(folder, load_format="dummy").setup
    except ValueError as error:
        assert_names_a_cause(error, str(folder), "config.json", "pooling_mode", "sentence-transformers files")
    else:
        assert (setup.pooling is not None) == ("modules.json" in files)
        if setup.pooling and (limit := files.get("sentence_bert_config.json", {}).get("max_seq_length")):
            assert setup.max_model_len == int(min(limit, 256))


EAGLE = LLAMA | {"num_hidden_layers": 1, "draft_vocab_size": 50, "architectures": ["LlamaForCausalLMEagle3"]}
LAYER_IDS = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
SPECULATORS = {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE, "norm_before_residual": True}


@settings(fuzz, max_examples=50)
@given(spoilt(EAGLE | {"eagle_config": LAYER_IDS}) | spoilt(SPECULATORS | LAYER_IDS))
def test_any_config_of_an_eagle3_head(folder, config):
    (head := folder / "head").mkdir(exist_ok=True)
    (head / "config.json").write_text(json.dumps(config))
    options = {"speculative_config": {"method": "eagle3", "model": str(head)}, "load_format": "dummy"}
    try:
        drafts = decide(write_config(folder), **options).setup.draft_head
    except ValueError as error:
        assert_names_a_cause(error, "config.json", "partial_rotary_factor", str(head))
    else:
        assert 0 < drafts.spec.vocab_size <= 100 and set(drafts.target_layers) <= {0, 1, 2}


def vision_files(name, model):
    model_type = name.partition(":")[0]
    text = NESTED_CONFIGS[model_type] | {"hidden_size": 128, "vocab_size": 300_000}
    text |= {"head_dim": 64} if model_type.startswith("qwen3") else {}
    parts = {"top": model.top | {"vision_config": model.tower}, "text": model.text, "processor": model.processor}
    return st.tuples(st.just(model_type), st.just(text), spoilt(parts))


@settings(fuzz, max_examples=100)
@given(st.one_of([vision_files(name, model) for name, model in VISION_MODELS.items()]))
def test_any_settings_of_a_vision_tower(tmp_path_factory, case):
    model_type, text, parts = case
    top, rope, processor = (
        each if isinstance(each := parts.get(key), dict) else {} for key in ("top", "text", "processor")
    )
    folder = tmp_path_factory.mktemp("vision")
    (folder / "config.json").write_text(json.dumps(top | {"model_type": model_type, "text_config": text | rope}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    try:
        vision = decide(folder, load_format="dummy").setup.vision
    except ValueError as error:
        assert_names_a_cause(error, "config.json")
    else:
        assert vision is None or 0 < vision.max_tokens <= 256


@settings(fuzz, max_examples=8)
@given(st.one_of([spoilt(json.loads(tiny_config(name).to_json_string())) for name in ("phi", "olmoe", "gemma3_text")]))
def test_any_config_of_a_model_that_runs_through_transformers(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    try:
        setup = decide(folder, load_format="dummy", model_impl="transformers").setup
    except ValueError as error:
        assert_names_a_cause(error, "config.json", str(folder))
    else:
        assert setup.whole.num_layers == len(setup.windows) > 0 and 0 < setup.max_model_len <= 2**24


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("mixtral", {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 1024"),
        ("mixtral", {"num_hidden_layers": 1024, "num_local_experts": 16384}, "lacks the tensor"),
        ("mixtral", {"vocab_size": 2**24, "hidden_size": 2**24}, r"embed_tokens\.weight .* \[16777216, 16777216\]"),
        ("phi", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and can be at most 1024"),
        ("phi", {"hidden_size": 2**24}, "heads of size 4194304"),
        ("phi", {"vocab_size": 2**40}, "calls for .* weights, but the checkpoint"),
    ],
    ids=str,
)
def test_a_huge_model_is_refused_before_it_is_made(tiny, tmp_path, model_type, changes, message):
    folder = tiny("mixtral") if model_type == "mixtral" else tmp_path
    if model_type == "phi":
        write_architecture(folder, "phi")
    with pytest.raises(ValueError, match=message):
        running(folder, hf_overrides=changes)
