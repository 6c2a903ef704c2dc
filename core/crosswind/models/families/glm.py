"""GLM is Llama with biases on Q, K and V, and a RoPE that rotates adjacent pairs in the first half of each head.

`glm` is GLM-4 in transformers' format. `chatglm` is the same model in its authors' format, as ChatGLM3 is published.
"""

from dataclasses import replace

from crosswind.backend import DecoderSpec, Family, Storage
from crosswind.config_readers import MAX_HEAD_SIZE, MAX_LAYERS, Config, read_bool, read_float, read_int, require
from crosswind.models.families import llama
from crosswind.models.rope import read_adjacent_rope

_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-7,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
}
_SMALLEST_THETA_RATIO = 50
"""That of ChatGLM3-6B-32K. Nothing else in `config.json` tells version 2 from version 3."""


def describe_glm(config: Config) -> DecoderSpec:
    spec = llama.describe({**_DEFAULTS, **config}, read_adjacent_rope)
    return replace(spec, attention_out_bias=False, mlp_bias=False)


def describe_chatglm(config: Config) -> DecoderSpec:
    if not read_bool(config, "multi_query_attention"):  # without it, Q, K and V are stored head by head
        raise ValueError("config.json lacks multi_query_attention. Of ChatGLM, Crosswind runs version 2 and later.")
    require(config, rmsnorm=[True], post_layer_norm=[True], apply_residual_connection_post_layernorm=[False])
    require(config, original_rope=[True], pre_seq_len=[0], quantization_bit=[0], vision_config=[None])
    ratio = read_float(config, "rope_ratio", 1, low=1e-3, high=1e20)
    if 1 < ratio < _SMALLEST_THETA_RATIO:
        raise ValueError(
            f"config.json has rope_ratio {ratio:g}, by which ChatGLM2 divides positions, and later versions multiply "
            "theta. Say which is meant: pass hf_overrides={'rope_ratio': 1}, and either "
            f"rope_scaling={{'rope_type': 'linear', 'factor': {ratio:g}}} or rope_theta={10_000 * ratio:g}."
        )
    biased = read_bool(config, "add_bias_linear")
    as_glm = {
        "rope_theta": 10_000 * ratio,
        **config,
        "vocab_size": read_int(config, "padded_vocab_size"),
        "intermediate_size": read_int(config, "ffn_hidden_size"),
        "num_hidden_layers": read_int(config, "num_layers", high=MAX_LAYERS),
        "num_key_value_heads": read_int(config, "multi_query_group_num"),
        "head_dim": read_int(config, "kv_channels", high=MAX_HEAD_SIZE),
        "max_position_embeddings": read_int(config, "seq_length"),
        "rms_norm_eps": read_float(config, "layernorm_epsilon"),
        "attention_bias": read_bool(config, "add_qkv_bias") or biased,
    }
    return replace(describe_glm(as_glm), attention_out_bias=biased, mlp_bias=biased)


_LAYER = "transformer.encoder.layers.{}"
_CHATGLM_MODULES = {
    "embedding": ("transformer.embedding.word_embeddings",),
    "attention_norm": (_LAYER + ".input_layernorm",),
    "qkv": (_LAYER + ".self_attention.query_key_value",),
    "attention_out": (_LAYER + ".self_attention.dense",),
    "mlp_norm": (_LAYER + ".post_attention_layernorm",),
    "gate_up": (_LAYER + ".mlp.dense_h_to_4h",),
    "down": (_LAYER + ".mlp.dense_4h_to_h",),
    "final_norm": ("transformer.encoder.final_layernorm",),
    "head": ("transformer.output_layer",),
}

FAMILIES = (
    Family("glm", describe_glm, Storage(llama.MODULES | {"gate_up": ("model.layers.{}.mlp.gate_up_proj",)})),
    Family("chatglm", describe_chatglm, Storage(_CHATGLM_MODULES)),
)
