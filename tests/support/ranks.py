"""Watching worker processes from outside, and a device on which one rank fails."""

import ipaddress
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from crosswind.backend import Backend, Capabilities, hookimpl, option
from crosswind.runtime import FEATURES, TorchExecutor
from tests.support.server import is_gone, wait_for

HUNGRY = 99
"""A prompt that ends with it runs the last rank of the device `flawed` out of memory."""


def descendants(pid=None):
    return [process for process in psutil.Process(pid).children(recursive=True) if not is_gone(process)]


def workers(pid=None):
    return [process for process in descendants(pid) if "crosswind.distributed.worker" in _words(process)]


def wait_until_gone(processes):
    assert processes
    wait_for(lambda: all(map(is_gone, processes)))


def assert_only_loopback(processes):
    ends = [end for process in processes for link in _links(process) for end in (link.laddr, link.raddr) if end]
    addresses = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends}
    assert addresses and all(address.is_loopback for address in addresses), addresses


def _words(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def _links(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def assert_same(outputs, expected, tolerance=1e-3):
    for output, one_rank in zip(outputs, expected, strict=True):
        for choice, wanted in zip(output.outputs, one_rank.outputs, strict=True):
            assert choice.token_ids == wanted.token_ids
            assert abs(choice.cumulative_logprob - wanted.cumulative_logprob) < tolerance


def short_folder():
    """Ray puts sockets in it, whose paths have room for about 100 bytes."""
    return tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)


def ray_environment(folder):
    """In which Ray finds no cluster that somebody has running on this machine."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return own | {
        "RAY_TMPDIR": str(folder),
        "TMPDIR": str(folder),
        "OMP_NUM_THREADS": "1",
        "RES_OPTIONS": "attempts:0",  # or torch's store would ask the name server what its own address is called
    }


def install_flawed(folder):
    """A process with this folder on its path finds the device `flawed`."""
    installed = Path(folder, "flawed-0.dist-info")
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: flawed\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[crosswind]\nflawed = tests.support.ranks\n")


@dataclass(frozen=True)
class FlawedOptions:
    flawed_call: str = option("", "The call that goes wrong on rank 1.")


class FlawedExecutor(TorchExecutor):
    def load(self):
        if self._fails("load"):
            raise ValueError("The weights do not fit.")
        super().load()

    def cache_budget(self):
        if self._fails("cache_budget"):
            return 0
        if self.setup.options.flawed_call == "cache_budget":
            torch.distributed.barrier()  # as the step that measures would wait for the rank that has given up
        return super().cache_budget()

    def submit(self, step):
        is_last = self.setup.rank == self.setup.ranks - 1
        if is_last and any(new.token_ids[new.prompt_length - 1] == HUNGRY for new in step.admitted):
            raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")
        return super().submit(step)

    def load_adapter(self, slot, adapter):
        if self._fails("load_adapter"):
            raise ValueError("This node lacks the adapter.")
        super().load_adapter(slot, adapter)

    def _fails(self, call):
        return self.setup.rank == 1 and call in self.setup.options.flawed_call.split()


class FlawedBackend(Backend):
    """It claims two steps in flight, as accelerators do."""

    name = "flawed"
    contract_version = 1
    automatic = accelerator = False
    options = FlawedOptions

    def probe(self):
        return None

    def capabilities(self, options):
        return Capabilities(steps_in_flight=2, features=FEATURES)

    def executor(self, setup):
        return FlawedExecutor(setup, "cpu")


@hookimpl
def crosswind_backends():
    return [FlawedBackend()]
