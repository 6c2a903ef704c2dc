"""Muse-Glimmer: Gemma's norms around gated attention. Three layers of four have a window, and only those have RoPE."""

from dataclasses import replace

from crosswind.backend import DecoderSpec, Family, Rope
from crosswind.checks import items, number, wrong
from crosswind.config_readers import Config, read_float, require
from crosswind.models.families import gemma, llama
from crosswind.models.families.variations import language_model, text_config, with_attention, with_windows

_THETAS = "layer_rope_theta"
_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
}


def describe(config: Config) -> DecoderSpec:
    config = {**_DEFAULTS, **text_config(config), "mlp_bias": False}
    require(config, hidden_activation=["silu"], attention_bias=[False])
    spec = replace(
        llama.describe(config),
        norm_offset=1,
        embedding_norm=True,
        logit_scale=read_float(config, "output_multiplier", 26**-0.5, high=100),
        logit_soft_cap=read_float(config, "final_logit_softcapping", 20, low=1e-3, high=6e4),
    )

    def is_local(layer: int) -> bool:
        return (spec.num_layers - 1 - layer) % 4 > 0

    thetas = [number(_THETAS, each, 0, 1e30) for each in items(_THETAS, config.get(_THETAS))]
    has_rope = thetas or list(map(is_local, range(spec.num_layers)))
    if len(has_rope) < spec.num_layers or len(set(thetas) - {0}) > 1:
        raise wrong(_THETAS, "a list that gives each layer either 0 or the model's one theta", thetas)
    scale = read_float(config, "qk_scale_factor", 3.87, high=1e3) * spec.head_size**-0.5
    layer = with_attention(spec.layer, qk_norm=True, output_gate=True, scale=scale)
    layer = replace(layer, sandwich_norms=True, sandwich_eps=read_float(config, "post_norm_eps", 1e-8))
    without_rope = with_attention(layer, rope=Rope((0.0,) * (spec.head_size // 2)))
    spec = spec.with_layers(layer if entry else without_rope for entry in has_rope[: spec.num_layers])
    return with_windows(spec, config, is_local)


_MODULES = gemma.MODULES | {
    "qkv": (*llama.MODULES["qkv"], "model.layers.{}.self_attn.gate_proj"),
    **dict.fromkeys(("embedding_norm", "query_norm", "key_norm"), ()),
}
FAMILIES = (Family("muse_glimmer", describe, language_model(_MODULES, plain_norms=("final_norm",))),)
