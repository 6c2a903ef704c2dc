"""Runs the decoder on the kernels. A decode step replays a recording, and runs no Python for any layer."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from crosswind.backend import Adapter, Batch, Setup
from crosswind.runtime import TorchDevice, TorchModelRunner
from crosswind_cpu.attention import CpuAttention
from crosswind_cpu.cores import default_threads
from crosswind_cpu.ops import CpuOps
from crosswind_cpu.sampler import CpuSampler
from crosswind_cpu.team import Team

MAX_RECORDINGS = 256


class CpuModelRunner(TorchModelRunner):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self.setup = setup
        self.team = Team(setup.options.cpu_threads or default_threads(ranks=setup.ranks))
        self.attention = attention = self.make_attention(setup, device)
        self.sampler = CpuSampler(device, self.team)
        try:
            self.load(setup, device, CpuOps(setup, attention))
        except BaseException:
            self.team.close()
            raise
        # Only the decoder says when torch is about to read a result. A recording can have no such moment at all.
        self._holds = setup.architecture == "decoder"
        interrupted = setup.spec.experts or setup.ranks > 1 or setup.pooling
        self._records = self._holds and not interrupted and not setup.config.enforce_eager
        self.recordings: dict[tuple[bool | int, ...], Recording] = {}  # the least recently used first
        most_blocks = -(-setup.max_model_len // setup.block_size)
        self.block_tables = torch.empty((setup.max_num_seqs, most_blocks), dtype=torch.int32)  # of all recordings

    def make_attention(self, setup: Setup, device: TorchDevice) -> CpuAttention:
        return CpuAttention(setup, self.team)

    def hold(self) -> AbstractContextManager[None]:
        """`Team.hold`, if the model can bear it."""
        return self.team.hold() if self._holds else nullcontext()

    def forward_tensor(self, batch: Batch[Tensor]) -> Tensor:
        with self.hold():
            if not self._records or batch.lm_head_indices is not None:
                return super().forward_tensor(batch)
            shape = (batch.adapter_slots is None, *batch.q_lens)
            recording = self.recordings.pop(shape, None)
            if recording is None or recording.batch.kv_cache is not batch.kv_cache:
                recording = Recording(self, batch)
            self.recordings[shape] = recording
            if len(self.recordings) > MAX_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            return self.decoder.logits(recording.replay(batch))

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        self.recordings.clear()  # an adapter of a larger rank moves them all
        super().load_adapter(slot, adapter)


class Recording:
    """The launches of a step with given `q_lens`, such as a decode or a run of drafts, on inputs that replays fill."""

    def __init__(self, runner: CpuModelRunner, batch: Batch[Tensor]) -> None:
        self.team = runner.team
        self.batch = dataclasses.replace(
            batch,
            input_ids=torch.empty_like(batch.input_ids),
            position_ids=torch.empty_like(batch.position_ids),
            slots=torch.empty_like(batch.slots),
            adapter_slots=None if batch.adapter_slots is None else torch.empty_like(batch.adapter_slots),
            block_tables=runner.block_tables[: len(batch.q_lens)],
            plan=runner.attention.plan(batch.layout),
        )
        inputs = (self.batch.input_ids, self.batch.position_ids, self.batch.slots, self.batch.block_tables)
        self._inputs = [tensor.numpy() for tensor in inputs]
        with self.team.record() as self.program:
            self.hidden = runner.decoder.hidden_states(self.batch)

    def replay(self, batch: Batch[Tensor]) -> Tensor:
        input_ids, position_ids, slots, block_tables = self._inputs
        layout = batch.layout
        input_ids[:], position_ids[:], slots[:] = batch.input_ids.numpy(), layout.position_ids, layout.slots
        block_tables[:, : layout.block_tables.shape[1]] = layout.block_tables
        if self.batch.adapter_slots is not None:
            self.batch.adapter_slots.numpy()[:] = layout.adapter_slots
        self.team.replay(self.program)
        return self.hidden
