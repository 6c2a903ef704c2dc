"""An HTTP client that can be slow on purpose, and can leave at any stage."""

import asyncio
import json
import random
import socket
import struct
from collections.abc import Callable

import h11

from benchmarks.soak.evidence import Request

SLOW = ("slow writer", "slow reader")
LEAVING = (
    "leaves in the headers",
    "leaves in the body",
    "leaves at once",
    "leaves while waiting",
    "leaves at the first byte",
    "leaves in mid-stream",
    "leaves unread",
)
SMALL_WINDOW = 4096
SMALL_SEGMENT = 536  # with loopback's own, the kernel would buffer megabytes, and the server never have to wait


class ClientLeft(Exception):
    """The client has left, as it meant to."""


class Connection:
    """To a port on loopback. It is kept alive between exchanges for as long as both sides allow."""

    def __init__(self, port: int, rng: random.Random | None = None) -> None:
        self._port = port
        self._random = rng or random.Random(0)
        self._socket: socket.socket | None = None
        self._http = h11.Connection(h11.CLIENT)

    async def exchange(
        self, request: Request, behaviour: str = "", on_data: Callable[[int, bytes], None] | None = None
    ) -> tuple[int, bytes]:
        """The status and the body. A client that means to leave still gets an answer that is over too soon.

        `on_data` takes the status and each piece of the body as it arrives, and the body is then not kept.
        """
        reusable = False
        try:
            await self._connect(small_window=behaviour in ("slow reader", "leaves unread"))
            await self._send(request, behaviour)
            status, data = await self._receive(behaviour, on_data)
            # After a refusal, the server may be about to close over a body that it did not read.
            reusable = status == 200 and not behaviour and self._http.our_state is self._http.their_state is h11.DONE
            return status, data
        except ClientLeft:
            if self._socket and self._random.random() < 0.5:  # a reset in place of an orderly close
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise
        finally:
            if not reusable:
                self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    async def _connect(self, small_window: bool) -> None:
        if self._socket and not small_window:
            self._http.start_next_cycle()
            return
        self.close()
        self._socket, self._http = socket.socket(), h11.Connection(h11.CLIENT)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if small_window:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_WINDOW)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SMALL_SEGMENT)
        await asyncio.get_running_loop().sock_connect(self._socket, ("127.0.0.1", self._port))

    async def _send(self, request: Request, behaviour: str) -> None:
        payload = json.dumps(request.body).encode() if isinstance(request.body, dict) else request.body or b""
        framing = ("transfer-encoding", "chunked") if request.chunked else ("content-length", str(len(payload)))
        method, headers = "GET" if request.body is None else "POST", [("host", "127.0.0.1"), framing]
        head = self._http.send(h11.Request(method=method, target=request.path, headers=headers))
        data = head + self._http.send(h11.Data(payload)) + self._http.send(h11.EndOfMessage())
        match behaviour:
            case "leaves in the headers":
                await self._write(data[: self._random.randrange(len(head))])
                raise ClientLeft
            case "leaves in the body":
                await self._write(data[: self._random.randrange(len(head), len(data))])
                await self._pause(0.05)
                raise ClientLeft
            case "slow writer":
                step = len(data) // 5 + 1
                for start in range(0, len(data), step):
                    await self._write(data[start : start + step])
                    await self._pause(0.1)
            case _:
                await self._write(data)

    async def _receive(self, behaviour: str, on_data: Callable[[int, bytes], None] | None) -> tuple[int, bytes]:
        assert self._socket
        pauses = {"leaves at once": 0, "leaves while waiting": 0.2, "leaves unread": 2}
        if behaviour in pauses:
            await self._pause(pauses[behaviour])
            raise ClientLeft
        status, data, reads = 0, bytearray(), 0
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
                if behaviour == "leaves at the first byte" and status == 200:
                    raise ClientLeft
            elif isinstance(event, h11.Data) and on_data:
                on_data(status, event.data)
            elif isinstance(event, h11.Data):
                data += event.data
            else:
                if behaviour == "leaves in mid-stream" and data and status == 200 and self._random.random() < 0.3:
                    raise ClientLeft
                if behaviour == "slow reader" and (reads := reads + 1) < 10:
                    await self._pause(0.4)
                await asyncio.sleep(0)  # `sock_recv` gives other clients no turn for as long as data keeps coming
                self._http.receive_data(await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16))
        return status, bytes(data)

    async def _write(self, data: bytes) -> None:
        assert self._socket
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def _pause(self, longest: float) -> None:
        await asyncio.sleep(self._random.uniform(0, longest))
