"""A replica on Ray. An actor holds its devices and runs the usual engine process, and Ray carries the messages.

`main` runs in a child of the client, which takes it for the engine's process. When that child is killed, Ray ends its
actor and frees the devices. So a restarted replica may go to any node that has room.
"""

import signal
import threading
from contextlib import suppress
from typing import Any

from crosswind.child_process import ChildProcess
from crosswind.distributed.ray_cluster import ReplicaActors, connect, wait_until_started
from crosswind.errors import DeviceError, one_line
from crosswind.llm.channel import Channel
from crosswind.llm.commands import EngineExit
from crosswind.llm.engine_plan import EnginePlan
from crosswind.log import configure_logging, logger

POLL_MS = 200


class EngineActor:
    """One thread writes, and another reads."""

    def __init__(self, actors: ReplicaActors, encoded_plan: bytes, log_level: int) -> None:
        actors.enter()
        self._channel = Channel()
        folder = self._channel.folder
        self._process = ChildProcess("crosswind.llm.engine_main", encoded_plan, folder, log_level, folder=folder)

    def write(self, messages: list[list[bytes]]) -> None:
        self._channel.send_encoded(messages)

    def read(self) -> list[list[bytes]] | str:
        """The engine's next messages, or else why its process has exited."""
        while True:
            reason = self._process.exit_reason()
            if messages := self._channel.receive_encoded(POLL_MS):
                return messages
            if reason:
                return reason


def main(encoded_plan: bytes, folder: str, log_level: int) -> None:
    logger.setLevel(log_level)
    configure_logging()
    channel, plan = Channel(folder), EnginePlan.decode(encoded_plan)
    actors = plan.actor
    assert actors
    peers = 0 if plan.is_restart else actors.total - 1  # a cluster that has lost nodes may still have room for this one
    try:
        with connect(cpus=actors.ranks), actors.reserve(1, peers) as (options,):
            import ray

            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as in every child. Ray has installed its own handler.
            actor_class = ray.remote(EngineActor).options(max_concurrency=2, **options)
            actor = actor_class.remote(actors, encoded_plan, log_level)
            channel.send(EngineExit(f"The engine process {_relay(channel, actor)}"))
    except Exception as error:
        channel.send(EngineExit.after(error, DeviceError, OSError))
    threading.Event().wait()  # the client kills this process once it has read the reason


def _relay(channel: Channel, actor: Any) -> str:
    """Returns why the engine has ended, in words that follow its name in a sentence."""
    import ray

    def forward_commands() -> None:
        with suppress(ray.exceptions.RayError):  # the reader reports it
            while True:
                ray.get(actor.write.remote(channel.receive_encoded(None)))

    try:
        wait_until_started([actor])
        threading.Thread(target=forward_commands, name="crosswind-ray", daemon=True).start()
        while isinstance(messages := ray.get(actor.read.remote()), list):
            channel.send_encoded(messages)
    except ray.exceptions.RayError as error:
        return f"has lost its Ray actor: {one_line(error)}"
    return messages
