"""The reference sampler, with its draw in one kernel."""

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Sampling
from crosswind.runtime import Sampler, TorchDevice, noise_keys
from crosswind_cpu.kernels import sampling as kernels
from crosswind_cpu.team import Team


class CpuSampler(Sampler):
    def __init__(self, device: TorchDevice, team: Team) -> None:
        super().__init__(device.upload)
        self.team = team

    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        rows, size = logits.shape
        token_ids, logprobs = torch.empty(rows, dtype=torch.int64), torch.empty(rows, dtype=torch.float32)
        keys = noise_keys(sampling.seeds, sampling.positions).view(np.int32)
        settings = map(self.to_device, (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, keys))
        self.team.launch(kernels.draw, rows, token_ids, logprobs, logits.float().contiguous(), size, *settings)
        return token_ids, logprobs
