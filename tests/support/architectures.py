"""Tiny random checkpoints of any causal architecture that transformers has."""

import torch
import transformers

VOCAB_SIZE = 200
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "sliding_window": 13,
    "initializer_range": 0.1,
    "init_std": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "word_embed_proj_dim": 32,
    "num_experts_per_tok": 2,
    "rotary_dim": 8,
    "first_k_dense_replace": 1,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    **dict.fromkeys(("intermediate_size", "ffn_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 48),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group"), 1),
}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}


def tiny_config(model_type, **overrides):
    """Each size that the architecture has is made small."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    stored = config_class().to_dict()
    sizes = _SIZES | _LATENT if "kv_lora_rank" in stored else _SIZES
    sizes = {config_class.attribute_map.get(key, key): value for key, value in sizes.items()}
    if "kv_lora_rank" in stored:
        del sizes["head_dim"]
    if stored.get("sliding_window") is None:
        sizes.pop("sliding_window", None)
    return config_class(**{key: value for key, value in sizes.items() if key in stored} | overrides)


def write_architecture(folder, model_type, **overrides):
    """Returns the model."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **overrides)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def randomise(model):
    """Move norms and biases off their defaults, at which leaving one out would go unnoticed."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()
