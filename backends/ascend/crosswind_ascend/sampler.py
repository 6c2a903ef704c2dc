"""Crosswind's sampler with torch_npu's fused top-k and top-p, and with noise that stays on the vector cores."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_npu
from numpy.typing import NDArray
from torch import Tensor

from crosswind.runtime import LARGEST_UNIFORM, TOKEN_MULTIPLIERS, Sampler
from crosswind_ascend.self_check import passes_self_check, random

OLD_MAX_TOP_K = 1024  # CANN 8.5 takes no larger k


class AscendSampler(Sampler):
    def __init__(self, to_device: Callable[[NDArray[Any]], Tensor]) -> None:
        super().__init__(to_device)
        size = 4 * OLD_MAX_TOP_K
        limits = np.array([5, OLD_MAX_TOP_K + 500, 0]), np.array([1, 1, 0.5], np.float32)
        self._takes_any_k = passes_self_check(
            f"top-k above {OLD_MAX_TOP_K}",
            lambda logits: self._keep_fused(logits, *limits).exp().sum(-1),
            lambda logits: Sampler(torch.from_numpy).keep(logits, *limits).exp().sum(-1),
            [random(3, size)],
            to_device(limits[0]).device,
        )

    def keep(self, scaled: Tensor, top_k: NDArray[Any], top_p: NDArray[Any]) -> Tensor:
        if self._takes_any_k or not top_k.any() or (top_k.all() and top_k.max() <= OLD_MAX_TOP_K):
            return self._keep_fused(scaled, top_k, top_p)
        return super().keep(scaled, top_k, top_p)

    def noise(self, keys: Tensor, token_ids: Tensor) -> Tensor:
        """The default's steps, but CANN would run each shift on the card's few ARM cores."""
        bits = token_ids
        for key, multiplier in zip(keys.split(1, dim=1), TOKEN_MULTIPLIERS, strict=True):
            bits = bits ^ key
            bits = (bits ^ _shift_right(bits, 16).long()) * multiplier & 0xFFFFFFFF
        bits = (bits ^ _shift_right(bits, 15).long()) * TOKEN_MULTIPLIERS[0] & 0xFFFFFFFF
        uniform = ((_shift_right(bits, 1) + 0.5) * 2**-31).clamp(max=LARGEST_UNIFORM)
        return -torch.log(-torch.log1p(-uniform))

    def _keep_fused(self, scaled: Tensor, top_k: NDArray[Any], top_p: NDArray[Any]) -> Tensor:
        # The kernel takes a k for every row or for none.
        every_k = np.where(top_k > 0, top_k, scaled.shape[1]).astype(np.int32)
        kept = torch_npu.npu_top_k_top_p(
            scaled,
            p=self.to_device(top_p.astype(np.float32)) if (top_p < 1).any() else None,
            k=self.to_device(every_k) if top_k.any() else None,
        )
        # It may also cut between equal logits. Keeping those together makes a seed draw as on any other device.
        least = kept.masked_fill(kept == -math.inf, math.inf).amin(-1, keepdim=True)
        return scaled.masked_fill(scaled < least, -math.inf)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """`(bits >> count).float()`, for 32-bit words. It is exact if `count` is at least 8."""
    return (bits & -(1 << count)).float() * 2.0**-count
