"""The reference sampler, with its draw in one kernel."""

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Sampling
from crosswind.runtime import Sampler, TorchDevice, noise_keys
from crosswind_cpu.kernels import sampling as kernels
from crosswind_cpu.memory import Workspace
from crosswind_cpu.thread_pool import ThreadPool


class CpuSampler(Sampler):
    def __init__(self, device: TorchDevice, pool: ThreadPool) -> None:
        super().__init__(device.upload)
        self.pool = pool
        self.workspace = Workspace()
        self._no_masks = [torch.empty(0, dtype=dtype) for dtype in (torch.int64, torch.int32, torch.float32)]

    def draw(self, logits: Tensor, sampling: Sampling[Tensor]) -> tuple[Tensor, Tensor]:
        rows, size = logits.shape
        token_ids, logprobs = torch.empty(rows, dtype=torch.int64), torch.empty(rows, dtype=torch.float32)
        keys = noise_keys(sampling.seeds, sampling.positions).view(np.int32)
        settings = map(self.to_device, (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, keys))
        masks = self._no_masks
        if sampling.masks is not None:
            indices, bits = sampling.masks
            masks = [self.to_device(indices), self.to_device(bits), self.workspace.get("masked", len(indices), size)]
        logits = logits.float().contiguous()
        self.pool.launch(kernels.draw, rows, token_ids, logprobs, logits, size, *settings, len(masks[0]), *masks)
        return token_ids, logprobs
