"""Qwen 1.5, 2 and 2.5 are Llama with biases on Q, K and V. Qwen3 has norms on each head's query and key instead."""

from dataclasses import replace
from typing import Any

from crosswind.backend import DecoderSpec, Family, Storage
from crosswind.config_readers import Config, read_bool, read_int, read_section, require
from crosswind.models.families import llama
from crosswind.models.families.variations import STACKED_EXPERTS, with_experts, with_windows

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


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
    require(config, decoder_sparse_step=[1], mlp_only_layers=[[]])  # every layer has experts
    # In this model, a window covers every layer, whatever else the config says.
    own = {"intermediate_size": read_int(config, "moe_intermediate_size"), "max_window_layers": 0, "layer_types": None}
    spec = _describe({"num_key_value_heads": 4, **config, **own}, qk_norm=True)
    return with_experts(spec, config, normalise=read_bool(config, "norm_topk_prob"))


_EXPERT = "model.layers.{}.mlp.experts.{}"
_EXPERTS = {
    "router": ("model.layers.{}.mlp.gate",),
    "gate_up": (_EXPERT + ".gate_proj", _EXPERT + ".up_proj"),
    "down": (_EXPERT + ".down_proj",),
}

QWEN2 = Family("qwen2", describe_qwen2, Storage(llama.MODULES))
QWEN3 = Family("qwen3", describe_qwen3, Storage(llama.MODULES))
QWEN3_MOE = Family("qwen3_moe", describe_qwen3_moe, Storage(llama.MODULES | _EXPERTS, alternatives=STACKED_EXPERTS))
