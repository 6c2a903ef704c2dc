"""Mistral is Llama with a sliding window, which its later versions turn off. Mixtral adds experts."""

from dataclasses import replace

from crosswind.backend import DecoderSpec, Family, Storage
from crosswind.config_readers import Config
from crosswind.models.families import llama
from crosswind.models.families.variations import STACKED_EXPERTS, with_experts, with_windows

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MIXTRAL_DEFAULTS = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}


def describe_mistral(config: Config) -> DecoderSpec:
    config = {**_DEFAULTS, **config}
    spec = replace(llama.describe(config), qkv_bias=False, attention_out_bias=False, mlp_bias=False)
    return with_windows(spec, config, lambda layer: True)


def describe_mixtral(config: Config) -> DecoderSpec:
    return with_experts(describe_mistral({**_MIXTRAL_DEFAULTS, **config}), config, normalise=True)


_MIXTURE = "model.layers.{}.block_sparse_moe"
_EXPERTS = {
    "router": (_MIXTURE + ".gate",),
    "gate_up": (_MIXTURE + ".experts.{}.w1", _MIXTURE + ".experts.{}.w3"),
    "down": (_MIXTURE + ".experts.{}.w2",),
}

MISTRAL = Family("mistral", describe_mistral, Storage(llama.MODULES))
MIXTRAL = Family("mixtral", describe_mixtral, Storage(llama.MODULES | _EXPERTS, alternatives=STACKED_EXPERTS))
