"""What a user sees from a new process, with the real torch-npu installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOLLM2

EXAMPLES = Path(__file__).parents[3] / "examples" / "ascend"
WITHOUT_CANN = {"LD_LIBRARY_PATH": None, "PYTHONPATH": None}


def run(*command, **changes):
    env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": None} | changes
    env = {name: value for name, value in env.items() if value is not None}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def python(*arguments, **changes):
    return run(sys.executable, *arguments, **changes)


def test_without_cann_plain_torch_does_not_import():
    assert "Failed to load the backend extension" in python("-c", "import torch", **WITHOUT_CANN).stderr


def test_without_cann_the_cpu_works_from_python():
    script = f"""
from crosswind import LLM, SamplingParams
llm = LLM({SMOLLM2!r})
(output,) = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=1))
print(llm.info.device, output.outputs[0].text)
"""
    done = python("-c", script, **WITHOUT_CANN)
    assert done.stdout.split() == ["cpu", "Paris"], done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["generate", SMOLLM2, "Hello", "--max-tokens", "1"],
        ["check", "--parts", "cache", "--models", "llama", "--block-size", "16", "--dtype", "float32"],
    ],
)
def test_without_cann_the_cpu_works_from_the_command_line(command):
    done = python("-m", "crosswind", *command, "--device", "cpu", **WITHOUT_CANN)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (WITHOUT_CANN, "set_env.sh"),
        ({"SIMULATED_DEVICES": "0"}, "npu-smi info"),
        ({"SIMULATED_CHIP": "Ascend910A"}, "Ascend910A is not supported. Use an Atlas A2"),
        ({"ASCEND_HOME_PATH": "/no/cann/here"}, "torch-npu could not open the device"),
    ],
)
def test_an_unusable_npu_is_explained(changes, message, tiny):
    done = python("-m", "crosswind", "generate", tiny(), "Hi", "--device", "npu", **changes)
    assert done.returncode
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_the_offline_example_runs_on_an_atlas_a3():
    options = ["--max-tokens", "3", "--kv-cache-memory-bytes", str(64 << 20)]
    done = python(EXAMPLES / "offline_inference.py", SMOLLM2, *options, SIMULATED_CHIP="Ascend910_9391")
    assert "Paris" in done.stdout, done.stderr
