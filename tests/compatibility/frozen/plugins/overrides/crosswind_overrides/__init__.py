"""A backend and a model family, written against version 1 of the contract as a vendor would write them.

The backend claims `FEATURES`, and its ops read only the fields that `DecoderSpec` had in that version. If it were given
a model that needs a later feature, it would return wrong tokens.
"""

from collections.abc import Mapping
from typing import Any

from crosswind.backend import (
    Backend,
    Capabilities,
    DecoderSpec,
    Executor,
    Family,
    Rope,
    Setup,
    Storage,
    Unusable,
    hookimpl,
)


class OverridesBackend(Backend):
    name = "overrides"
    contract_version = 1
    accelerator = False
    automatic = False

    def probe(self) -> Unusable | None:
        return None

    def capabilities(self, options: Any) -> Capabilities:
        from crosswind.runtime import FEATURES

        return Capabilities(block_sizes=(16,), features=FEATURES)

    def executor(self, setup: Setup) -> Executor[Any]:
        from crosswind_overrides.executor import OverridesExecutor

        return OverridesExecutor(setup, "cpu")


def describe(config: Mapping[str, Any]) -> DecoderSpec:
    """Llama under another name, with unscaled RoPE."""
    head_size = config["head_dim"]
    theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    return DecoderSpec(
        config["vocab_size"],
        config["hidden_size"],
        config["intermediate_size"],
        config["num_hidden_layers"],
        config["num_attention_heads"],
        config["num_key_value_heads"],
        head_size,
        config["max_position_embeddings"],
        config["rms_norm_eps"],
        Rope(tuple(theta ** (-pair / head_size) for pair in range(0, head_size, 2))),
        tied_head=config["tie_word_embeddings"],
    )


STORAGE = Storage(
    {
        "embedding": ("model.embed_tokens",),
        "head": ("lm_head",),
        "final_norm": ("model.norm",),
        "attention_norm": ("model.layers.{}.input_layernorm",),
        "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "attention_out": ("model.layers.{}.self_attn.o_proj",),
        "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
        "gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
        "down": ("model.layers.{}.mlp.down_proj",),
    }
)


@hookimpl
def crosswind_backends() -> list[Backend]:
    return [OverridesBackend()]


@hookimpl
def crosswind_families() -> list[Family]:
    return [Family("vendor_llama", describe, STORAGE)]
