import signal
import sys

import pytest

from crosswind import AsyncLLM
from crosswind.child_process import ChildProcess
from crosswind.entrypoints.cli import main

pytestmark = pytest.mark.slow
PATIENCE = 120
ECHO = """
import json

def main(value, parent):
    parent.sendall(json.dumps(value).encode())
    parent.recv(1)
"""


@pytest.fixture
def start_echo(tmp_path, monkeypatch):
    (tmp_path / "echoing_child.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)
    children = []

    def start(**options):
        children.append(child := ChildProcess("echoing_child", [1], num_sockets=1, **options))
        assert child.sockets[0].recv(100) == b"[1]"
        return child

    yield start
    for child in children:
        child.close()


def test_a_child_never_imports_from_the_working_directory(start_echo, tmp_path, monkeypatch):
    (working := tmp_path / "working").mkdir()
    for name in ("json", "pickle", "crosswind"):
        (working / f"{name}.py").write_text("raise SystemExit(3)")
    like_python_3_10 = tmp_path / "python"
    like_python_3_10.write_text(f'#!/bin/sh\nunset PYTHONSAFEPATH\nexec "{sys.executable}" "$@"\n')
    like_python_3_10.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(like_python_3_10))
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # as in a notebook
    monkeypatch.chdir(working)
    start_echo()


@pytest.mark.parametrize(("grace_seconds", "status"), [(0, -signal.SIGKILL), (PATIENCE, 0)])
def test_closing_ends_the_child_and_removes_its_folder(start_echo, tmp_path, grace_seconds, status):
    (folder := tmp_path / "private").mkdir()
    child = start_echo(folder=str(folder), grace_seconds=grace_seconds)
    assert child.exit_reason() is None
    child.close()
    assert child.exit_status() == status and not folder.exists()


def test_on_windows_the_error_names_wsl(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    for start in (lambda: ChildProcess("json"), lambda: AsyncLLM("no-model")):
        with pytest.raises(OSError, match="WSL"):
            start()
    for command in ("serve", "batch"):
        assert main([command, "no-model"]) == 1 and "WSL" in capsys.readouterr().err
