"""A model of transformers' modules, whose attention layers write to the paged cache and attend over it."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Attention, Batch, Setup
from crosswind.models.decoder import plan_other_groups
from crosswind.models.fallback.interface import use_attention
from crosswind.models.fallback.loading import load_model
from crosswind.models.fallback.norms import fuse_norms
from crosswind.models.fallback.verification import verify_model


class TransformersModel:
    def __init__(
        self, setup: Setup, device: torch.device, make_attention: Callable[[Setup], Attention[Tensor]]
    ) -> None:
        self._setup = setup
        self.module = load_model(setup, device)
        fuse_norms(self.module)
        verify_model(self.module, setup, device)
        self.weight_bytes = sum(parameter.nbytes for parameter in self.module.parameters())
        self._selects_logits = "logits_to_keep" in inspect.signature(self.module.forward).parameters
        sizes = list(dict.fromkeys(setup.windows))
        self._groups = [sizes.index(window) for window in setup.windows]  # each layer's index in `attentions`
        self.attentions = [make_attention(replace(setup, whole=replace(setup.whole, window=size))) for size in sizes]
        """A backend's attention has one window, so there is one for each size. They all share the cache."""

    def logits(self, batch: Batch[Tensor]) -> Tensor:
        wanted = batch.lm_head_indices
        if wanted is not None and self._selects_logits:
            logits = self._run(batch, logits_to_keep=wanted).logits[0]
        else:
            logits = _rows(self._run(batch).logits[0], wanted)
        return logits[:, : self._setup.spec.vocab_size].contiguous()

    def states(self, batch: Batch[Tensor]) -> Tensor:
        return _rows(self._run(batch).last_hidden_state[0], batch.lm_head_indices)

    @torch.no_grad()
    def _run(self, batch: Batch[Tensor], **arguments: Any) -> Any:
        if batch.plan is None:
            batch.plan = self.attentions[0].plan(batch.layout)
        batches = plan_other_groups(batch, self.attentions)
        layers = zip(self._groups, batch.kv_cache, strict=True)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, /, **settings: Any) -> Tensor:
            group, layer_cache = next(layers)
            attention, planned = self.attentions[group], batches[group]
            attention.write(self._to_cache_layout(key), self._to_cache_layout(value), layer_cache, planned)
            scaled = self._token_major(self._scaled(query, settings.get("scaling")))
            output = attention.attend(scaled, layer_cache, planned)
            return output[None, :, :, : value.shape[3]].to(query.dtype).contiguous()

        with use_attention(attend):
            inputs = {"input_ids": batch.input_ids[None], "position_ids": batch.position_ids[None]}
            return self.module(**inputs, use_cache=False, **arguments)

    def _scaled(self, query: Tensor, scaling: float | None) -> Tensor:
        """A backend scales scores by the cache's head size. Any other factor that the model wants goes in the query."""
        factor = (query.shape[3] ** -0.5 if scaling is None else scaling) * math.sqrt(self._setup.spec.head_size)
        return query if math.isclose(factor, 1) else query * factor

    def _to_cache_layout(self, heads: Tensor) -> Tensor:
        """Keys or values, repeated if their layer has fewer heads than the cache."""
        repeats = self._setup.spec.num_kv_heads // heads.shape[1]
        return self._token_major(heads.repeat_interleave(repeats, dim=1) if repeats > 1 else heads)

    def _token_major(self, heads: Tensor) -> Tensor:
        """From [1, heads, T, size] to [T, heads, the cache's head size]. Padding with zeros changes no score."""
        flat = heads[0].transpose(0, 1).to(getattr(torch, self._setup.dtype))
        padding = self._setup.spec.head_size - flat.shape[2]
        return (functional.pad(flat, (0, padding)) if padding else flat).contiguous()


def _rows(tensor: Tensor, indices: Tensor | None) -> Tensor:
    return tensor if indices is None else tensor[indices]
