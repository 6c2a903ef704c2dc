"""What the backend says where it cannot run. These need no torch-npu: each makes up an environment for a new Python."""

import json
import os
import subprocess
import sys

import pytest

ASK = """
import importlib.util, json, os, pathlib, sys
import crosswind_ascend
crosswind_ascend.probe.DEVICE_NODES = pathlib.Path(sys.argv[1])
reason, present = crosswind_ascend.AscendBackend().probe()
print(json.dumps({
    "reason": reason,
    "present": present,
    "imported_torch": "torch" in sys.modules,
    "autoload": os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD"),
    "others_find_torch_npu": bool(importlib.util.find_spec("torch_npu")),
}))
"""


@pytest.fixture
def probe(tmp_path):
    def with_files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        unset = ("LD_LIBRARY_PATH", "TORCH_DEVICE_BACKEND_AUTOLOAD")
        env = {name: value for name, value in os.environ.items() if name not in unset} | {"PYTHONPATH": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", ASK, tmp_path], env=env))

    return with_files


def test_without_torch_npu_it_names_the_extra_and_changes_nothing(probe):
    answer = probe()
    assert "[ascend] extra" in answer["reason"]
    assert not answer["present"]
    assert not answer["imported_torch"]
    assert answer["autoload"] is None


def test_a_device_node_shows_that_the_user_means_to_use_the_npu(probe):
    assert not probe("davinci_manager")["present"]
    assert probe("davinci3")["present"]


def test_a_cuda_build_of_torch_is_named(probe):
    answer = probe("torch_npu/__init__.py", "torch/__init__.py", "torch/lib/libtorch_cuda.so")
    assert "built for CUDA" in answer["reason"]
    assert "CPU build of torch" in answer["reason"]
    assert not answer["others_find_torch_npu"]


def test_without_cann_it_names_set_env_and_keeps_others_from_importing_torch_npu(probe):
    answer = probe("torch_npu/__init__.py", "torch/__init__.py")
    assert "libascendcl.so" in answer["reason"]
    assert "set_env.sh" in answer["reason"]
    assert not answer["imported_torch"]
    assert answer["autoload"] == "0"
    assert not answer["others_find_torch_npu"]
