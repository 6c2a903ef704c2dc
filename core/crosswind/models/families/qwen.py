"""Qwen 1.5, 2 and 2.5 are Llama with biases on Q, K and V. Qwen3 has norms on each head's query and key instead.

Their vision-language models have the same decoder. M-RoPE changes only which angles a token takes.
"""

from dataclasses import replace
from typing import Any

from crosswind.backend import DecoderSpec, Family, MoeSpec, Storage
from crosswind.checks import items
from crosswind.config_readers import Config, read_bool, read_int, read_section
from crosswind.models.families import llama
from crosswind.models.families.variations import (
    EXPERTS,
    STACKED_EXPERTS,
    expert_mlp,
    language_model,
    read_experts,
    text_config,
    with_experts,
    with_windows,
)

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_VL2_DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
_VL3_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


def _describe(config: Config, **changes: Any) -> DecoderSpec:
    config = {**_DEFAULTS, **config}
    spec = replace(llama.describe(config), mlp_bias=False, **changes)
    if chunks := read_section(config, "dual_chunk_attention_config"):  # within one chunk, that is plain attention
        spec = replace(spec, max_positions=min(spec.max_positions, read_int(chunks, "chunk_size")))
    if not read_bool(config, "use_sliding_window"):
        return spec
    full_layers = read_int(config, "max_window_layers", 0, low=0)
    return with_windows(spec, config, lambda layer: layer >= full_layers)


def describe_qwen2(config: Config) -> DecoderSpec:
    return _describe(config, qkv_bias=True, attention_out_bias=False)


def describe_qwen3(config: Config) -> DecoderSpec:
    return _describe({"head_dim": 128, **config}, qk_norm=True)


def describe_qwen3_moe(config: Config) -> DecoderSpec:
    # In this model, a window covers every layer, whatever else the config says.
    own = {"max_window_layers": 0, "layer_types": None}
    spec = _describe({"num_key_value_heads": 4, "intermediate_size": 6144, **config, **own}, qk_norm=True)
    routing = read_experts(config, read_bool(config, "norm_topk_prob"))
    return with_sparse_layers(spec, config, MoeSpec(expert_mlp(config), routing))


def with_sparse_layers(spec: DecoderSpec, config: Config, moe: MoeSpec) -> DecoderSpec:
    step = read_int(config, "decoder_sparse_step", 1)
    dense = list(items("mlp_only_layers", config.get("mlp_only_layers")))
    return with_experts(spec, moe, lambda number: (number + 1) % step == 0 and number not in dense)


def describe_qwen2_5_vl(config: Config) -> DecoderSpec:
    return describe_qwen2({**_VL2_DEFAULTS, **text_config(config)})


def describe_qwen3_vl(config: Config) -> DecoderSpec:
    return describe_qwen3({**_VL3_DEFAULTS, **_without_window(config)})


def describe_qwen3_vl_moe(config: Config) -> DecoderSpec:
    return describe_qwen3_moe(
        {**_VL3_DEFAULTS, "num_key_value_heads": 16, **_without_window(config), "norm_topk_prob": True}
    )


def _without_window(config: Config) -> Config:
    """Qwen3-VL has none, whatever a config that was copied from Qwen3's says."""
    return {**text_config(config), "use_sliding_window": False}


_MOE_MODULES = {**llama.MODULES, **EXPERTS}
FAMILIES = (
    Family("qwen2", describe_qwen2, Storage(llama.MODULES)),
    Family("qwen3", describe_qwen3, Storage(llama.MODULES)),
    Family("qwen3_moe", describe_qwen3_moe, Storage(_MOE_MODULES, STACKED_EXPERTS)),
    Family("qwen2_5_vl", describe_qwen2_5_vl, language_model(llama.MODULES)),
    Family("qwen3_vl", describe_qwen3_vl, language_model(llama.MODULES)),
    Family(
        "qwen3_vl_moe", describe_qwen3_vl_moe, language_model(_MOE_MODULES, STACKED_EXPERTS, transposed_experts=True)
    ),
)
