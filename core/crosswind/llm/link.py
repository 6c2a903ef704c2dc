"""What an engine process and its owner say to each other: MessagePack, over two ZeroMQ sockets in a private folder."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import zmq

from crosswind.engine.messages import EngineInfo, EngineStats, NewRequest, Progress
from crosswind.sampling_params import SamplingParams

T = TypeVar("T")


class Orders(msgspec.Struct):
    """What the process reads from its standard input when it starts."""

    config: dict[str, Any]
    allow_fallback: bool
    folder: str
    parent: int
    log_level: int


class Add(msgspec.Struct, tag=True):
    """New requests. What they share may be large, and they may be thousands, so each shared value is sent once."""

    prompts: list[list[int]]
    params: list[SamplingParams]
    stop_token_ids: list[tuple[int, ...]]
    salts: list[str | None]
    requests: list[tuple[int, int, int, int, int | None, tuple[int, int, int, int]]]
    """Id, seed, max_tokens, priority, sibling group, and a place in each of the lists above."""

    @classmethod
    def pack(cls, requests: Sequence[NewRequest]) -> "Add":
        prompts, at_prompt = _distinct([new.prompt_token_ids for new in requests])
        params, at_params = _distinct([new.params for new in requests])
        stops, at_stops = _distinct([new.stop_token_ids for new in requests])
        salts, at_salt = _distinct([new.cache_salt for new in requests])
        rows = [
            (new.request_id, new.seed, new.max_tokens, new.priority, new.sibling_group, places)
            for new, places in zip(requests, zip(at_prompt, at_params, at_stops, at_salt, strict=True), strict=True)
        ]
        return cls(prompts, params, stops, salts, rows)

    def unpack(self) -> Iterator[NewRequest]:
        for request_id, seed, max_tokens, priority, group, (prompt, params, stops, salt) in self.requests:
            yield NewRequest(
                request_id=request_id,
                prompt_token_ids=self.prompts[prompt],
                params=self.params[params],
                seed=seed,
                max_tokens=max_tokens,
                stop_token_ids=self.stop_token_ids[stops],
                priority=priority,
                cache_salt=self.salts[salt],
                sibling_group=group,
            )


class Abort(msgspec.Struct, tag=True):
    request_ids: list[int]


class ResetPrefixCache(msgspec.Struct, tag=True):
    pass


Command = Add | Abort | ResetPrefixCache


class Ready(msgspec.Struct, tag=True):
    info: EngineInfo


class Report(msgspec.Struct, tag=True):
    """Sent after every step, and after commands that left nothing to run."""

    progress: Progress
    stats: EngineStats
    time: float
    obeyed: int
    """Commands so far. With `busy`, it tells the owner whether another report is due."""
    busy: bool


class Stopped(msgspec.Struct, tag=True):
    """The engine's last word: why it could not start, or cannot go on."""

    kind: str
    """The name of the exception to raise."""
    reason: str


Event = Ready | Report | Stopped


def open_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    """Its queue has no limit, so that neither side ever waits for the other."""
    socket = context.socket(kind)
    socket.set_hwm(0)
    return socket


def receive(socket: zmq.Socket[bytes]) -> bytes | None:
    """The next message, if one has arrived."""
    try:
        return socket.recv(zmq.NOBLOCK)
    except zmq.Again:
        return None


def addresses(folder: str) -> tuple[str, str]:
    """For commands, and for events."""
    return f"ipc://{folder}/commands", f"ipc://{folder}/events"


def _distinct(values: list[T]) -> tuple[list[T], list[int]]:
    """The objects, once each, and every value's place among them."""
    objects = {id(value): value for value in values}
    places = {key: place for place, key in enumerate(objects)}
    return list(objects.values()), [places[id(value)] for value in values]
