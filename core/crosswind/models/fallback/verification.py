"""Checks on the loaded weights that a model gives transformers' result when it runs with Crosswind's attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PretrainedConfig

from crosswind.backend import Setup
from crosswind.models.fallback.interface import IMPLEMENTATION, use_attention

TOKENS = 24
TOLERANCES = {"float32": 2e-3, "float16": 3e-2, "bfloat16": 0.15}
"""Relative errors of the median token. The median ignores the few tokens for which a router picks other experts."""


@torch.no_grad()
def verify_model(model: Any, setup: Setup, device: torch.device) -> None:
    """Shuffle a prompt's tokens, each with its position, as a batch of several prompts in effect does.

    The result changes if anything but attention depends on the order of the tokens, such as a convolution.
    """
    generator = torch.Generator().manual_seed(0)
    length = min(TOKENS, setup.max_model_len)
    # Special tokens, which some models treat as padding or as images, are at either end of a vocabulary.
    ids = torch.randint(setup.spec.vocab_size // 4, setup.spec.vocab_size // 2 + 1, (1, length), generator=generator)
    ids, order = ids.to(device), torch.randperm(length, generator=generator).to(device)
    distances, windows = order[:, None] - order, iter(setup.windows)

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, /, **settings: Any) -> Tensor:
        visible = (distances >= 0) & (distances < (next(windows) or TOKENS))
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
        output = functional.scaled_dot_product_attention(query, key, value, visible, scale=settings.get("scaling"))
        return output.transpose(1, 2).contiguous()

    _set_attention(model, "sdpa" if model._supports_sdpa else "eager")  # as transformers would choose
    expected = model(input_ids=ids, use_cache=False)[0][0, order].float()
    _set_attention(model, IMPLEMENTATION)
    with use_attention(attend):
        shuffled = model(input_ids=ids[:, order], position_ids=order[None], use_cache=False)[0][0].float()

    name, model_type = setup.config.model, setup.model_config["model_type"]
    if not expected.isfinite().all():
        raise ValueError(
            f"{name} gives values that are not finite in {setup.dtype}. Try dtype='bfloat16' or 'float32'."
        )
    error = float(((shuffled - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).median())
    if not error <= TOLERANCES[setup.dtype]:
        raise ValueError(
            f"Crosswind cannot run {name}, of model_type {model_type!r}: it relates tokens in some way other than "
            f"causal attention and position ids. In a test run in {setup.dtype}, its output was off by {error:.1%}."
        )


def _set_attention(model: Any, implementation: str) -> None:
    """transformers' `set_attn_implementation` inspects a model's source, and skips much remote code that would work."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PretrainedConfig):
            config._attn_implementation = implementation
