"""Connects a process of Crosswind's own to Ray, and places actors there."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from crosswind.distributed.process import spawn
from crosswind.errors import DeviceError
from crosswind.log import logger

OBJECT_STORE_BYTES = 512 << 20
PLACEMENT_SECONDS = 60


class Bundle(NamedTuple):
    node: str
    options: dict[str, Any]
    """Those that put an actor in it."""


@contextmanager
def connect(cpus: int) -> Iterator[None]:
    """To the running cluster, or else to a private one that ends with the block. Call it before Ray is imported."""
    if _cluster_is_running():
        import ray

        ray.init(logging_level=logging.WARNING)
        try:
            yield
        finally:
            ray.shutdown()
    else:
        with _private_cluster(cpus):
            yield


def _cluster_is_running() -> bool:
    """As `ray.init()` decides it. `ray start` leaves the file."""
    temp = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    address = os.environ.get("RAY_ADDRESS")
    return address != "local" and bool(address or Path(temp, "ray", "ray_current_cluster").exists())


@contextmanager
def _private_cluster(cpus: int) -> Iterator[None]:
    with private_settings() as restore_home, _janitor(os.environ["HOME"]):
        import ray

        try:
            ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": restore_home},
            )
            os.environ |= restore_home
            yield
        finally:
            ray.shutdown()


@contextmanager
def _janitor(folder: str) -> Iterator[None]:
    end, far_end = socket.socketpair()
    with spawn("crosswind.distributed.janitor", [far_end], folder), end:
        end.recv(1)  # it is watching
        yield


@contextmanager
def private_settings() -> Iterator[dict[str, str]]:
    """A Ray that is imported and started within it listens on loopback, wants a token, and contacts no other host.

    Even with reporting and dashboard off, Ray asks three clouds' metadata services what it runs on, unless its home
    has a cluster's config. So it gets a home of its own. Yields the variables that give workers the real one back.
    """
    if "ray" in sys.modules:
        raise DeviceError("Ray is imported already, and so cannot be kept to loopback. Run `ray start --head` first.")
    real = {"HOME": str(Path.home())}
    with tempfile.TemporaryDirectory(prefix="crosswind-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, Ray's one switch for loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or it may report that reporting is off
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_worker_niceness": "0",  # by default an actor yields to every other process
            "RAY_DEDUP_LOGS": "0",  # which holds lines back, to print them in the middle of the progress line
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": home,
        }
        try:
            yield real
        finally:
            os.environ |= real


@contextmanager
def reserve(count: int, resource: str, each: int = 1) -> Iterator[list[Bundle]]:
    """One placement group, on as few nodes as will do."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    needed, present = count * each, ray.cluster_resources().get(resource, 0)
    if present < needed:
        raise DeviceError(
            f"The Ray cluster has {present:g} {resource} in all, and {needed} are needed. "
            "Add nodes with `ray start`, or ask for less parallelism."
        )
    group = ray.util.placement_group([{resource: each}] * count, strategy="PACK")
    try:
        if not group.wait(5):
            logger.warning("Waiting for Ray to find %d free %s.", needed, resource)
            if not group.wait(PLACEMENT_SECONDS):
                raise DeviceError(
                    f"Ray has not found room for {count} x {each} {resource} in {PLACEMENT_SECONDS} s. "
                    "`ray status` shows what holds them."
                )
        amounts = {"CPU": {"num_cpus": each}, "GPU": {"num_gpus": each}}.get(resource, {"resources": {resource: each}})
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]
        yield [
            Bundle(nodes[index], {"num_cpus": 0, **amounts, "scheduling_strategy": strategy})
            for index, strategy in enumerate(strategies)
        ]
    finally:
        if ray.is_initialized():  # the application may have shut it down first
            ray.util.remove_placement_group(group)
