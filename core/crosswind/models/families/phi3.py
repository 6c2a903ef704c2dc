"""Phi-3 and Phi-4 are Llama with stacked projections. Some rotate only part of each head, and some have LongRoPE."""

from crosswind.backend import DecoderSpec, Family, Storage
from crosswind.config_readers import Config, read_section
from crosswind.models.families import llama
from crosswind.models.families.variations import with_windows
from crosswind.models.rope import read_partial_rope

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def describe(config: Config) -> DecoderSpec:
    config = {**_DEFAULTS, **config, "attention_bias": False, "mlp_bias": False}
    if "long_factor" in (scaling := read_section(config, "rope_scaling")):  # early files call it "su" or "yarn"
        config["rope_scaling"] = {**scaling, "rope_type": "longrope"}
    return with_windows(llama.describe(config, read_partial_rope), config, lambda layer: True)


_MODULES = llama.MODULES | {
    "qkv": ("model.layers.{}.self_attn.qkv_proj",),
    "gate_up": ("model.layers.{}.mlp.gate_up_proj",),
}
FAMILIES = (Family("phi3", describe, Storage(_MODULES, optional_prefix="model."), since=3),)
