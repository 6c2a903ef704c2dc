"""Loads a classifier's head, which turns pooled states into logits on the host, in float32."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from crosswind.models.classifier import Classifier, TokenHead
from crosswind.weights.reading import Checkpoint


class ClassifierHead:
    def __init__(self, classifier: Classifier, folder: Path, load_format: str, vocab_size: int, width: int) -> None:
        self._embeds = classifier.embeds
        self._checkpoint = None if load_format == "dummy" else Checkpoint(folder, load_format)
        self._layers: list[tuple[Tensor, Tensor | None, nn.Module]] = []
        if isinstance(classifier.head, TokenHead):
            self._layers.append((self._token_rows(classifier.head, vocab_size, width), None, nn.Identity()))
        else:
            for name, outputs, has_bias, activation in classifier.head:
                weight = self._take(f"{name}.weight", outputs, width).to(torch.float32, copy=True)
                bias = self._take(f"{name}.bias", outputs).to(torch.float32, copy=True) if has_bias else None
                self._layers.append((weight, bias, getattr(nn, activation)()))
                width = outputs
        self._checkpoint = None

    def __call__(self, pooled: NDArray[np.float32]) -> NDArray[np.float32]:
        """From [S, hidden size] to [S, labels]. Under `Classifier.embeds`, the normalised states follow."""
        logits = states = torch.tensor(pooled)
        for weight, bias, activate in self._layers:
            logits = activate(functional.linear(logits, weight, bias))
        return (torch.cat([logits, functional.normalize(states)], dim=1) if self._embeds else logits).numpy()

    def _token_rows(self, head: TokenHead, vocab_size: int, width: int) -> Tensor:
        if self._checkpoint is None:
            rows = self._take("", len(head.token_ids), width)
        else:
            name = next(filter(self._checkpoint.has, head.names), head.names[0])
            rows = self._take(name, vocab_size, width)[list(head.token_ids)].float()
        return rows[1:] - rows[:1] if head.difference else rows

    def _take(self, name: str, *shape: int) -> Tensor:
        if self._checkpoint is None:
            return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * shape[-1] ** -0.5
        return self._checkpoint.take(name, "float", shape)
