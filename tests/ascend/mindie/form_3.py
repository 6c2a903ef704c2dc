"""MindIE 3.0: mixed batches under `InferenceMode`, and sampling by `SamplingMetadata` with state for each sequence."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from tests.ascend.mindie.generator import BaseGenerator, checked_settings, choose, is_310p, read
from tests.ascend.simulator.fused_ops import require

READ_Q_LENS = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


class InferenceMode:
    def __init__(self, enable_plugin_list, plugin_params, is_mix_model):
        require(enable_plugin_list == [] and plugin_params is None, "this stand-in has no plugins")
        self.enable_prefill_pa = is_mix_model


@dataclass
class SamplingMetadata:
    ids: list
    is_prefill: bool
    rows: list

    @classmethod
    def from_numpy(cls, batch_sequence_ids, *, is_prefill=True, temperature, top_k, top_p, do_sample, seeds, to_tensor):
        require(isinstance(batch_sequence_ids, list), "batch_sequence_ids must be a list")
        require(all(ids.shape == (1,) for ids in batch_sequence_ids), "each member must be an array of one id")
        require(to_tensor(temperature).is_npu, "to_tensor must give a tensor on the NPU")
        rows = checked_settings(do_sample, temperature, top_k, top_p, seeds)
        return cls(np.concatenate(batch_sequence_ids).tolist(), is_prefill, rows)


class Generator(BaseGenerator):
    def __init__(self, config):
        super().__init__(config)
        require(isinstance(config.get("inference_mode"), InferenceMode), "inference_mode must be an InferenceMode")
        self._paged = config["inference_mode"].enable_prefill_pa and self._model.config.model_type in READ_Q_LENS
        self._splitfuse_mask = object()
        self._sampler_ready = False
        self._sequences = {}
        self.runner.kv_cache_dtype = self.dtype
        self.runner.attn_mask = SimpleNamespace(get_splitfuse_mask=lambda device: self._splitfuse_mask)

    def query_lengths(self, lengths, positions, q_lens=None, attn_mask=None):
        if not self._paged or attn_mask is None:
            return lengths  # MindIE ignores q_lens then
        require(type(q_lens) is list and all(type(count) is int for count in q_lens), "q_lens must be a list of ints")
        if is_310p():
            mask = read("attn_mask", attn_mask, torch.float16, len(positions), max(lengths))
            future = torch.arange(max(lengths)) > positions[:, None]
            require((mask[future] <= -10000).all() and not mask[~future].any(), "an additive causal row a token")
        else:
            require(attn_mask is self._splitfuse_mask, "attn_mask must come from get_splitfuse_mask")
        self.calls["mixed"] += 1 in q_lens and max(q_lens) > 1
        return q_lens

    def init_sampler(self, eos_token_id):
        require(isinstance(eos_token_id, list), "init_sampler takes a list of ids")
        self._sampler_ready = True

    def sample(self, logits, sampling_metadata=None):
        require(self._sampler_ready, "init_sampler must come first")
        self.calls["sample"] += 1
        if sampling_metadata is None:
            return SimpleNamespace(token_ids=choose(logits))
        if sampling_metadata.is_prefill:
            require(not self._sequences, "the last call's sequences were not cleared")
            self._sequences.update(zip(sampling_metadata.ids, sampling_metadata.rows, strict=True))
        return SimpleNamespace(token_ids=choose(logits, [self._sequences[id] for id in sampling_metadata.ids]))

    def clear_cache(self, sequence_ids):
        for sequence_id in sequence_ids:
            self._sequences.pop(sequence_id, None)
