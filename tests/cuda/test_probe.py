import ctypes
from types import SimpleNamespace

import pytest
import torch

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
