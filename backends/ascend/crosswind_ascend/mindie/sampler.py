"""Draws tokens with `GeneratorTorch.sample`, in either form of that call."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import Ints, Sampling
from crosswind.runtime import Sampler, noise_keys


class MindIESampler(Sampler, ABC):
    """MindIE does temperature, top-k, top-p and the draw. Penalties and logprobs stay on the device, with Crosswind.

    MindIE would keep a random generator for each sequence. Here each step seeds it anew from (seed, position), so a
    draw depends on neither the row nor a preemption. It is not the token that Crosswind's own sampler would draw.
    """

    def __init__(self, native: Sampler, generator: Any, classes: ModuleType) -> None:
        super().__init__(native.to_device)
        self.native = native
        self.generator = generator
        self.classes = classes

    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        if sampling.bias or sampling.masks or sampling.min_p.any():
            return self.native.draw(logits, sampling)
        # A copy, since MindIE works in place; and at most 0, so that no temperature overflows it.
        shifted = logits.float() - logits.amax(-1, keepdim=True)
        keys = noise_keys(sampling.seeds, sampling.positions).view(np.uint64).ravel()
        drawn = self.call_mindie(shifted, sampling, seeds=(keys >> np.uint64(1)).astype(np.int64))
        # For logits that are not numbers MindIE may answer -1. Their logprob then fails that request alone.
        token_ids = self.to_device(np.asarray(drawn, np.int64).reshape(-1).clip(0, logits.shape[1] - 1))
        return token_ids, logits.log_softmax(-1, dtype=torch.float32).gather(1, token_ids.unsqueeze(1)).squeeze(1)

    @abstractmethod
    def call_mindie(self, logits: Tensor, sampling: Sampling[Tensor], seeds: Ints) -> NDArray[Any]:
        """MindIE's token for each row."""

    def settings(self, sampling: Sampling[Tensor]) -> dict[str, Any]:
        """The keywords that both forms share. The arrays are new, because MindIE edits them."""
        random = sampling.temperature > 0
        return {
            "do_sample": random,
            "temperature": np.where(random, sampling.temperature, 1).astype(np.float32),
            "top_k": sampling.top_k.astype(np.int32),
            "top_p": sampling.top_p.astype(np.float32),
            "to_tensor": self.to_device,
        }


class MetadataSampler(MindIESampler):
    """The 3.0 form."""

    def call_mindie(self, logits: Tensor, sampling: Sampling[Tensor], seeds: Ints) -> NDArray[Any]:
        if not sampling.temperature.any():
            return self.generator.sample(logits, None).token_ids
        ids = np.arange(len(logits))
        # Only a prefill takes in the settings and the seeds.
        metadata = self.classes.SamplingMetadata.from_numpy(
            list(ids[:, None]), is_prefill=True, seeds=seeds, **self.settings(sampling)
        )
        try:
            return self.generator.sample(logits, metadata).token_ids
        finally:
            self.generator.clear_cache(ids)


class ParamSampler(MindIESampler):
    """The 1.0 form."""

    def call_mindie(self, logits: Tensor, sampling: Sampling[Tensor], seeds: Ints) -> NDArray[Any]:
        count, vocab_size = logits.shape
        only_padding = self.to_device(np.full((count, 1), vocab_size, np.int32))
        data, param = self.classes.SamplingData(all_input_ids=only_padding, output_ids=only_padding), None
        if sampling.temperature.any():
            settings = self.settings(sampling)
            settings["top_k"][sampling.top_k == 0] = vocab_size
            param = self.classes.SamplingParam.from_numpy(
                repetition_penalty=np.ones(count, np.float32),
                frequency_penalty=np.zeros(count, np.float32),
                presence_penalty=np.zeros(count, np.float32),
                seed=seeds,
                **settings,
            )
        answer = self.generator.sample(logits, sampling_data=data, sampling_param=param)
        return answer[0] if isinstance(answer, tuple) else answer  # 1.0.0 adds logprobs
