"""MindIE loads the weights and runs its own model code. Crosswind supplies the batches and the KV cache.

With several ranks, each has its own `GeneratorTorch`. MindIE shards the model, and gives every rank all the logits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from crosswind.backend import Batch, DeviceError, ModelRunner, Sampled, Sampling, Setup
from crosswind.runtime import Sampler, TorchDevice
from crosswind_ascend.chip import Chip
from crosswind_ascend.mindie.checkpoint import check_loaded
from crosswind_ascend.mindie.library import MindIE
from crosswind_ascend.mindie.models import check_model
from crosswind_ascend.mindie.sampler import MetadataSampler, ParamSampler
from crosswind_ascend.sampler import AscendSampler

HIDDEN = -10_000.0  # what MindIE adds to a masked score in float16

_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor  # its older name


class MindIEModelRunner(ModelRunner[Tensor]):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self._setup = setup
        self._device = device
        self._mindie = MindIE.find()
        self._chip = Chip.detect()
        self._paged_prefill = self._mindie.paged_prefill and check_model(setup.model_config).paged_prefill
        before = device.module.memory_allocated()
        self._generator = self._load()
        self.weight_bytes = device.module.memory_allocated() - before
        self._model = self._generator.model_wrapper.model_runner
        check_loaded(setup, self._model)
        self.sampler = self._choose_sampler(setup.model_config.get("eos_token_id"))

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
        if batch.is_prefill and self._paged_prefill:
            # Without the mask MindIE ignores q_lens, and says nothing.
            paged = {"q_lens": batch.q_lens, "attn_mask": self._mask(batch)}
        with _plain_out_of_memory():
            logits = self._generator.forward_tensor(
                self._from_first_rank(batch.input_ids),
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

    def _from_first_rank(self, input_ids: Tensor) -> Tensor:
        """Only rank 0 has the token masks, so only its draws count. They are gathered, as a 310P cannot broadcast."""
        if self._setup.ranks == 1:
            return input_ids
        gathered = input_ids.new_empty(self._setup.ranks * len(input_ids))
        _all_gather(gathered, input_ids)
        return gathered[: len(input_ids)]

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
            "rank": setup.rank,
            "local_rank": setup.rank,
            "world_size": setup.ranks,
            "npu_device_id": self._device.torch.index,
            "trust_remote_code": setup.config.trust_remote_code,
            "load_tokenizer": False,
            "block_size": setup.block_size,
            "max_position_embeddings": setup.max_model_len,
            "inference_mode": mindie.inference_mode(self._paged_prefill),
        }
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # MindIE builds its tables in the default dtype
        try:
            with _plain_out_of_memory():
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

    def _choose_sampler(self, eos_token_id: int | list[int] | None) -> Sampler:
        upload = self._device.upload
        native = Sampler(upload) if self._chip.is_310p else AscendSampler(upload)
        if self._setup.options.npu_sampler == "native":
            return native
        if not self._mindie.has_sampling_metadata:
            return ParamSampler(native, self._generator, self._mindie.sampling)
        self._generator.init_sampler([eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or [])
        return MetadataSampler(native, self._generator, self._mindie.sampling)


@contextmanager
def _plain_out_of_memory() -> Iterator[None]:
    """MindIE wraps this error in another. The executor knows it by its class, and names the options to lower."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(str(error.__cause__)) from error
        raise
