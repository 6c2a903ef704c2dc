"""Adapters for tests, which PEFT writes and then judges."""

import copy
import random

import peft
import torch

from crosswind import LoRARequest
from tests.support.front_end import cpu_llm, greedy

PARAMS = greedy(max_tokens=8, ignore_eos=True, logprobs=0)
PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 32), k=37)}


def with_adapter(oracle, seed=0, **options):
    """A copy of the oracle, under a random adapter that is strong enough to change every token."""
    torch.manual_seed(seed)
    adapted = copy.copy(oracle)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    adapted.model = peft.get_peft_model(copy.deepcopy(oracle.model), config).eval()
    with torch.no_grad():
        for name, parameter in adapted.model.named_parameters():
            if "lora_B" in name or "lora_embedding" in name:
                parameter.normal_(std=0.1)
            elif "modules_to_save" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return adapted


def save(adapted, folder, **options):
    adapted.model.save_pretrained(folder, **{"save_embedding_layers": False} | options)
    return LoRARequest(folder.name, 1, folder)


def lora_llm(model, **options):
    return cpu_llm(model, enable_lora=True, skip_tokenizer_init=True, **options)


def check(llm, cases, params=PARAMS):
    """One batch, of a request for each pair of an oracle and its `LoRARequest`. All have the same prompt."""
    oracles, requests = zip(*cases, strict=True)
    outputs = llm.generate([PROMPT] * len(cases), params, lora_request=list(requests), use_tqdm=False)
    for oracle, request, output in zip(oracles, requests, outputs, strict=True):
        (choice,) = output.outputs
        logprobs = [entries[token].logprob for token, entries in zip(choice.token_ids, choice.logprobs, strict=True)]
        oracle.assert_greedy(output.prompt_token_ids, choice.token_ids, logprobs)
        assert output.lora_request == request
    distinct = {round(output.outputs[0].cumulative_logprob, 2) for output in outputs}
    assert len(distinct) >= len(set(map(id, oracles)))
    return outputs
