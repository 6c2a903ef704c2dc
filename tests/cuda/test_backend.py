from types import SimpleNamespace

import pytest
import torch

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
