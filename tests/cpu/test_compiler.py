"""The cache of compiled kernels, on a copy of the package in fresh processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import crosswind_cpu

pytestmark = pytest.mark.slow

SCRIPT = """
import logging, torch
from crosswind_cpu.kernels.rowwise import rms_norm
from crosswind_cpu.team import Team
logging.basicConfig(level="INFO")
x = torch.full((16,), 3.0)
Team(1).launch(rms_norm, 1, x, x, torch.ones(16), 16, torch.zeros(1))
print(round(x[0].item(), 2))
"""


@pytest.fixture
def kernels(tmp_path):
    """The copy's folder of kernels. A file stands where its cache would go, which stops even root from writing."""
    source = Path(crosswind_cpu.__file__).parent
    folder = shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__")) / "kernels"
    (folder / "__pycache__").touch()
    return folder


def run(root):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    environment["HOME"] = str(root / "home")
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout), done.stderr


def test_a_read_only_package_compiles_once_and_again_when_a_helper_changes(kernels, tmp_path):
    result, log = run(tmp_path)
    assert (result, log.count("Compiling the CPU kernels")) == (1, 1)
    assert run(tmp_path) == (1, "")

    for index in (tmp_path / "home").rglob("rowwise*.nbi"):
        index.write_bytes(index.read_bytes()[:40])
    result, log = run(tmp_path)
    assert result == 1 and "NUMBA_CACHE_DIR" in log

    helpers = kernels / "vectors.py"
    helpers.write_text(helpers.read_text().replace("return x[0] + x[1]", "return (x[0] + x[1]) * 4"))
    assert run(tmp_path)[0] == 0.5


def test_with_nowhere_to_write_the_kernels_still_run_and_warn_once(kernels, tmp_path):
    (tmp_path / "home").touch()
    result, log = run(tmp_path)
    assert (result, log.count("Set NUMBA_CACHE_DIR")) == (1, 1)
