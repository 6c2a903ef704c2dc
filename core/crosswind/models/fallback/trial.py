"""The last check, on the loaded weights: a model must give its own result when it is run in Crosswind's way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PretrainedConfig

from crosswind.backend import Setup
from crosswind.models.fallback.interface import IMPLEMENTATION, attending

TOKENS = 24
TOLERANCES = {"float32": 2e-3, "float16": 3e-2, "bfloat16": 0.15}
"""For the median token, whose error is rounding alone even if a router here and there chooses otherwise."""


@torch.no_grad()
def check_reproduced(model: Any, setup: Setup, device: torch.device) -> None:
    """Shuffle a prompt's tokens, each with its position, as a batch of several prompts in effect does.

    Whatever relates tokens by their order outside attention, such as a convolution, then changes the result.
    """
    generator = torch.Generator().manual_seed(0)
    length = min(TOKENS, setup.max_model_len)
    # Special tokens, which some models treat as padding or as images, stand at either end of a vocabulary.
    ids = torch.randint(setup.spec.vocab_size // 4, setup.spec.vocab_size // 2 + 1, (1, length), generator=generator)
    ids, order = ids.to(device), torch.randperm(length, generator=generator).to(device)

    _switch(model, "sdpa" if model._supports_sdpa else "eager")  # as transformers would choose
    expected = model(input_ids=ids, use_cache=False)[0][0, order].float()
    _switch(model, IMPLEMENTATION)
    with attending(_ByPosition(order, setup.windows)):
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
            f"causal attention and position ids. In a trial in {setup.dtype}, its output was off by {error:.1%}."
        )


def _switch(model: Any, implementation: str) -> None:
    """`set_attn_implementation` judges by a model's source text, and passes over much remote code that would do."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PretrainedConfig):
            config._attn_implementation = implementation


class _ByPosition:
    """Causal attention among tokens in any order."""

    def __init__(self, positions: Tensor, windows: Sequence[int | None]) -> None:
        self._distances = positions[:, None] - positions
        self._windows = iter(windows)

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, /, **settings: Any) -> Tensor:
        visible = (self._distances >= 0) & (self._distances < (next(self._windows) or TOKENS))
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
        output = functional.scaled_dot_product_attention(query, key, value, visible, scale=settings.get("scaling"))
        return output.transpose(1, 2).contiguous()
