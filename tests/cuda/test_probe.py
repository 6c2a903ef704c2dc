import ctypes
from types import SimpleNamespace

import pytest
import torch

from crosswind_cuda import probe
from crosswind_cuda.probe import why_unusable


@pytest.fixture
def driver(monkeypatch):
    """Pretends to an NVIDIA driver whose start-up gives this status."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda status: monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(cuInit=lambda flags: status))


@pytest.mark.parametrize(("status", "words"), [(100, "sees no GPU"), (803, "error 803")])
def test_a_driver_that_does_not_start_is_explained(driver, status, words):
    driver(status)
    assert words in why_unusable().reason


def test_a_gpu_is_usable_only_with_a_cuda_build_of_torch(driver):
    driver(0)
    if torch.version.cuda:
        assert why_unusable() is None
    else:
        assert why_unusable().hardware_present
        assert "CUDA build of torch" in why_unusable().reason


def test_hiding_the_gpus_is_taken_as_meant(driver, monkeypatch):
    driver(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not why_unusable().hardware_present


def test_a_rocm_build_of_torch_needs_amd_s_driver(monkeypatch, tmp_path):
    (tmp_path / "version.py").write_text("cuda: Optional[str] = None\nhip: Optional[str] = '6.4.43482'\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(probe.importlib.util, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "torch.py"))
    monkeypatch.setattr(probe, "AMD_DRIVER", tmp_path / "kfd")
    assert "no AMD driver" in why_unusable().reason
    (tmp_path / "kfd").touch()
    assert why_unusable() is None
