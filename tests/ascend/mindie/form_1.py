"""MindIE 1.0: whole prompts or decodes, never both, and sampling by `SamplingData` and `SamplingParam`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tests.ascend.mindie.generator import BaseGenerator, checked_settings, choose, read
from tests.ascend.simulator.fused_ops import require


@dataclass
class SamplingData:
    all_input_ids: Any
    output_ids: Any


@dataclass
class SamplingParam:
    rows: list

    @classmethod
    def from_numpy(
        cls,
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        temperature,
        top_k,
        top_p,
        seed,
        do_sample,
        to_tensor,
    ):
        neutral = (repetition_penalty == 1) & (frequency_penalty == 0) & (presence_penalty == 0)
        require(neutral.all(), "this stand-in has no penalties")
        require(top_k.min() >= 1, "Huawei's adapters turn top_k off with the vocabulary's size")
        require(to_tensor(temperature).is_npu, "to_tensor must give a tensor on the NPU")
        return cls(checked_settings(do_sample, temperature, top_k, top_p, seed))


class CandidateGenerator(BaseGenerator):
    """1.0.RC"""

    def __init__(self, config):
        super().__init__(config)
        require(config.get("inference_mode", 0) == 0, "inference_mode must be 0")

    def query_lengths(self, lengths, positions):
        return lengths

    def sample(self, logits, *, sampling_data, sampling_param):
        for name, token_ids in vars(sampling_data).items():
            require(read(name, token_ids, torch.int32, len(logits), None).max() <= logits.shape[1], "pad with V")
        self.calls["sample"] += 1
        return choose(logits, sampling_param and sampling_param.rows)


class Generator(CandidateGenerator):
    """1.0.0"""

    def sample(self, logits, **kwargs):
        return super().sample(logits, **kwargs), np.full(len(logits), -9999.0)
