"""What several families add to Llama: a sliding window, and experts in place of the MLP."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from crosswind.backend import DecoderSpec, Experts
from crosswind.models.settings import MOST_EXPERTS, count, names

STACKED_EXPERTS = {
    "router": ("model.layers.{}.mlp.gate",),
    "gate_up": ("model.layers.{}.mlp.experts.gate_up_proj",),
    "down": ("model.layers.{}.mlp.experts.down_proj",),
}
"""As transformers 5 holds them in memory, and so as some tools save them: one tensor for all of a layer's experts."""


def with_window(spec: DecoderSpec, config: Mapping[str, Any], sliding: Sequence[bool]) -> DecoderSpec:
    """`sliding` says which layers have the window, unless the config lists their kinds."""
    if kinds := names(config, "layer_types"):
        if len(kinds) < spec.num_layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise ValueError(
                "In config.json, layer_types must give each layer 'full_attention' or 'sliding_attention'."
            )
        sliding = [kind == "sliding_attention" for kind in kinds[: spec.num_layers]]
    window = count(config, "sliding_window", 0, least=0, most=sys.maxsize)
    if not window or not any(sliding):
        return spec
    if all(sliding) and window < spec.max_positions:
        return replace(spec, window=window)
    # Within the window, attention with it and without it are the same.
    return replace(spec, max_positions=min(spec.max_positions, window))


def with_experts(spec: DecoderSpec, config: Mapping[str, Any], normalise: bool) -> DecoderSpec:
    key = "num_experts" if "num_experts" in config else "num_local_experts"
    experts = Experts(count(config, key, most=MOST_EXPERTS), count(config, "num_experts_per_tok"), normalise)
    if experts.per_token > experts.count:
        raise ValueError(f"In config.json, num_experts_per_tok must be at most {key}.")
    return replace(spec, experts=experts)
