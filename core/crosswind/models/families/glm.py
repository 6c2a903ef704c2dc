"""GLM is Llama with biases on Q, K and V, and a RoPE that turns adjacent pairs in the first half of each head.

`glm` is GLM-4 in transformers' format. `chatglm` is the same model in its authors' format, as ChatGLM3 is published.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from crosswind.backend import DecoderSpec, Family, Storage
from crosswind.models.families import llama
from crosswind.models.rope import read_adjacent_rope
from crosswind.models.settings import LARGEST_HEAD, MOST_LAYERS, count, flag, number, require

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


def describe_glm(config: Mapping[str, Any]) -> DecoderSpec:
    spec = llama.describe({**_DEFAULTS, **config}, read_adjacent_rope)
    return replace(spec, attention_out_bias=False, mlp_bias=False)


def describe_chatglm(config: Mapping[str, Any]) -> DecoderSpec:
    if not flag(config, "multi_query_attention"):  # without it, Q, K and V are stored head by head
        raise ValueError("config.json lacks multi_query_attention. Of ChatGLM, Crosswind runs version 2 and later.")
    require(config, rmsnorm=[True], post_layer_norm=[True], apply_residual_connection_post_layernorm=[False])
    require(config, original_rope=[True], pre_seq_len=[0], quantization_bit=[0], vision_config=[None])
    ratio = number(config, "rope_ratio", 1, least=1e-3, most=1e20)
    if 1 < ratio < _SMALLEST_THETA_RATIO:
        raise ValueError(
            f"config.json has rope_ratio {ratio:g}, by which ChatGLM2 divides positions, and later versions multiply "
            "theta. Say which is meant: pass hf_overrides={'rope_ratio': 1}, and either "
            f"rope_scaling={{'rope_type': 'linear', 'factor': {ratio:g}}} or rope_theta={10_000 * ratio:g}."
        )
    biased = flag(config, "add_bias_linear")
    as_glm = {
        "rope_theta": 10_000 * ratio,
        **config,
        "vocab_size": count(config, "padded_vocab_size"),
        "intermediate_size": count(config, "ffn_hidden_size"),
        "num_hidden_layers": count(config, "num_layers", most=MOST_LAYERS),
        "num_key_value_heads": count(config, "multi_query_group_num"),
        "head_dim": count(config, "kv_channels", most=LARGEST_HEAD),
        "max_position_embeddings": count(config, "seq_length"),
        "rms_norm_eps": number(config, "layernorm_epsilon"),
        "attention_bias": flag(config, "add_qkv_bias") or biased,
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

GLM = Family("glm", describe_glm, Storage(llama.MODULES | {"gate_up": ("model.layers.{}.mlp.gate_up_proj",)}))
CHATGLM = Family("chatglm", describe_chatglm, Storage(_CHATGLM_MODULES))
