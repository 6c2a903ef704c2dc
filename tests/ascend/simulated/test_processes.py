"""What a user sees from a new process, with the real torch-npu installed."""

import os
import re
import subprocess
import sys

import openai
import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.frozen import example_versions

WITHOUT_CANN = {"LD_LIBRARY_PATH": None, "PYTHONPATH": None}


def environment(**changes):
    env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": None} | changes
    return {name: value for name, value in env.items() if value is not None}


def python(*arguments, **changes):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment(**changes), capture_output=True, text=True, timeout=600)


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


@pytest.mark.parametrize("example", example_versions("ascend/offline_inference.py"))
def test_the_offline_example_runs_on_an_atlas_a3(example):
    options = ["--max-tokens", "3", "--kv-cache-memory-bytes", str(64 << 20)]
    # Without graphs, because another chip would need its own self-check. The next test serves with them.
    done = python(example, SMOLLM2, *options, SIMULATED_CHIP="Ascend910_9391", ASCEND_LAUNCH_BLOCKING="1")
    assert "Paris" in done.stdout, done.stderr


@pytest.mark.parametrize("script", example_versions("ascend/start_server.sh"))
def test_the_start_script_sets_up_cann_and_serves_from_the_npu(script, tmp_path):
    (tmp_path / "ascend-toolkit").mkdir()
    (tmp_path / "ascend-toolkit" / "set_env.sh").write_text(f"export LD_LIBRARY_PATH='{os.environ['LD_LIBRARY_PATH']}'")
    (tmp_path / "crosswind").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m crosswind "$@"')  # in this environment
    (tmp_path / "crosswind").chmod(0o755)
    env = environment(LD_LIBRARY_PATH=None, ASCEND_ROOT=str(tmp_path), PATH=f"{tmp_path}:{os.environ['PATH']}")
    flags = ["--port=0", "--dtype=float16", "--max-model-len=256", "--num-gpu-blocks-override=4"]
    command, log = [script, SMOLLM2, *flags], ""
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", log)):
                line = server.stdout.readline()
                assert line, log
                log += line
            with openai.OpenAI(base_url=f"{url[0]}/v1", api_key="none") as client:
                answer = client.completions.create(
                    model=SMOLLM2, prompt="The capital of France is", max_tokens=2, temperature=0
                )
        finally:
            server.terminate()
            log += server.stdout.read()
    assert answer.choices[0].text == " Paris."
    assert "on npu in float16" in log
    assert server.returncode == 0, log
