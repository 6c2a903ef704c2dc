"""MindIE loads the weights and runs its own model code. Crosswind supplies the batches and the KV cache."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Batch, DeviceError, ModelRunner, Sampled, Sampling, Setup
from crosswind.runtime import Sampler, TorchDevice
from crosswind_ascend.chip import Chip
from crosswind_ascend.mindie.library import MindIE
from crosswind_ascend.mindie.sampler import MetadataSampler, ParamSampler
from crosswind_ascend.sampler import AscendSampler

HIDDEN = -10_000.0  # what MindIE adds to a masked score in float16


class MindIEModelRunner(ModelRunner[Tensor]):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self._setup = setup
        self._device = device
        self._mindie = MindIE.find()
        self._chip = Chip.detect()
        stored = json.loads((setup.folder / "config.json").read_bytes())
        _check_checkpoint(setup, stored)
        before = device.module.memory_allocated()
        self._generator = self._load()
        self.weight_bytes = device.module.memory_allocated() - before
        self._model = self._generator.model_wrapper.model_runner
        self._check_cache()
        self.sampler = self._choose_sampler(stored.get("eos_token_id"))

    def forward_tensor(self, batch: Batch[Tensor]) -> Tensor:
        wanted = batch.lm_head_indices
        if not batch.is_prefill:
            logits = self._forward(batch, None)  # a decode always yields every row
            return logits if wanted is None else logits[wanted]
        if wanted is not None and not len(wanted):
            return self._forward(batch, wanted.new_zeros(1))[:0]  # MindIE cannot leave out the head
        return self._forward(batch, wanted)

    def sample(self, logits: Tensor, sampling: Sampling[Tensor]) -> Sampled[Tensor]:
        return self.sampler.sample(logits, sampling)

    def _forward(self, batch: Batch[Tensor], lm_head_indices: Tensor | None) -> Tensor:
        paged = {}
        if batch.is_prefill and self._mindie.paged_prefill:
            # Without the mask MindIE ignores q_lens, and says nothing.
            paged = {"q_lens": batch.q_lens, "attn_mask": self._mask(batch)}
        logits = self._generator.forward_tensor(
            batch.input_ids,
            batch.position_ids,
            batch.is_prefill,
            batch.kv_cache,
            self._block_tables(batch),
            batch.slots,
            batch.input_lengths,
            batch.max_seq_len,
            lm_head_indices,
            **paged,
        )
        return logits[:, : self._setup.spec.vocab_size]

    def _block_tables(self, batch: Batch[Tensor]) -> Tensor:
        """MindIE's are padded with zeros."""
        tables, lengths = batch.layout.block_tables, batch.layout.input_lengths
        used = np.arange(tables.shape[1]) * self._setup.block_size < lengths[:, None]
        return self._device.upload((tables * used).astype(np.int32))

    def _mask(self, batch: Batch[Tensor]) -> Tensor:
        if not self._chip.is_310p:
            return self._model.attn_mask.get_splitfuse_mask(self._device.torch)
        future = torch.arange(batch.max_seq_len, device=self._device.torch) > batch.position_ids.unsqueeze(1)
        return future.half() * HIDDEN

    def _load(self) -> Any:
        setup, mindie = self._setup, self._mindie
        config = {
            "backend_type": "atb",
            "model_id": str(setup.folder),
            "rank": 0,
            "local_rank": 0,
            "world_size": 1,
            "npu_device_id": self._device.torch.index,
            "trust_remote_code": setup.config.trust_remote_code,
            "load_tokenizer": False,
            "block_size": setup.block_size,
            "max_position_embeddings": setup.max_model_len,
            # No plugins, and mixed batches.
            "inference_mode": mindie.inference_mode_class([], None, True) if mindie.paged_prefill else 0,
        }
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # MindIE builds its tables in the default dtype
        try:
            return mindie.generator_class(config)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise DeviceError(
                f"MindIE could not load {setup.folder} ({type(error).__name__}: {error}). Check that this MindIE "
                "knows the model, and that the folder holds plain files, not links, which only their owner may write."
            ) from error
        finally:
            torch.set_default_dtype(default_dtype)

    def _check_cache(self) -> None:
        """The cache is sized from Crosswind's reading of the model, and MindIE's kernels would write past its end."""
        expected = {name: getattr(self._setup.spec, name) for name in ("num_layers", "num_kv_heads", "head_size")}
        expected["kv_cache_dtype"] = getattr(torch, self._setup.dtype)
        for name, ours in expected.items():
            if (theirs := getattr(self._model, name, ours)) != ours:
                raise ValueError(
                    f"MindIE runs this model with {name} {theirs}, but config.json implies {ours}. "
                    "Use another release of MindIE, or npu_runner='native' on an Atlas A2 or A3."
                )

    def _choose_sampler(self, eos_token_id: int | list[int] | None) -> Sampler:
        upload = self._device.upload
        native = Sampler(upload) if self._chip.is_310p else AscendSampler(upload)
        if self._setup.options.npu_sampler == "native":
            return native
        if not self._mindie.has_sampling_metadata:
            return ParamSampler(native, self._generator, self._mindie.sampling)
        self._generator.init_sampler([eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or [])
        return MetadataSampler(native, self._generator, self._mindie.sampling)


def _check_checkpoint(setup: Setup, stored: dict[str, Any]) -> None:
    """MindIE reads the folder by itself, so the options that steer Crosswind's loader do not reach it."""
    if setup.config.load_format not in ("auto", "safetensors"):
        raise ValueError(f"MindIE cannot do load_format={setup.config.load_format!r}. Leave the option out.")
    for name in ("hf_overrides", "rope_scaling", "rope_theta"):
        if getattr(setup.config, name):
            raise ValueError(f"MindIE cannot do {name}. Make the change in config.json, in a copy of {setup.folder}.")
    if stored.get("torch_dtype") != setup.dtype:
        raise ValueError(
            f"The model is to run in {setup.dtype}, but MindIE takes its dtype from torch_dtype in config.json, which "
            f'is {stored.get("torch_dtype")!r}. Set "torch_dtype": "{setup.dtype}" there, in a copy of {setup.folder}.'
        )
