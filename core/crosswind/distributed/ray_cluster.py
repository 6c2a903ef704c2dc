"""Connects a process of Crosswind's own to Ray, and places actors there."""

import logging
import os
import secrets
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from crosswind.child_process import KILL_SECONDS, ChildProcess
from crosswind.errors import DeviceError
from crosswind.log import logger

OBJECT_STORE_BYTES = 512 << 20
PLACEMENT_SECONDS = 60


class Bundle(NamedTuple):
    node: str
    options: dict[str, Any]
    """The actor options that place an actor in this bundle."""


@contextmanager
def connect(cpus: int) -> Iterator[None]:
    """Connect to the running cluster, or else start a private one for this block. Call it before importing Ray."""
    if _cluster_is_running():
        import ray

        _init_ray()
        try:
            yield
        finally:
            ray.shutdown()
    else:
        with _private_cluster(cpus):
            yield


def _init_ray(**options: Any) -> None:
    """Ray puts the working directory first on every actor's path, so it is given one that holds no user's files."""
    import ray

    working_directory = Path.cwd()
    os.chdir(sysconfig.get_path("stdlib"))
    try:
        ray.init(logging_level=logging.WARNING, **options)
    finally:
        os.chdir(working_directory)


def _cluster_is_running() -> bool:
    """The same test that `ray.init()` makes. `ray start` writes the file."""
    temp = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    address = os.environ.get("RAY_ADDRESS")
    return address != "local" and bool(address or Path(temp, "ray", "ray_current_cluster").exists())


@contextmanager
def _private_cluster(cpus: int) -> Iterator[None]:
    with private_settings() as restore_home, closing(_start_cleaner(os.environ["HOME"])):
        import ray

        try:
            _init_ray(
                address="local",
                num_cpus=cpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                runtime_env={"env_vars": restore_home},
            )
            os.environ |= restore_home
            yield
        finally:
            ray.shutdown()


def _start_cleaner(folder: str) -> ChildProcess:
    module = "crosswind.distributed.ray_cleaner"
    cleaner = ChildProcess(module, os.getpid(), num_sockets=1, folder=folder, grace_seconds=KILL_SECONDS)
    cleaner.sockets[0].recv(1)  # wait until it is watching
    return cleaner


@contextmanager
def private_settings() -> Iterator[dict[str, str]]:
    """A Ray that is imported and started in this block listens on loopback, needs a token, and contacts no host.

    Even with reporting and dashboard off, Ray asks three clouds' metadata services what it runs on, unless its home
    has a cluster's config. So it gets a temporary home. Yields the variables that restore the real one in workers.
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
            "RAY_DEDUP_LOGS": "0",  # deduplication delays lines, and then prints them inside the progress line
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": home,
        }
        try:
            yield real
        finally:
            os.environ |= real


@contextmanager
def reserve(count: int, resource: str, each: int = 1) -> Iterator[list[Bundle]]:
    """A placement group of `count` bundles, with `each` of the resource in each, on as few nodes as possible."""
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
