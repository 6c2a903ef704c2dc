"""Gemma 4: Gemma 3 with plain norms, a norm on the values, and wider heads in the layers that see the whole context.

Its small forms reuse earlier layers' KV caches, and have an embedding for each layer. One large form has experts.
"""

from dataclasses import replace

from crosswind.backend import AttentionSpec, DecoderSpec, Family, LayerSpec, MlpSpec, MoeSpec, Storage
from crosswind.checks import wrong
from crosswind.config_readers import MAX_HEAD_SIZE, Config, read_bool, read_int, read_section, require
from crosswind.models.families import gemma, llama
from crosswind.models.families.variations import (
    language_model,
    layers_of_type,
    read_experts,
    skipping_layers,
    text_config,
    with_attention,
)
from crosswind.models.rope import read_rope, read_ropes_by_type

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_DEFAULTS = gemma.DEFAULTS | {"vocab_size": 262_144, "num_hidden_layers": 30, "max_position_embeddings": 131_072}
_UNIFIED = {"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}


def describe(config: Config) -> DecoderSpec:
    config = {**_DEFAULTS, "sliding_window": 512, **text_config(config)}
    require(config, hidden_activation=["gelu_pytorch_tanh", "gelu_new"], use_bidirectional_attention=[False, "vision"])
    require(config, rope_scaling=[None], rope_theta=[None])
    spec = llama.describe({**config, "hidden_act": None, "mlp_bias": False, "rope_parameters": None})
    input_size = read_int(config, "hidden_size_per_layer_input", 256, low=0, high=MAX_HEAD_SIZE)
    if input_size:
        require(config, vocab_size_per_layer_input=[spec.vocab_size])
    spec = replace(
        spec,
        activation="gated_gelu",
        embedding_scale=spec.hidden_size**0.5,
        logit_soft_cap=gemma.read_soft_cap(config, "final_logit_softcapping"),
        layer_input_size=input_size,
    )
    sliding = layers_of_type(config, spec.num_layers, "sliding_attention", lambda number: (number + 1) % 6)
    sliding[-1] = False
    num_shared = read_int(config, "num_kv_shared_layers", 0, low=0, high=spec.num_layers)
    first_shared = spec.num_layers - num_shared
    sources = {slides: number for number, slides in enumerate(sliding[:first_shared])}
    if set(sources) != set(sliding):
        raise wrong("num_kv_shared_layers", "so small that each type of layer has a KV cache", num_shared)
    layers = [_layer(config, spec, number, slides, number >= first_shared) for number, slides in enumerate(sliding)]
    for number in range(first_shared, spec.num_layers):
        source = sources[sliding[number]]
        layers[number] = with_attention(replace(layers[number], mixer=layers[source].mixer), kv_source=source)
    return spec.with_layers(layers)


def describe_unified(config: Config) -> DecoderSpec:
    return describe({**_UNIFIED, **text_config(config)})


def _layer(config: Config, spec: DecoderSpec, number: int, slides: bool, shares_kv: bool) -> LayerSpec:
    value_from_key = not slides and read_bool(config, "attention_k_eq_v")
    if "per_layer_config" in config:  # transformers saves this in place of the two keys below
        by_layer = read_section(config, "per_layer_config")
        key = next((key for key in by_layer if str(key).lstrip("0") == str(number).lstrip("0")), "")
        own = read_section(by_layer, key)
    else:
        kv_heads = config.get("num_global_key_value_heads") if value_from_key else None
        own = {} if slides else {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    require(own, **{key: [None] for key in own if key not in ("head_dim", "num_key_value_heads")})
    head_size = read_int(own, "head_dim", spec.head_size, high=MAX_HEAD_SIZE)
    num_kv_heads = read_int(own, "num_key_value_heads", spec.num_kv_heads)
    if spec.num_heads % num_kv_heads:
        raise wrong("num_attention_heads", "a multiple of each layer's number of KV heads", spec.num_heads)
    by_type, layer_type = read_ropes_by_type(config) or _ROPES, "sliding_attention" if slides else "full_attention"
    if not by_type.get(layer_type):
        raise wrong("rope_parameters", f"an object with settings for {layer_type!r}", by_type)
    rope, _ = read_rope({"rope_parameters": by_type[layer_type]}, head_size)
    window = read_int(config, "sliding_window") if slides else None
    mixer = AttentionSpec(spec.num_heads, num_kv_heads, head_size, rope, window, True, spec.qkv_bias, spec.qkv_bias)
    mixer = replace(mixer, scale=1, value_norm=True, value_from_key=value_from_key)
    is_double = shares_kv and read_bool(config, "use_double_wide_mlp")
    dense = MlpSpec(spec.intermediate_size * (2 if is_double else 1), "gated_gelu")
    mlp: MlpSpec | MoeSpec = dense
    if read_bool(config, "enable_moe_block"):
        routing = read_experts({**config, "num_experts_per_tok": config.get("top_k_experts")}, True, expert_scales=True)
        expert = MlpSpec(read_int(config, "moe_intermediate_size"), "gated_gelu")
        mlp = MoeSpec(expert, routing, dense, branch_norms=True)
    return LayerSpec(mixer, mlp, sandwich_norms=True, output_scale=True)


_LAYER = "model.layers.{}."
_MODULES = gemma.MODULES | {
    "value_norm": (),
    "output_scale": (_LAYER + "layer_scalar",),
    "input_embedding": ("model.embed_tokens_per_layer",),
    "input_projection": ("model.per_layer_model_projection",),
    "input_norm": ("model.per_layer_projection_norm",),
    "input_gate": (_LAYER + "per_layer_input_gate",),
    "input_out": (_LAYER + "per_layer_projection",),
    "input_out_norm": (_LAYER + "post_per_layer_input_norm",),
}
_MOE_MODULES = _MODULES | {
    "router": (_LAYER + "router.proj",),
    "router_norm": (_LAYER + "router.scale",),
    "expert_scales": (_LAYER + "router.per_expert_scale",),
    "mlp_norm": (_LAYER + "pre_feedforward_layernorm_2",),
    "expert_gate_up": (_LAYER + "experts.gate_up_proj",),
    "expert_down": (_LAYER + "experts.down_proj",),
    "experts_out_norm": (_LAYER + "post_feedforward_layernorm_2",),
    "shared_norm": _MODULES["mlp_norm"],
    "shared_gate_up": _MODULES["gate_up"],
    "shared_down": _MODULES["down"],
    "shared_out_norm": (_LAYER + "post_feedforward_layernorm_1",),
}
_SINGLE_EXPERTS = {
    "expert_gate_up": (_LAYER + "experts.{}.gate_proj", _LAYER + "experts.{}.up_proj"),
    "expert_down": (_LAYER + "experts.{}.down_proj",),
}


def _storage(spec: DecoderSpec) -> Storage:
    """Checkpoints hold key and value weights even for the layers that do not use them."""
    shared = sum(getattr(layer.mixer, "kv_source", None) is not None for layer in spec.layers)
    storage = language_model(_MOE_MODULES if spec.experts else _MODULES, _SINGLE_EXPERTS)
    return skipping_layers(storage, range(spec.num_layers - shared, spec.num_layers), r"self_attn\.[kv]_(proj|norm)\.")


_TYPES = {"gemma4": describe, "gemma4_text": describe, "gemma4_unified_text": describe_unified}
FAMILIES = (
    *(Family(name, each, language_model(_MODULES), since=3, storage_for=_storage) for name, each in _TYPES.items()),
    Family("gemma4_unified", describe_unified, language_model(_MODULES), storage_for=_storage),
)
