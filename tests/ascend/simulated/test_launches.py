"""Steps stay on the vector cores, never wait, and launch few kernels. Each of these guards can fail."""

import numpy as np
import pytest
import torch

from crosswind import LLM
from crosswind.backend import Sampling
from crosswind.runtime import Ops, Sampler, TorchDevice
from crosswind_ascend.fp8_cache import Fp8Cache
from crosswind_ascend.ops import AscendOps
from crosswind_ascend.sampler import AscendSampler
from tests.ascend.launches import assert_steps_are_fast
from tests.ascend.simulator.trace import recording
from tests.ascend.workload import CRAMPED

DENSE = 17


def start(model, **options):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_num_batched_tokens": 100}
    return LLM(model, device="npu", **CRAMPED | settings | options)


@pytest.fixture(scope="module")
def dense(tiny):
    with start(tiny("qwen3")) as llm:
        yield llm


def test_a_dense_model_is_fast(dense):
    assert_steps_are_fast(dense, {0: DENSE, 1: DENSE})


def activate_after_a_wait(ops, gate_up):
    gate_up.sum().item()
    return Ops.activate(ops, gate_up)


@pytest.mark.parametrize(
    ("owner", "name", "slower", "complaint"),
    [
        (AscendSampler, "noise", Sampler.noise, "a sampled step runs on AICPU: {'rshift'}"),
        (AscendOps, "activate", activate_after_a_wait, "a greedy step waits for the device"),
        (AscendOps, "activate", Ops.activate, f"layer 0 has {DENSE + 1} launches"),
    ],
)
def test_each_guard_can_fail(dense, monkeypatch, owner, name, slower, complaint):
    monkeypatch.setattr(owner, name, slower)
    with pytest.raises(AssertionError, match=complaint):
        assert_steps_are_fast(dense, {0: DENSE})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_fp8_cache_rounds_every_number_as_torch_does_on_the_vector_cores(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).nan_to_num().view(128, 2, 256)
    fp8, cache = Fp8Cache(torch.device("npu")), torch.zeros(2, 128, 2, 256, dtype=torch.uint8).npu()
    new, slots, blocks = values.npu(), torch.arange(128, 256).npu(), torch.tensor([1]).npu()
    with recording() as trace:
        fp8.write(cache, slots, new)
        read = fp8.read(cache, blocks)
    assert trace.launches and not trace.on_aicpu and not trace.waits
    assert read.cpu().equal(values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


def test_penalties_stay_on_the_vector_cores_at_the_size_of_a_real_vocabulary():
    rows, ones = np.arange(8), np.ones(8, np.float32)
    history = torch.randint(1000, (8, 300), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    settings = rows, 300 - rows, rows + 1, rows, ones, rows, ones, ones, 1.2 * ones, ones, ones, rows
    logits, sampler = torch.ones(8, 151_936), AscendSampler(TorchDevice("npu").upload)
    on_device = logits.npu(), Sampling(history.npu(), *settings)
    with recording() as trace:
        adjusted = sampler.adjust(*on_device)
    assert trace.launches and not trace.on_aicpu and not trace.waits
    assert adjusted.cpu().equal(Sampler(torch.from_numpy).adjust(logits, Sampling(history, *settings)))
