"""The cache of compiled kernels, on a copy of the package in fresh processes."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import crosswind_cpu

pytestmark = pytest.mark.slow

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
SCRIPT = """
import logging, os, torch
from crosswind_cpu import kernels
from crosswind_cpu.kernels.rowwise import rms_norm
from crosswind_cpu.thread_pool import ThreadPool
assert not os.access(kernels.__path__[0], os.W_OK)
logging.basicConfig(level="INFO")
x = torch.full((16,), 3.0)
ThreadPool(1).launch(rms_norm, 1, x, 16, x, 16, 1, 16, torch.ones(16), torch.zeros(1))
print(round(x[0].item(), 2))
"""


@pytest.fixture
def kernels(tmp_path):
    """The copy's folder of kernels, in which nothing can be created."""
    source = Path(crosswind_cpu.__file__).parent
    folder = shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__")) / "kernels"
    folder.chmod(0o555)
    yield folder
    folder.chmod(0o755)


def heed_permissions():
    """Root gives up its right to write everywhere, for the program that this process is about to become."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


def run(root, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    environment, command = inherited | {"HOME": str(root / "home")} | variables, [sys.executable, "-c", SCRIPT]
    done = subprocess.run(
        command, cwd=root, env=environment, preexec_fn=heed_permissions, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout), done.stderr


def test_all_installations_compile_once_and_again_only_when_a_helper_changes(kernels, tmp_path):
    result, log = run(tmp_path)
    assert (result, log.count("Compiling the CPU kernels"), log.count("happens once")) == (1, 1, 1)
    elsewhere = tmp_path / "elsewhere"
    shutil.copytree(kernels.parent, elsewhere / "crosswind_cpu", copy_function=shutil.copy)
    with (elsewhere / "crosswind_cpu/kernels/sampling.py").open("a") as unrelated:
        unrelated.write("UNUSED = 1\n")
    assert run(elsewhere, HOME=str(tmp_path / "home")) == (1, "")

    for index in (tmp_path / "home").rglob("*rms_norm*.nbi"):
        index.write_bytes(index.read_bytes()[:40])
    result, log = run(tmp_path)
    assert result == 1 and "NUMBA_CACHE_DIR" in log

    helpers = kernels / "intrinsics" / "arithmetic.py"
    helpers.write_text(helpers.read_text().replace('"fma", *args)', '"fma", *args[:2], args[0])'))
    assert run(tmp_path)[0] == round(3 / (3 * 3 + 3) ** 0.5, 2)


def test_with_every_cache_folder_read_only_the_kernels_still_run_and_warn_once(kernels, tmp_path):
    for name in ("home", "cache"):
        (tmp_path / name).mkdir(mode=0o555)
    result, log = run(tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert (result, log.count("Set NUMBA_CACHE_DIR"), log.count("happens at every start")) == (1, 1, 1)


def test_the_same_source_in_a_module_with_another_name_has_its_own_entry(tmp_path):
    source = "from crosswind_cpu.kernels.compiler import Kernel\nKernel(lambda task: None).address([0])\n"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for name in ("first", "second"):
        (module := tmp_path / f"{name}.py").write_text(source)
        subprocess.run([sys.executable, "-c", f"import {name}"], cwd=tmp_path, env=environment, check=True)
        module.unlink()
    assert len(list((tmp_path / "cache").rglob("*.nbi"))) == 2
