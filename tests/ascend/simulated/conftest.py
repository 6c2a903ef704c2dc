import pytest
import torch_npu  # noqa: F401  # brings the simulated kernels with it

from tests.ascend.simulator import device


@pytest.fixture
def fused_calls():
    device.calls.clear()
    return device.calls
