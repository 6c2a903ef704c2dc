"""Checkpoints for tests: real ones from the hub, and tiny random ones that transformers writes."""

import torch
import transformers

from tests.support.chatglm import write_chatglm

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

_SHARED = {
    "vocab_size": 1000,
    "hidden_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": 320, "num_key_value_heads": 2, "head_dim": 64}
_GLM = _LLAMA | {"pad_token_id": None, "rms_norm_eps": 1e-5}
_GEMMA = _LLAMA | {"num_hidden_layers": 3, "sliding_window": 21, "query_pre_attn_scalar": 40}
_GEMMA |= {"tie_word_embeddings": False}  # with its scaled embedding as the head, a random model repeats one token
_OWN = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 21},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "glm": _GLM,
    "chatglm": _GLM,
    "gpt2": {"n_inner": 320},
    "mixtral": _LLAMA | {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _LLAMA | {"moe_intermediate_size": 64, "num_experts": 6, "num_experts_per_tok": 3},
}
FAMILIES = tuple(_OWN)
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "num_hidden_layers": 3}
"""Settings for `qwen2`."""


def tiny_model(family, **overrides):
    """Norms and biases are random too: at their defaults of 1 and 0, leaving one out would go unnoticed."""
    settings = _SHARED | _OWN.get(family, _LLAMA) | overrides
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("glm" if family == "chatglm" else family, **settings)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def write_tiny(folder, family, max_shard_size="1GB", **overrides):
    """`overrides` are settings of the family's config in transformers, and for `chatglm` those of `glm`."""
    model = tiny_model(family, **overrides)
    if family == "chatglm":
        write_chatglm(folder, model)
    else:
        model.save_pretrained(folder, max_shard_size=max_shard_size)
    return str(folder)
