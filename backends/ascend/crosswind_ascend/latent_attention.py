"""Latent attention (MLA) on the fused attention op, which takes the latent and its RoPE part as separate tensors."""

from typing import Any, cast

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Batch, LatentAttentionSpec, logger
from crosswind.runtime import TorchAttention
from crosswind_ascend.attention import CAUSAL_FROM_LAST_KEY, MAX_CONTEXT, SLOWER, AscendAttention, FusedCall
from crosswind_ascend.self_check import passes_self_check, random

FUSED_SIZES = 512, 64
"""Of the latent and of its RoPE part."""
MAX_HEADS = 128


class AscendLatentAttention(AscendAttention):
    """A layer's cache is the latents and their RoPE parts. `attend` may return only the latent's share of a head."""

    _fuses_prompts = False

    def write(self, key: Tensor, value: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> None:
        latent, rope_part = key.split(self._sizes, dim=2)
        if self.longest_fused or self._fp8:
            super().write(latent, rope_part, layer_cache, batch)
        else:  # only the self-check shows that the fused write takes two sizes
            TorchAttention.write(self, latent, rope_part, layer_cache, batch)

    def attend(self, query: Tensor, layer_cache: Any, batch: Batch[Tensor]) -> Tensor:
        if batch.max_seq_len > self.longest_fused or (len(query) > len(batch.q_lens) and not self._fuses_prompts):
            return self._attend(query, None, (layer_cache, layer_cache), batch)
        return super().attend(query, layer_cache, batch)

    def read_slots(self, layer_cache: Any, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        latents = self._read([part.flatten(0, 1)[:, None] for part in layer_cache], slots, dtype)
        return latents, latents

    @property
    def _spec(self) -> LatentAttentionSpec:
        return cast(LatentAttentionSpec, self.setup.spec.attention)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self._spec.latent_size, self._spec.rope_size

    def _read(self, cache: Any, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        """Plain PyTorch wants the two parts joined."""
        read = super()._read
        return torch.cat([read(part, blocks, dtype) for part in cache], dim=2)

    def _run(
        self, call: FusedCall, query: Tensor, layer_cache: Any, block_tables: Tensor, window: int | None
    ) -> Tensor:
        query, heads = query[call.tokens], self._spec.num_heads
        if missing := (1 << (heads - 1).bit_length()) - heads:  # the op takes a power of two
            query = functional.pad(query, (0, 0, 0, missing))
        query_latent, query_rope = (part.contiguous() for part in query.split(self._sizes, dim=2))
        latents, rope_parts = (cache.view(len(cache), 1, -1, cache.shape[3]) for cache in layer_cache)
        is_decode = len(query) == len(call.kv_lengths)  # then some releases refuse a mask
        output, _ = torch_npu.npu_fused_infer_attention_score(
            query_latent,
            latents,
            latents,
            query_rope=query_rope,
            key_rope=rope_parts,
            atten_mask=None if is_decode else self._mask,
            sparse_mode=0 if is_decode else CAUSAL_FROM_LAST_KEY,
            actual_seq_lengths=call.query_ends,
            actual_seq_lengths_kv=call.kv_lengths,
            block_table=block_tables[call.sequences],
            num_heads=heads + missing,
            num_key_value_heads=1,
            scale=self._spec.scale,
            input_layout="TND",
            block_size=self.setup.block_size,
        )
        return output[:, :heads]

    def _find_longest_fused(self) -> int:
        if self._sizes != FUSED_SIZES or self._spec.num_heads > MAX_HEADS:
            message = "The NPU's latent attention takes up to %d heads, a latent of %d and a RoPE part of %d. %s."
            logger.warning(message, MAX_HEADS, *FUSED_SIZES, SLOWER)
            return 0
        if not self._passes_self_check("latent attention", new_tokens=1):
            return 0
        # CANN 8.5 takes at most 16 new tokens of a sequence.
        self._fuses_prompts = self._passes_self_check("latent attention for prompts", new_tokens=20)
        return MAX_CONTEXT

    def _passes_self_check(self, name: str, new_tokens: int) -> bool:
        """Writes a sequence of two blocks, and attends from its last tokens."""
        spec, block_size, dtype = self._spec, self.setup.block_size, getattr(torch, self.setup.dtype)
        length = block_size + 9

        def fused(query: Tensor, cached: Tensor, slots: Tensor, table: Tensor) -> Tensor:
            cache = [cached.new_zeros(2, block_size, 1, size) for size in self._sizes]
            parts = (part.contiguous() for part in cached[:, None].split(self._sizes, dim=2))
            torch_npu.npu_scatter_pa_kv_cache(*parts, *cache, slots, cache_mode="Norm")
            return self._run(FusedCall(slice(1), slice(new_tokens), [new_tokens], [length]), query, cache, table, None)

        def reference(query: Tensor, cached: Tensor, *_: Tensor) -> Tensor:
            is_later = torch.ones(new_tokens, length, dtype=torch.bool).triu(length - new_tokens + 1)
            scores = (query @ cached.T * spec.scale).masked_fill(is_later[:, None], -torch.inf)
            return scores.softmax(-1) @ cached[:, : spec.latent_size]

        query, cached = random(new_tokens, spec.num_heads, spec.head_size), random(length, spec.head_size)
        slots, table = (torch.arange(length) + block_size) % (2 * block_size), torch.tensor([[1, 0]], dtype=torch.int32)
        return passes_self_check(
            name, fused, reference, [query.to(dtype), cached.to(dtype), slots, table], self.device.torch
        )
