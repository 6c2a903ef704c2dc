"""Llama 2 and 3, SmolLM2, and whatever else calls itself `llama`. Other families start from this description."""

from collections.abc import Callable, Mapping
from typing import Any

from crosswind.backend import DecoderSpec, Family, Rope, Storage
from crosswind.models.rope import read_rope
from crosswind.models.settings import LARGEST_HEAD, MOST_LAYERS, count, flag, number, require

MODULES = {
    "embedding": ("model.embed_tokens",),
    "attention_norm": ("model.layers.{}.input_layernorm",),
    "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "attention_out": ("model.layers.{}.self_attn.o_proj",),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "down": ("model.layers.{}.mlp.down_proj",),
    "final_norm": ("model.norm",),
    "head": ("lm_head",),
}


def describe(
    config: Mapping[str, Any], read_rope: Callable[[Mapping[str, Any], int], tuple[Rope, int]] = read_rope
) -> DecoderSpec:
    require(config, hidden_act=["silu", "swish"])
    hidden_size, num_heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    num_kv_heads = count(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise ValueError("In config.json, num_attention_heads must be a multiple of num_key_value_heads.")
    head_size = count(config, "head_dim", hidden_size // num_heads, most=LARGEST_HEAD)
    rope, max_positions = read_rope(config, head_size)
    return DecoderSpec(
        vocab_size=count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count(config, "intermediate_size"),
        num_layers=count(config, "num_hidden_layers", most=MOST_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        max_positions=max_positions,
        norm_eps=number(config, "rms_norm_eps", 1e-6),
        rope=rope,
        tied_head=flag(config, "tie_word_embeddings"),
        qkv_bias=flag(config, "attention_bias"),
        attention_out_bias=flag(config, "attention_bias"),
        mlp_bias=flag(config, "mlp_bias"),
    )


LLAMA = Family("llama", describe, Storage(MODULES))
