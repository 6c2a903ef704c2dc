"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from crosswind.backend import DecoderSpec, Family, MlpSpec, MoeSpec, Storage
from crosswind.config_readers import Config, require
from crosswind.models.families import llama
from crosswind.models.families.variations import (
    STACKED_EXPERTS,
    read_experts,
    with_attention,
    with_default_scaling,
    with_windows,
)

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "attention_bias": True,
}


def describe(config: Config) -> DecoderSpec:
    config = {**_DEFAULTS, **with_default_scaling(config, _YARN)}
    require(config, swiglu_limit=[7], swiglu_alpha=[1.702])
    spec = llama.describe(config)
    # A softmax over the chosen logits equals one over all of them, normalised over the chosen ones.
    routing = read_experts(config, normalise=True, router_bias=True)
    moe = MoeSpec(MlpSpec(spec.intermediate_size, "clamped_swiglu", bias=True), routing)
    spec = spec.with_layers([with_attention(replace(spec.layer, mlp=moe), sinks=True)] * spec.num_layers)
    return with_windows(spec, config, lambda layer: layer % 2 == 0)


_MODULES = {
    **llama.MODULES,
    **STACKED_EXPERTS,
    "router": ("model.layers.{}.mlp.router",),
    "sinks": ("model.layers.{}.self_attn.sinks",),
}
FAMILIES = (Family("gpt_oss", describe, Storage(_MODULES, interleaved=("expert_gate_up",), transposed_experts=True)),)
