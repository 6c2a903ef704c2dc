"""Phi-3 and Phi-4 are Llama with stacked projections. Some rotate only part of each head, and some have LongRoPE."""

from crosswind.backend import DecoderSpec, Family, Storage
from crosswind.config_readers import Config, read_section
from crosswind.models.families import llama
from crosswind.models.families.variations import with_windows
from crosswind.models.rope import read_partial_rope

_TRAINED = "original_max_position_embeddings"
_DEFAULTS = {"max_position_embeddings": 4096, _TRAINED: 4096, "rms_norm_eps": 1e-5}


def describe(config: Config) -> DecoderSpec:
    config = {**config, "attention_bias": False, "mlp_bias": False}
    for key in ("rope_scaling", "rope_parameters"):
        if "long_factor" in (scaling := read_section(config, key)):  # early files call it "su" or "yarn"
            trained = {_TRAINED: config[_TRAINED]} if config.get(_TRAINED) else {}  # as in transformers, this one wins
            config[key] = {**scaling, "rope_type": "longrope", **trained}
    config = {**_DEFAULTS, **config}
    return with_windows(llama.describe(config, read_partial_rope), config, lambda layer: True)


_MODULES = llama.MODULES | {
    "qkv": ("model.layers.{}.self_attn.qkv_proj",),
    "gate_up": ("model.layers.{}.mlp.gate_up_proj",),
}
FAMILIES = (Family("phi3", describe, Storage(_MODULES, optional_prefix="model."), since=3),)
