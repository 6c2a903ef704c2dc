"""The LoRA adapters of one linear layer, and their term in plain PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True)
class Adapters:
    """Every slot's A and B, contiguous and padded with zeros. Both are replaced when a larger LoRA rank is needed.

    A layer that stacks several parts (q, k and v; gate and up) has an A for each, and each part's rows of B use theirs.
    """

    a: Tensor
    """[slots, parts * LoRA rank, inputs]"""
    b: Tensor
    """[slots, outputs, LoRA rank], with the adapter's scale folded in. Always finite."""
    ends: tuple[int, ...]
    """The output row at which each part ends."""

    def term(self, x: Tensor, slots: Tensor) -> Tensor:
        """What to add to the layer's output, [T, outputs], for tokens in `slots`, [T]. A token in slot -1 gets zeros.

        Every token passes through every slot's A, and keeps the result of its own slot. LoRA ranks are small, so this
        costs little, and no shape depends on the data.
        """
        count, _, lora_rank = self.b.shape
        own = slots[:, None] == torch.arange(count, device=slots.device)
        narrow = (x @ self.a.flatten(0, 1).T).view(len(x), count, len(self.ends), lora_rank)
        narrow = torch.where(own[:, :, None, None], narrow, 0)  # not a product: another slot's A may overflow
        parts = zip(narrow.unbind(2), self.b.tensor_split(self.ends[:-1], dim=1), strict=True)
        return torch.cat([torch.einsum("tsr,sor->to", part, b) for part, b in parts], dim=1)
