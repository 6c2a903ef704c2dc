"""GPT-2: layer norms, learned positions, an MLP with GELU and no gate, and a bias on everything but the head."""

from crosswind.backend import DecoderSpec, Family, Rope, Storage
from crosswind.checks import wrong
from crosswind.config_readers import MAX_HEAD_SIZE, MAX_LAYERS, Config, read_bool, read_float, read_int, require


def describe(config: Config) -> DecoderSpec:
    require(config, activation_function=["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], add_cross_attention=[False])
    require(config, scale_attn_weights=[True], scale_attn_by_inverse_layer_idx=[False])
    require(config, rope_theta=[None], rope_scaling=[None], rope_parameters=[None])
    hidden_size, num_heads = read_int(config, "n_embd"), read_int(config, "n_head")
    head_size = hidden_size // num_heads
    if hidden_size % (2 * num_heads) or head_size > MAX_HEAD_SIZE:
        raise wrong("n_embd", f"n_head times an even number up to {MAX_HEAD_SIZE}", hidden_size)
    return DecoderSpec(
        vocab_size=read_int(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_int(config, "n_inner", 4 * hidden_size),
        num_layers=read_int(config, "n_layer", high=MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        max_positions=read_int(config, "n_positions", 1024),
        norm_eps=read_float(config, "layer_norm_epsilon", 1e-5),
        rope=Rope((0.0,) * (head_size // 2)),
        tied_head=read_bool(config, "tie_word_embeddings", True),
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

_STORAGE = Storage(_MODULES, transposed=True, optional_prefix="transformer.", ignored=_MASKS)
FAMILIES = (Family("gpt2", describe, _STORAGE),)
