"""SmolLM3 is Llama with no RoPE in every fourth layer."""

from collections.abc import Mapping
from typing import Any

from crosswind.backend import DecoderSpec, Family, Rope, Storage, hookimpl
from crosswind.families import LLAMA_MODULES, describe_llama, read_int, require, with_attention

# transformers' defaults, where they differ from Llama's. A config.json may leave these keys out.
DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}


def describe(config: Mapping[str, Any]) -> DecoderSpec:
    require(config, use_sliding_window=[False])
    spec = describe_llama({**DEFAULTS, **config})
    interval = read_int(config, "no_rope_layer_interval", 4)
    # Despite its name, this list has 1 for a layer with RoPE.
    has_rope = config.get("no_rope_layers") or [(number + 1) % interval for number in range(spec.num_layers)]
    if not isinstance(has_rope, list) or len(has_rope) < spec.num_layers:
        raise ValueError("In config.json, no_rope_layers must be a list with an entry for each layer.")
    without_rope = with_attention(spec.layer, rope=Rope((0.0,) * (spec.head_size // 2)))
    return spec.with_layers(spec.layer if entry else without_rope for entry in has_rope[: spec.num_layers])


@hookimpl
def crosswind_families() -> list[Family]:
    return [Family("smollm3", describe, Storage(LLAMA_MODULES))]
