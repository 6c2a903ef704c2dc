"""What to tell a user whose model type has no family."""

import difflib
from collections.abc import Iterable

KNOWN_WITHOUT_FAMILY = {
    "deepseek_v4": ("a pooled KV cache and Sinkhorn mixing of residual streams", ["deepseek_v32", "deepseek_v3"]),
    "glm5_next": ("Kimi delta attention and Sinkhorn mixing of residual streams", ["glm_moe_dsa", "glm4_moe_lite"]),
    "kimi_linear": ("Kimi delta attention, and latent attention without RoPE", ["qwen3_next", "kimi_k25"]),
    "llama4": ("chunked attention, and routing weights on the experts' inputs", ["llama", "mixtral"]),
    "minimax_m3_vl": ("an indexer that chooses blocks of keys", ["minimax_m2", "qwen3_vl_moe"]),
    "nemotron_h": ("Mamba-2 layers and ungated experts", ["qwen3_next", "qwen3_5_moe"]),
}
"""For each type: what it needs, and the families with the most similar layers, whose names may not be similar."""


def describe_nearest(model_type: str, families: Iterable[str], encoders: Iterable[str]) -> str:
    if model_type in KNOWN_WITHOUT_FAMILY:
        needs, nearest = KNOWN_WITHOUT_FAMILY[model_type]
        reason = f"It needs {needs}, which Crosswind does not have. "
    else:
        close_encoders = difflib.get_close_matches(model_type, encoders, cutoff=0.6)
        reason, nearest = "", difflib.get_close_matches(model_type, [*families, *close_encoders], n=3, cutoff=0)
    return f"{reason}The nearest types that Crosswind runs natively are {', '.join(nearest)}."
