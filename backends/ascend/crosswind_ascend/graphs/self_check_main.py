"""The self-check's child process. It decodes with a tiny model, first eagerly and then in a graph."""

import socket
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
import torch_npu
from torch import Tensor

from crosswind.backend import Batch, DecoderSpec, Layout, Rope, Setup, Storage
from crosswind.config import EngineConfig
from crosswind.runtime import TorchDevice
from crosswind_ascend.cache_engine import AscendCacheEngine
from crosswind_ascend.graphs.decode import DecodeGraphs
from crosswind_ascend.model_runner import AscendModelRunner
from crosswind_ascend.options import AscendOptions

LONGEST = 8192
MODEL = DecoderSpec(256, 256, 256, 2, 4, 2, 128, LONGEST, 1e-6, Rope(tuple(0.9**index for index in range(64))))
SETUP = Setup(
    EngineConfig(model="self-check", load_format="dummy"),
    AscendOptions(),
    Path(),
    MODEL,
    Storage({}),
    dtype="float16",
    block_size=128,
    max_model_len=LONGEST,
    max_num_seqs=4,
    max_num_batched_tokens=4,
    max_logit_rows=4,
)
CONTEXTS = np.array([[1, 2, 126], [2, 3, 127], [3, 4, 128], [4, 5, LONGEST - 1], [5, 6, 129]])
"""For each step. Three sequences leave a padding row, and short ones make each key count.

The third enters a new block. Then it is far longer than at the capture, where CANN may choose another kernel.
"""
NUM_BLOCKS = 2 + LONGEST // SETUP.block_size
TOLERANCE = 0.02  # of a row of logits. Padding may change the rounding of a product


class GraphSelfCheck:
    def __init__(self, device_index: int) -> None:
        self._device = device = TorchDevice("npu:0", device_index)
        device.module.set_device(device.torch)
        torch_npu.npu.set_compile_mode(jit_compile=False)
        self._runner, self._cache = AscendModelRunner(SETUP, device), AscendCacheEngine(SETUP, device)
        self._cache.allocate(NUM_BLOCKS + 1, 0)
        self._expected = self._decode(None)

    def why_replays_differ(self) -> str | None:
        graphs = DecodeGraphs(SETUP, self._device, self._runner.decoder)
        graphs.spare_block = NUM_BLOCKS
        errors = (self._decode(graphs) - self._expected).norm(dim=1) / self._expected.norm(dim=1)
        worst = errors.max().item()
        return None if worst < TOLERANCE else f"got logits that differ from the eager ones by {worst:.0%}."

    @torch.inference_mode()
    def _decode(self, graphs: DecodeGraphs | None) -> Tensor:
        """As in an engine, no step waits for the one before it."""
        random, upload, decoder = np.random.default_rng(0), self._device.upload, self._runner.decoder
        for layer_cache in self._cache.kv_cache:
            for tensor, deviation in zip(layer_cache, (1, 8), strict=True):  # large values let attention dominate
                tensor.copy_(upload(random.normal(0, deviation, tensor.shape).astype(np.float16)))
        ones, logits = np.ones_like(CONTEXTS[0]), []
        tables = np.add.outer(np.arange(len(ones)), np.arange(NUM_BLOCKS - 2)).astype(np.int32)  # the first two use one
        for contexts in CONTEXTS:
            layout = Layout.build(contexts, ones, ones, tables, SETUP.block_size)
            token_ids = random.integers(MODEL.vocab_size, size=len(ones))
            batch = Batch.build(upload(token_ids), layout, self._cache.kv_cache, upload)
            if graphs is None:
                logits.append(self._runner.forward_tensor(batch))
            elif (hidden := graphs.hidden_states(batch)) is not None:
                logits.append(decoder.logits(hidden))
            else:
                raise RuntimeError(graphs.why_stopped)
        return torch.cat(logits).cpu().float()


def main(device_index: int, parent: socket.socket) -> None:
    connection = Connection(parent.detach())
    try:
        self_check = GraphSelfCheck(device_index)
        connection.send(None)
        connection.send(self_check.why_replays_differ())
    except Exception as error:
        connection.send(f"failed ({type(error).__name__}: {str(error).strip()}).")
