"""The README's snippets and `examples/`, run as a reader would. Those for Ray and Ascend run with their own tests."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
SNIPPETS = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "README.md").read_text(encoding="utf-8"), flags=re.M | re.S)
MAKE, PYTHON, SERVE, CURL, BATCH_AND_CHAT = SNIPPETS  # a new one needs a test here
ACTIVATED = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def run(command, folder, typed=""):
    environment = os.environ | ACTIVATED | {"OMP_NUM_THREADS": "1", "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        command, cwd=folder, env=environment, input=typed, capture_output=True, encoding="utf-8", timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The README's command, through the start script. `Server` adds `--port 0`, and the later flag wins."""
    program, subcommand, *words = shlex.split(SERVE)
    assert (program, subcommand) == ("crosswind", "serve")
    folder, script = tmp_path_factory.mktemp("server"), EXAMPLES / "start_server.sh"
    with Server(folder, *words, command=[script], variables=ACTIVATED) as server:
        yield server


def test_the_readme_names_real_make_targets_and_the_demo_is_the_offline_example():
    targets = re.findall(r"\bmake (\w+)", MAKE)
    assert targets == ["demo", "test", "quick"]
    demo, *_ = (run(["make", "--dry-run", target], ROOT) for target in targets)
    assert "python examples/offline_inference.py" in demo


def test_the_offline_example(tmp_path):
    printed = run([sys.executable, EXAMPLES / "offline_inference.py"], tmp_path).splitlines()
    assert printed[2].startswith("'你好，我想吃饭' -> ") and "Paris" in printed[3]


def test_the_readmes_python(capsys):
    exec(PYTHON, {})
    assert re.fullmatch(r"Hello, my name is .+\n你好，我想吃饭 .+\n", capsys.readouterr().out, flags=re.S)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_readmes_curl(server, tmp_path):
    port = shlex.split(SERVE)[-1]
    command, found = re.subn(rf"http://127\.0\.0\.1:{port}", server.url, CURL)
    assert found == 1
    answer = json.loads(run(["sh", "-ec", command], tmp_path))
    assert "Paris" in answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("name", "shown"), [("chat", "Paris"), ("streaming", " tokens)")])
def test_the_openai_clients(server, name, shown, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", f"{server.url}/v1"])
    runpy.run_path(EXAMPLES / f"openai_{name}_client.py")
    assert shown in capsys.readouterr().out


def test_the_readmes_batch_job_and_chat(tmp_path):
    assert "Paris" in run(["sh", "-ec", BATCH_AND_CHAT], tmp_path, typed="What is the capital of France?\n")
    row = json.loads((tmp_path / "out.jsonl").read_text(encoding="utf-8"))
    assert row["prompt"] == "The capital of France is" and row["completion"]
