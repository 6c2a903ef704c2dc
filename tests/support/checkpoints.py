"""Checkpoints for tests: a real one from the hub, and tiny random ones that transformers writes."""

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ("llama", "qwen2", "qwen3")


def write_tiny(folder, family, max_shard_size="1GB", **overrides):
    """Norms and biases are random too: at their defaults of 1 and 0, leaving one out would go unnoticed."""
    settings = {
        "vocab_size": 1000,
        "hidden_size": 192,
        "intermediate_size": 320,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 1024,
        "initializer_range": 0.08,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings | overrides)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return str(folder)
