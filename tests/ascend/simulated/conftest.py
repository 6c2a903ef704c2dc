import pytest
import torch_npu  # noqa: F401  # brings the simulated kernels with it

from crosswind.log import logger
from tests.ascend.simulator import device


@pytest.fixture
def fused_calls():
    device.calls.clear()
    return device.calls


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(logger, "warning", lambda message, *values: lines.append(message % values))
    return lines
