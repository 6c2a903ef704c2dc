"""Crosswind's sampler with torch_npu's fused top-k and top-p."""

import math
from typing import Any

import numpy as np
import torch_npu
from numpy.typing import NDArray
from torch import Tensor

from crosswind.runtime import Sampler

MAX_TOP_K = 1024


class AscendSampler(Sampler):
    def keep(self, scaled: Tensor, top_k: NDArray[Any], top_p: NDArray[Any]) -> Tensor:
        # The kernel takes a k for every row or for none.
        if top_k.any() and not (top_k.all() and top_k.max() <= MAX_TOP_K):
            return super().keep(scaled, top_k, top_p)
        kept = torch_npu.npu_top_k_top_p(
            scaled,
            p=self.to_device(top_p.astype(np.float32)) if (top_p < 1).any() else None,
            k=self.to_device(top_k.astype(np.int32)) if top_k.any() else None,
        )
        # It may also cut between equal logits. Keeping those together makes a seed draw as on any other device.
        least = kept.masked_fill(kept == -math.inf, math.inf).amin(-1, keepdim=True)
        return scaled.masked_fill(scaled < least, -math.inf)
