"""GPT-2: layer norms, learned positions, an MLP with GELU and no gate, and a bias on everything but the head."""

from collections.abc import Mapping
from typing import Any

from crosswind.backend import DecoderSpec, Family, Rope, Storage
from crosswind.models.settings import LARGEST_HEAD, MOST_LAYERS, count, flag, number, require


def describe(config: Mapping[str, Any]) -> DecoderSpec:
    require(config, activation_function=["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], add_cross_attention=[False])
    require(config, scale_attn_weights=[True], scale_attn_by_inverse_layer_idx=[False])
    require(config, rope_theta=[None], rope_scaling=[None], rope_parameters=[None])
    hidden_size, num_heads = count(config, "n_embd"), count(config, "n_head")
    head_size = hidden_size // num_heads
    if hidden_size % (2 * num_heads) or head_size > LARGEST_HEAD:
        raise ValueError(f"In config.json, n_embd must be n_head times an even number up to {LARGEST_HEAD}.")
    return DecoderSpec(
        vocab_size=count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count(config, "n_inner", 4 * hidden_size),
        num_layers=count(config, "n_layer", most=MOST_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        max_positions=count(config, "n_positions", 1024),
        norm_eps=number(config, "layer_norm_epsilon", 1e-5),
        rope=Rope((0.0,) * (head_size // 2)),
        tied_head=flag(config, "tie_word_embeddings", True),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        layer_norm=True,
        learned_positions=True,
        activation="gelu",
    )


_MODULES = {
    "embedding": ("transformer.wte",),
    "position_embedding": ("transformer.wpe",),
    "attention_norm": ("transformer.h.{}.ln_1",),
    "qkv": ("transformer.h.{}.attn.c_attn",),
    "attention_out": ("transformer.h.{}.attn.c_proj",),
    "mlp_norm": ("transformer.h.{}.ln_2",),
    "gate_up": ("transformer.h.{}.mlp.c_fc",),
    "down": ("transformer.h.{}.mlp.c_proj",),
    "final_norm": ("transformer.ln_f",),
    "head": ("lm_head",),
}
_MASKS = (".attn.bias", ".attn.masked_bias")

GPT2 = Family("gpt2", describe, Storage(_MODULES, transposed=True, optional_prefix="transformer.", ignored=_MASKS))
