"""Finds out whether graphs work with the installed software. A bad replay can hang, so a child process tries first."""

import fcntl
import hashlib
import json
import os
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch_npu

from crosswind.backend import logger
from crosswind.child_process import ChildProcess
from crosswind_ascend.chip import Chip

CHILD = "crosswind_ascend.graphs.self_check_main"
START_SECONDS = 300  # to import torch, open the device, and run the eager steps
REPLAY_SECONDS = 60
SETTINGS = ("TASK_QUEUE_ENABLE", "PYTORCH_NPU_ALLOC_CONF")  # these change how torch-npu captures and replays


class _NotTried(Exception):
    """The child did not get as far as the graph, for example because the device is full. That may pass."""


def why_graphs_fail(device_index: int) -> str | None:
    """The self-check runs once for each set of versions, and its result is kept in the user's cache folder."""
    versions = _versions()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "crosswind")
    path = folder / f"npu-graphs-{hashlib.sha256(json.dumps(versions).encode()).hexdigest()[:16]}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # where the folder cannot be written, each start has its own self-check
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)  # engines that start together share one
        try:
            fault = json.loads(path.read_text())["fault"]
        except (OSError, ValueError, KeyError, TypeError):
            try:
                fault = _run_child(device_index)
            except _NotTried as error:
                return f"The self-check of graphs could not start: its process {error}"
            try:
                path.write_text(json.dumps({"versions": versions, "fault": fault}))
            except OSError:
                return fault
    return fault and f"{fault} To repeat the self-check, delete {path}."


def _versions() -> dict[str, str | None]:
    return {
        "crosswind": metadata.version("crosswind"),
        "torch": torch.__version__,
        "torch-npu": torch_npu.__version__,
        "CANN": torch_npu.npu.utils.get_cann_version("CANN"),
        "driver": torch_npu.npu.utils.get_cann_version("DRIVER"),
        "chip": Chip.detect().name,
    } | {name: os.environ.get(name) for name in SETTINGS}


def _run_child(device_index: int) -> str | None:
    """The child sends two messages, one after the eager steps and one after the replays. None means success."""
    logger.info("Trying a graph in a child process. This is done once for each set of versions.")
    with (
        closing(ChildProcess(CHILD, device_index, num_sockets=1)) as child,
        Connection(os.dup(child.sockets[0].fileno())) as connection,
    ):

        def receive(seconds: float) -> str | None:
            try:
                return connection.recv() if connection.poll(seconds) else f"did not answer within {seconds} s."
            except EOFError:
                return child.exit_reason(timeout=5) or "stopped answering."

        if fault := receive(START_SECONDS):
            raise _NotTried(fault)
        fault = receive(REPLAY_SECONDS)
        return fault and f"Graphs do not work with the installed software: a process that tried one {fault}"
