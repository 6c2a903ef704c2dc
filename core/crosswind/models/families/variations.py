"""What several families add to Llama: sliding windows, experts in place of the MLP, and a nested config."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from crosswind.backend import DecoderSpec, Experts, LayerSpec
from crosswind.checks import wrong
from crosswind.config_readers import MAX_EXPERTS, Config, read_int, read_names, read_section

STACKED_EXPERTS = {
    "router": ("model.layers.{}.mlp.gate",),
    "gate_up": ("model.layers.{}.mlp.experts.gate_up_proj",),
    "down": ("model.layers.{}.mlp.experts.down_proj",),
}
"""transformers 5 holds all of a layer's experts in one tensor, and some tools save them that way."""


def text_config(config: Config) -> Config:
    """The language model's settings, from a config that may nest them. The user's options arrive at the top level."""
    nested, outer_keys = (
        read_section(config, "text_config"),
        ("rope_scaling", "rope_theta", "tie_word_embeddings", "max_model_len"),
    )
    return {**nested, **{key: config[key] for key in outer_keys if config.get(key) is not None}} if nested else config


def with_attention(layer: LayerSpec, **changes: Any) -> LayerSpec:
    return replace(layer, mixer=replace(layer.mixer, **changes))


def with_windows(spec: DecoderSpec, config: Config, is_sliding: Callable[[int], bool], **changes: Any) -> DecoderSpec:
    """Gives `sliding_window`, and any other changes to their attention, to the layers that `layer_types` marks.

    If the config has no `layer_types`, `is_sliding` decides by the layer's number.
    """
    sliding = [is_sliding(number) for number in range(spec.num_layers)]
    if types := read_names(config, "layer_types"):
        if len(types) < spec.num_layers or not set(types) <= {"full_attention", "sliding_attention"}:
            raise wrong("layer_types", "'full_attention' or 'sliding_attention' for each layer", types)
        sliding = [name == "sliding_attention" for name in types]
    window = read_int(config, "sliding_window", 0, low=0, high=sys.maxsize)
    changes["window"] = window if 0 < window < spec.max_positions else None
    layers = zip(spec.layers, sliding, strict=False)
    return spec.with_layers(with_attention(layer, **changes) if slides else layer for layer, slides in layers)


def with_experts(spec: DecoderSpec, config: Config, normalise: bool) -> DecoderSpec:
    count = read_int(config, "num_experts" if "num_experts" in config else "num_local_experts", high=MAX_EXPERTS)
    return replace(spec, experts=Experts(count, read_int(config, "num_experts_per_tok", high=count), normalise))
