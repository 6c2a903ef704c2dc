"""What an engine process and its owner say to each other: MessagePack, over two ZeroMQ sockets in a private folder."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import zmq

from crosswind.backend.adapter import Adapter
from crosswind.engine.messages import BeamSearchConfig, EngineInfo, EngineOutputs, EngineStats, NewRequest
from crosswind.sampling_params import SamplingParams
from crosswind.text.grammar.constraint import Constraint

T = TypeVar("T")


class Orders(msgspec.Struct):
    """What the process reads from its standard input when it starts."""

    config: dict[str, Any]
    allow_fallback: bool
    folder: str
    parent: int
    log_level: int


class _Shared(msgspec.Struct):
    """The distinct values of some of `NewRequest`'s fields."""

    prompt_token_ids: list[list[int]]
    params: list[SamplingParams]
    stop_token_ids: list[tuple[int, ...]]
    cache_salt: list[str | None]
    adapter: list[Adapter | None]
    constraint: list[Constraint | None]
    beams: list[BeamSearchConfig | None]


SHARED = _Shared.__struct_fields__
OWN = tuple(field.name for field in dataclasses.fields(NewRequest) if field.name not in SHARED)


class Add(msgspec.Struct, tag=True):
    """New requests. What they share may be large, and they may be thousands, so each shared value is sent once."""

    shared: _Shared
    places: list[list[int]]
    """For each shared field, each request's place among its values."""
    own: list[list[int | None]]
    """For each other field, each request's value."""

    @classmethod
    def pack(cls, requests: Sequence[NewRequest]) -> "Add":
        values, places = zip(*(_distinct([getattr(new, name) for new in requests]) for name in SHARED), strict=True)
        return cls(_Shared(*values), list(places), [[getattr(new, name) for new in requests] for name in OWN])

    def unpack(self) -> Iterator[NewRequest]:
        shared = zip(msgspec.structs.astuple(self.shared), self.places, strict=True)
        columns: list[list[Any]] = [*([values[place] for place in places] for values, places in shared), *self.own]
        for row in zip(*columns, strict=True):
            yield NewRequest(**dict(zip((*SHARED, *OWN), row, strict=True)))


class UseVocabulary(msgspec.Struct, tag=True):
    """Comes before the first request with a constraint, since the engine's process has no tokenizer."""

    table: list[bytes]
    """Empty for as long as no request has a grammar."""
    eos_ids: list[int]


class Abort(msgspec.Struct, tag=True):
    request_ids: list[int]


class ResetPrefixCache(msgspec.Struct, tag=True):
    pass


Command = Add | UseVocabulary | Abort | ResetPrefixCache


class Ready(msgspec.Struct, tag=True):
    info: EngineInfo


class StepReport(msgspec.Struct, tag=True):
    """Sent after every step, and after commands that left nothing to run."""

    progress: EngineOutputs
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


Event = Ready | StepReport | Stopped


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
