"""Mistral is Llama with a sliding window, which its later versions turn off. Mixtral adds experts.

Ministral 3 scales its queries by their position. `mistral3` is either of the two beside a vision tower.
"""

from dataclasses import replace

from crosswind.backend import DecoderSpec, Family, MlpSpec, MoeSpec, Storage
from crosswind.config_readers import Config, read_choice, read_float, read_int, read_section
from crosswind.models.families import llama
from crosswind.models.families.variations import (
    STACKED_EXPERTS,
    language_model,
    read_experts,
    text_config,
    with_attention,
    with_default_scaling,
    with_experts,
    with_windows,
)
from crosswind.models.rope import rope_settings

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MIXTRAL_DEFAULTS = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_MINISTRAL_DEFAULTS = _MIXTRAL_DEFAULTS | {"head_dim": 128, "max_position_embeddings": 262_144}
_MINISTRAL_YARN = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 16384}
_MINISTRAL_YARN |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}


def describe_mistral(config: Config) -> DecoderSpec:
    config = {**_DEFAULTS, **config}
    spec = replace(llama.describe(config), qkv_bias=False, attention_out_bias=False, mlp_bias=False)
    return with_windows(spec, config, lambda layer: True)


def describe_mixtral(config: Config) -> DecoderSpec:
    spec = describe_mistral({**_MIXTRAL_DEFAULTS, **config})
    moe = MoeSpec(MlpSpec(spec.intermediate_size), read_experts(config, normalise=True))
    return with_experts(spec, moe, lambda layer: True)


def describe_ministral3(config: Config) -> DecoderSpec:
    config = with_default_scaling(config, _MINISTRAL_YARN)
    spec, rope = describe_mistral({**_MINISTRAL_DEFAULTS, **config}), rope_settings(config)
    if not rope.get("llama_4_scaling_beta"):
        return spec
    scale = read_float(rope, "llama_4_scaling_beta", high=10), read_int(rope, "original_max_position_embeddings")
    return spec.with_layers(with_attention(layer, position_scale=scale) for layer in spec.layers)


def describe_mistral3(config: Config) -> DecoderSpec:
    is_ministral = read_choice(read_section(config, "text_config"), "model_type", "mistral", "ministral3") != "mistral"
    return (describe_ministral3 if is_ministral else describe_mistral)(text_config(config))


_MIXTURE = "model.layers.{}.block_sparse_moe"
MIXTRAL_MODULES = llama.MODULES | {
    "router": (_MIXTURE + ".gate",),
    "expert_gate_up": (_MIXTURE + ".experts.{}.w1", _MIXTURE + ".experts.{}.w3"),
    "expert_down": (_MIXTURE + ".experts.{}.w2",),
}

FAMILIES = (
    Family("mistral", describe_mistral, Storage(llama.MODULES)),
    Family("mixtral", describe_mixtral, Storage(MIXTRAL_MODULES, STACKED_EXPERTS)),
    Family("ministral3", describe_ministral3, Storage(llama.MODULES, optional_prefix="model."), since=3),
    Family("mistral3", describe_mistral3, language_model(llama.MODULES)),
)
