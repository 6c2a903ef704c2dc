"""Assigns each worker its device and its environment variables, given where all the workers run."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crosswind.distributed.messages import LOOPBACK, WorkerLocation

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")


class WorkerPlacement(NamedTuple):
    device_index: int
    environment: dict[str, str | None]
    """None unsets a variable."""


def place_worker(
    rank: int, locations: Sequence[WorkerLocation], devices: int | None, visible_devices: str | None
) -> WorkerPlacement:
    """`devices` is how many this process sees, and `visible_devices` the variable that chooses them."""
    location = locations[rank]
    local_ranks = [other for other, there in enumerate(locations) if there.node == location.node]
    environment = cpu_share_environment(len(local_ranks))
    if len(local_ranks) == len(locations):
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        environment |= dict.fromkeys(INTERFACE_VARIABLES, loopback) | {"HCCL_IF_IP": LOOPBACK}
    else:
        # gloo would use the host's name, which often resolves to loopback. NCCL and HCCL find a network themselves.
        environment |= {name: os.environ[name] for name in INTERFACE_VARIABLES if name in os.environ}
        environment.setdefault("GLOO_SOCKET_IFNAME", location.interface or None)
    if location.device is None:
        return WorkerPlacement(local_ranks.index(rank) % devices if devices else 0, environment)
    if visible_devices is None:
        return WorkerPlacement(0, environment)
    # Ray makes only an actor's own device visible, but direct transfers need the other local ranks' devices too.
    visible = sorted({str(locations[other].device) for other in local_ranks}, key=lambda device: (len(device), device))
    return WorkerPlacement(visible.index(location.device), environment | {visible_devices: ",".join(visible)})


def cpu_share_environment(num_workers: int) -> dict[str, str | None]:
    """Gives a worker its share of the node's cores. This process may itself have only a share of them."""
    own = os.environ.get("LOCAL_WORLD_SIZE", "")
    return {
        "LOCAL_WORLD_SIZE": str(num_workers * max(int(own) if own.isdecimal() else 1, 1)),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS"),  # or Ray would set it to 1
    }


def apply_environment(environment: Mapping[str, str | None]) -> None:
    """Call it before torch is imported, which reads the environment once."""
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
