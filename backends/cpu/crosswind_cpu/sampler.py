"""The reference sampler, with its draw in one kernel."""

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Sampling
from crosswind.runtime import Sampler, TorchDevice, noise_keys
from crosswind_cpu.kernels import sampling as kernels
from crosswind_cpu.kernels.compiler import Argument
from crosswind_cpu.memory import Workspace
from crosswind_cpu.team import Team


class CpuSampler(Sampler):
    def __init__(self, device: TorchDevice, team: Team) -> None:
        super().__init__(device.upload)
        self.team = team
        self.workspace = Workspace()
        self._no_masks = (0, *(torch.empty(0, dtype=dtype) for dtype in (torch.int64, torch.int32, torch.float32)))

    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        rows, size = logits.shape
        token_ids, logprobs = torch.empty(rows, dtype=torch.int64), torch.empty(rows, dtype=torch.float32)
        keys = noise_keys(sampling.seeds, sampling.positions).view(np.int32)
        settings = map(self.to_device, (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, keys))
        masks: tuple[Argument, ...] = self._no_masks
        if sampling.masks is not None:
            count = len(sampling.masks.indices)
            masks = (count, *map(self.to_device, sampling.masks), self.workspace.get("masked", count, size))
        self.team.launch(kernels.draw, rows, token_ids, logprobs, logits.float().contiguous(), size, *settings, *masks)
        return token_ids, logprobs
