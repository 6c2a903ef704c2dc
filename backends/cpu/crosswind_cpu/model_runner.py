"""Runs the decoder on the kernels. A decode step replays a recording, and runs no Python for any layer."""

import dataclasses

import torch
from torch import Tensor

from crosswind.backend import Batch, Setup
from crosswind.runtime import Decoder, TorchDevice, TorchModelRunner, load_modules
from crosswind_cpu.attention import CpuAttention
from crosswind_cpu.cores import default_threads
from crosswind_cpu.ops import CpuOps
from crosswind_cpu.sampler import CpuSampler
from crosswind_cpu.team import Team


class CpuModelRunner(TorchModelRunner):
    def __init__(self, setup: Setup, device: TorchDevice) -> None:
        self.setup = setup
        self.team = Team(setup.options.cpu_threads or default_threads())
        self.attention = attention = CpuAttention(setup, self.team)
        self.sampler = CpuSampler(device, self.team)
        try:
            self.decoder = Decoder(CpuOps(setup, attention), load_modules(setup))
        except BaseException:
            self.team.close()
            raise
        self.weight_bytes = self.decoder.weight_bytes
        self.recordings: dict[int, Recording] = {}
        most_blocks = -(-setup.max_model_len // setup.block_size)
        self.block_tables = torch.empty((setup.max_num_seqs, most_blocks), dtype=torch.int32)  # of all recordings

    def forward_tensor(self, batch: Batch[Tensor]) -> Tensor:
        with self.team.hold():
            if batch.is_prefill or batch.lm_head_indices is not None or self.setup.config.enforce_eager:
                return super().forward_tensor(batch)
            recording = self.recordings.get(len(batch.q_lens))
            if recording is None or recording.batch.kv_cache is not batch.kv_cache:
                recording = self.recordings[len(batch.q_lens)] = Recording(self, batch)
            return self.decoder.logits(recording.replay(batch))


class Recording:
    """The launches of a decode step for one number of sequences, on fixed inputs that each replay fills."""

    def __init__(self, runner: CpuModelRunner, batch: Batch[Tensor]) -> None:
        self.team = runner.team
        self.batch = dataclasses.replace(
            batch,
            input_ids=torch.empty_like(batch.input_ids),
            position_ids=torch.empty_like(batch.position_ids),
            slots=torch.empty_like(batch.slots),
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
        self.team.replay(self.program)
        return self.hidden
