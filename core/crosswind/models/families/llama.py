"""Llama 2 and 3, SmolLM2, and whatever else calls itself `llama`. Other families start from this description."""

from collections.abc import Callable

from crosswind.backend import DecoderSpec, Family, Rope, Storage
from crosswind.checks import wrong
from crosswind.config_readers import MAX_HEAD_SIZE, MAX_LAYERS, Config, read_bool, read_float, read_int, require
from crosswind.models.rope import read_rope

MODULES: dict[str, tuple[str, ...]] = {
    "embedding": ("model.embed_tokens",),
    "attention_norm": ("model.layers.{}.input_layernorm",),
    "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "query_norm": ("model.layers.{}.self_attn.q_norm",),
    "key_norm": ("model.layers.{}.self_attn.k_norm",),
    "attention_out": ("model.layers.{}.self_attn.o_proj",),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "down": ("model.layers.{}.mlp.down_proj",),
    "final_norm": ("model.norm",),
    "head": ("lm_head",),
}


def describe(config: Config, read_rope: Callable[[Config, int], tuple[Rope, int]] = read_rope) -> DecoderSpec:
    """Reads the sizes, biases and RoPE under the keys that Llama's config has."""
    require(config, hidden_act=["silu", "swish"])
    hidden_size, num_heads = read_int(config, "hidden_size"), read_int(config, "num_attention_heads")
    num_kv_heads = read_int(config, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise wrong("num_attention_heads", "a multiple of num_key_value_heads", num_heads)
    head_size = read_int(config, "head_dim", hidden_size // num_heads, high=MAX_HEAD_SIZE)
    rope, max_positions = read_rope(config, head_size)
    return DecoderSpec(
        vocab_size=read_int(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_int(config, "intermediate_size"),
        num_layers=read_int(config, "num_hidden_layers", high=MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        max_positions=max_positions,
        norm_eps=read_float(config, "rms_norm_eps", 1e-6),
        rope=rope,
        tied_head=read_bool(config, "tie_word_embeddings"),
        qkv_bias=read_bool(config, "attention_bias"),
        attention_out_bias=read_bool(config, "attention_bias"),
        mlp_bias=read_bool(config, "mlp_bias"),
    )


FAMILIES = (Family("llama", describe, Storage(MODULES)),)
