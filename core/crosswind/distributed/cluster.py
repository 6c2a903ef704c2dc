"""Connects a process of Crosswind's own to Ray, and places actors there."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from crosswind.errors import DeviceError
from crosswind.log import logger

OBJECT_STORE_BYTES = 512 << 20
PLACEMENT_SECONDS = 60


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
    """It listens on loopback, admits only who has its token, and tells nobody that it exists."""
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, Ray's one switch for loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    import psutil
    import ray

    before, home = set(psutil.Process().children(recursive=True)), str(Path.home())
    with tempfile.TemporaryDirectory(prefix="crosswind-") as stand_in:
        # Even with reporting and dashboard off, Ray asks three clouds' metadata services, unless it finds this file.
        Path(stand_in, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = stand_in
        try:
            ray.init(
                "local",
                num_cpus=cpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": {"HOME": home}},
            )
            os.environ["HOME"] = home
            yield
        finally:
            os.environ["HOME"] = home
            started = set(psutil.Process().children(recursive=True)) - before
            ray.shutdown()
            for process in started:  # Ray's agents take their time to notice
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def reserve(count: int, resource: str, each: int = 1) -> Iterator[list[dict[str, Any]]]:
    """One placement group, on as few nodes as will do. Yields the options that put an actor in each of its bundles."""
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
        yield [
            {"num_cpus": 0, **amounts, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
            for bundle in range(count)
        ]
    finally:
        if ray.is_initialized():  # the application may have shut it down first
            ray.util.remove_placement_group(group)
