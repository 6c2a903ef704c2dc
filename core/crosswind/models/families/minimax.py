"""MiniMax-M2 is Mixtral with a sigmoid router, partial RoPE, and one query norm and one key norm across all heads."""

from dataclasses import replace
from functools import partial

from crosswind.backend import DecoderSpec, Family, MlpSpec, MoeSpec
from crosswind.checks import items, wrong
from crosswind.config_readers import Config, read_int, require
from crosswind.models.families import llama
from crosswind.models.families.mistral import MIXTRAL_MODULES
from crosswind.models.families.variations import (
    STACKED_EXPERTS,
    language_model,
    read_experts,
    with_attention,
    without_draft_layers,
)
from crosswind.models.rope import read_partial_rope

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196_608, "rope_theta": 5e6}


def describe(config: Config) -> DecoderSpec:
    config = {**_DEFAULTS, **config, "attention_bias": False, "mlp_bias": False}
    require(config, scoring_func=["sigmoid"], use_routing_bias=[True], shared_intermediate_size=[0])
    if any(kind != 1 for kind in items("attn_type_list", config.get("attn_type_list"))):  # 0 is lightning attention
        raise wrong("attn_type_list", "1, which is full attention, for each layer", config["attn_type_list"])
    require(config, use_qk_norm=[True], qk_norm_type=["per_layer"], sliding_window=[None])
    head_size = read_int(config, "head_dim")
    rotated = {"partial_rotary_factor": read_int(config, "rotary_dim", head_size) / head_size}
    spec = llama.describe({**rotated, **config}, read_partial_rope)
    moe = MoeSpec(MlpSpec(spec.intermediate_size), read_experts(config, True, score="sigmoid", choice_bias=True))
    layer = with_attention(replace(spec.layer, mlp=moe), qk_norm=True, norm_across_heads=True)
    return spec.with_layers([layer] * spec.num_layers)


_STORAGE = language_model(
    MIXTRAL_MODULES | {"choice_bias": ("model.layers.{}.block_sparse_moe.e_score_correction_bias",)},
    {**STACKED_EXPERTS, "choice_bias": ("model.layers.{}.mlp.e_score_correction_bias",)},
)
FAMILIES = (Family("minimax_m2", describe, _STORAGE, since=3, storage_for=partial(without_draft_layers, _STORAGE)),)
