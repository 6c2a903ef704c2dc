from types import SimpleNamespace

import pytest
import torch

from crosswind.backend import DeviceError
from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.runtime import TorchModelRunner
from crosswind_cuda import CudaBackend


@pytest.fixture
def t4(monkeypatch):
    monkeypatch.setattr(CudaBackend, "probe", lambda self: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=7, total_memory=16 << 30))


def test_an_old_card_gets_float16_on_the_reference_ops_and_is_refused_bfloat16(t4, request):
    bfloat16_model = str(request.config.rootpath / "benchmarks" / "models" / "qwen3-0.6b")
    launch = prepare(EngineConfig(bfloat16_model, device="cuda", load_format="dummy"))
    assert (launch.setup.dtype, launch.executor.runner_class) == ("float16", TorchModelRunner)
    with pytest.raises(ValueError, match="has no bfloat16"):
        prepare(EngineConfig(bfloat16_model, device="cuda", load_format="dummy", dtype="bfloat16"))


@pytest.mark.parametrize(
    ("capability", "builds", "remedy"),
    [
        ((7, 0), ["sm_75", "sm_80", "sm_120", "compute_120"], "for CUDA 12.6"),
        ((12, 0), ["sm_70", "sm_90a"], "for a newer CUDA"),
        ((7, 5), ["sm_70", "sm_80"], None),
        ((12, 0), ["sm_90", "compute_90"], None),
    ],
)
def test_a_torch_with_no_code_for_the_gpu_is_an_error(t4, monkeypatch, capability, builds, remedy):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    if remedy:
        with pytest.raises(DeviceError, match=remedy):  # and not that there is no such model
            prepare(EngineConfig("/no/such/model", device="cuda"))
    else:
        assert CudaBackend().capabilities(None)


def test_rocm_gets_the_reference_ops(t4, monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx942"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    model = str(request.config.rootpath / "benchmarks" / "models" / "qwen3-0.6b")
    assert prepare(EngineConfig(model, device="cuda", load_format="dummy")).executor.runner_class is TorchModelRunner
