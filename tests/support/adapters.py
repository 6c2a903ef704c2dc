"""Adapters for tests, which PEFT writes and then judges."""

import copy

import peft
import torch

from crosswind import LoRARequest


def with_adapter(oracle, seed=0, **options):
    """A copy of the oracle, under a random adapter that is strong enough to change every token."""
    torch.manual_seed(seed)
    adapted = copy.copy(oracle)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    adapted.model = peft.get_peft_model(copy.deepcopy(oracle.model), config).eval()
    with torch.no_grad():
        for name, parameter in adapted.model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
    return adapted


def save(adapted, folder, **options):
    adapted.model.save_pretrained(folder, save_embedding_layers=False, **options)
    return LoRARequest(folder.name, 1, folder)
