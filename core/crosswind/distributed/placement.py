"""From where the workers have landed to what each should do: its device, and its environment."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crosswind.distributed.messages import LOOPBACK, Place

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")


class Seat(NamedTuple):
    device_index: int
    environment: dict[str, str | None]
    """None unsets a variable."""


def seat(rank: int, places: Sequence[Place], devices: int | None, visible_devices: str | None) -> Seat:
    """`devices` is how many this process sees, and `visible_devices` the variable that chooses them."""
    place = places[rank]
    neighbours = [other for other, there in enumerate(places) if there.node == place.node]
    environment = share_of_cores(len(neighbours))
    if len(neighbours) == len(places):
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        environment |= dict.fromkeys(INTERFACE_VARIABLES, loopback) | {"HCCL_IF_IP": LOOPBACK}
    else:
        # gloo would go by the host's name, which often stands for loopback. The others find a network themselves.
        environment |= {name: os.environ[name] for name in INTERFACE_VARIABLES if name in os.environ}
        environment.setdefault("GLOO_SOCKET_IFNAME", place.interface or None)
    if place.device is None:
        return Seat(neighbours.index(rank) % devices if devices else 0, environment)
    if visible_devices is None:
        return Seat(0, environment)
    # Ray shows an actor its own device alone, but direct transfers between devices want the neighbours' in view.
    shown = sorted({str(places[other].device) for other in neighbours}, key=lambda device: (len(device), device))
    return Seat(shown.index(place.device), environment | {visible_devices: ",".join(shown)})


def share_of_cores(neighbours: int) -> dict[str, str | None]:
    """The environment of one of so many workers on a node. This process may itself be one of several."""
    own = os.environ.get("LOCAL_WORLD_SIZE", "")
    return {
        "LOCAL_WORLD_SIZE": str(neighbours * max(int(own) if own.isdecimal() else 1, 1)),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS"),  # or Ray would set it to 1
    }


def apply(environment: Mapping[str, str | None]) -> None:
    """Call it before torch is imported, which reads the environment once."""
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
