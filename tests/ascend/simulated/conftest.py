import gc
import importlib

import pytest
import torch_npu  # noqa: F401  # brings the simulated kernels with it

from crosswind.log import logger
from tests.ascend.simulator import device


def pytest_collection_finish():
    """Closing an engine collects garbage, and would each time walk all of torch-npu and transformers."""
    for name in ("torch._dynamo", "transformers.modeling_utils"):  # the first capture and the first oracle import these
        importlib.import_module(name)
    gc.collect()
    gc.freeze()


@pytest.fixture
def fused_calls():
    device.calls.clear()
    return device.calls


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr(logger, "warning", lambda message, *values: lines.append(message % values))
    return lines
