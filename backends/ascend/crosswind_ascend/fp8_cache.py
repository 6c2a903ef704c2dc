"""The FP8 KV cache, bit for bit as the default keeps it. The default's shifts would run on AICPU."""

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.finfo(torch.float8_e4m3fn)
LAST_BIT = 1 << 20  # of the three that e4m3 keeps from a float32's fraction


class Fp8Cache:
    """A cache is uint8, [blocks, block size, KV heads, head size]."""

    def __init__(self, device: torch.device) -> None:
        self._values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None].to(device)

    def write(self, cache: Tensor, slots: Tensor, new: Tensor) -> None:
        """Rounds to even, and saturates."""
        magnitudes = new.float().abs().clamp(max=FP8.max)
        bits = magnitudes.view(torch.int32)
        rounded = (bits + (bits & LAST_BIT).clamp(max=1) + (LAST_BIT // 2 - 1)) & -LAST_BIT
        normal = rounded.float() / LAST_BIT - 120 * 8  # the exponents' biases differ by 120
        codes = torch.where(magnitudes < FP8.tiny, (magnitudes * 2**9).round(), normal)
        # An indexed write to uint8 would run on AICPU too.
        cache.view(torch.int8).flatten(0, 1)[slots] = torch.where(new < 0, codes - 128, codes).to(torch.int8)

    def read(self, cache: Tensor, blocks: Tensor) -> Tensor:
        """float32, [tokens, KV heads, head size]."""
        return functional.embedding(cache.index_select(0, blocks).flatten(0, 1).int(), self._values).squeeze(-1)
