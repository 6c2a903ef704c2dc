"""Qwen 1.5, 2 and 2.5 are Llama with biases on Q, K and V. Qwen3 has norms on each head's query and key instead."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from crosswind.backend import DecoderSpec, Family
from crosswind.models.families import llama
from crosswind.models.settings import count

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def _describe(config: Mapping[str, Any]) -> DecoderSpec:
    config = {**_DEFAULTS, **config}
    spec = llama.describe(config)
    if config.get("use_sliding_window") and config.get("sliding_window"):
        # Within the window, attention with it and without it are the same.
        return replace(spec, max_positions=min(spec.max_positions, count(config, "sliding_window")))
    return spec


def describe_qwen2(config: Mapping[str, Any]) -> DecoderSpec:
    return replace(_describe(config), qkv_bias=True, attention_out_bias=False, mlp_bias=False)


def describe_qwen3(config: Mapping[str, Any]) -> DecoderSpec:
    return replace(_describe({"head_dim": 128, **config}), qk_norm=True, mlp_bias=False)


_HEAD_NORMS = {"query_norm": ("model.layers.{}.self_attn.q_norm",), "key_norm": ("model.layers.{}.self_attn.k_norm",)}

QWEN2 = Family("qwen2", describe_qwen2, llama.MODULES)
QWEN3 = Family("qwen3", describe_qwen3, llama.MODULES | _HEAD_NORMS)
