"""Carries messages between an engine process and its client, over two ZeroMQ sockets in a private folder."""

import dataclasses
import io
import operator
import os
import pickle
import tempfile
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from crosswind.engine.messages import NewRequest
from crosswind.llm.commands import StepReport
from crosswind.sampling_params import SamplingParams

MAX_TEMP_PATH_BYTES = 70  # a Unix socket's whole path has room for about 100 bytes
LARGE_ARRAY_BYTES = 1 << 16

_encode_report, _decode_report = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(StepReport).decode
_request_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(NewRequest)))


class Channel:
    """The queues have no limit, so neither side ever waits for the other.

    Step reports hold thousands of tokens, and travel as MessagePack for speed. All else is pickled, which sends a value
    only once however many requests share it. A large array follows in a frame of its own, and is not copied, so
    its sender must not change it afterwards. Copying a prompt's images would pause every stream.
    """

    def __init__(self, folder: str | None = None) -> None:
        """The client's end makes the folder, and the engine's end is given it."""
        is_engine, too_long = folder is not None, len(os.fsencode(tempfile.gettempdir())) > MAX_TEMP_PATH_BYTES
        self.folder = folder or tempfile.mkdtemp(prefix="crosswind-", dir="/tmp" if too_long else None)  # mode 0700
        self._context = zmq.Context()
        self.incoming, self.outgoing = self._context.socket(zmq.PULL), self._context.socket(zmq.PUSH)
        commands, results = (self.incoming, self.outgoing) if is_engine else (self.outgoing, self.incoming)
        for socket, name in ((commands, "commands"), (results, "results")):
            socket.set_hwm(0)
            (socket.connect if is_engine else socket.bind)(f"ipc://{self.folder}/{name}")

    def send(self, message: object) -> None:
        data, arrays = (_encode_report(message), []) if isinstance(message, StepReport) else _pickle(message)
        with suppress(zmq.Again):  # the engine's process is gone, which the client's health check will report
            self.outgoing.send(data, zmq.NOBLOCK | zmq.SNDMORE if arrays else zmq.NOBLOCK)
            if arrays:
                self.outgoing.send_multipart(arrays, zmq.NOBLOCK, copy=False)

    def receive(self) -> Any:
        """The next message, or None if none has arrived."""
        try:
            data = self.incoming.recv(zmq.NOBLOCK)
        except zmq.Again:
            return None
        if not data.startswith(pickle.PROTO):
            return _decode_report(data)
        frames = self.incoming.recv_multipart(copy=False) if self.incoming.getsockopt(zmq.RCVMORE) else []
        return pickle.loads(data, buffers=[frame.buffer for frame in frames])

    def send_encoded(self, messages: list[list[bytes]]) -> None:
        """For a relay. Unlike `send`, it waits until the other end has connected."""
        for frames in messages:
            self.outgoing.send_multipart(frames)

    def receive_encoded(self, timeout_ms: int | None) -> list[list[bytes]]:
        """For a relay: all the messages that have arrived, after waiting this long for the first."""
        messages: list[list[bytes]] = []
        while self.incoming.poll(0 if messages else timeout_ms):
            messages.append(self.incoming.recv_multipart())
        return messages

    def close(self, linger_ms: int = 0) -> None:
        self._context.destroy(linger_ms)


def _pickle(message: object) -> tuple[bytes, list[memoryview]]:
    arrays: list[memoryview] = []

    def stays_in_pickle(array: pickle.PickleBuffer) -> bool:
        if is_large := array.raw().nbytes >= LARGE_ARRAY_BYTES:
            arrays.append(array.raw())
        return not is_large

    _Pickler(buffer := io.BytesIO(), protocol=5, buffer_callback=stays_in_pickle).dump(message)
    return buffer.getvalue(), arrays


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is NewRequest:  # thousands may come at once, and a tuple is far quicker than the default dict
            return NewRequest, _request_fields(value)
        # A user's subclass is sent as its base class, since the engine's process cannot import the user's script.
        if isinstance(value, str):
            return str, (str.__str__(value),)
        if isinstance(value, SamplingParams) and type(value) is not SamplingParams:
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(SamplingParams)}
            return SamplingParams, (), fields
        return NotImplemented
