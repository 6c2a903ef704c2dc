"""A minimal HTTP client. A load generator must spend less time on each chunk than the server does."""

import asyncio
import ssl
from collections.abc import Callable
from urllib.parse import urlsplit

import h11


class Endpoint:
    """A server's root. As with OpenAI's base URLs, it may be given with `/v1`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"--url must be like http://127.0.0.1:8000, not {url!r}.")
        self._host = parts.hostname
        self._ssl = ssl.create_default_context() if parts.scheme == "https" else None
        self._port = parts.port or (443 if self._ssl else 80)
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = [("host", parts.netloc), ("content-type", "application/json"), ("connection", "close")]
        if api_key:
            self._headers.append(("authorization", f"Bearer {api_key}"))

    async def post(self, path: str, body: bytes, on_data: Callable[[bytes], None]) -> None:
        """`on_data` gets the response as it arrives. A partial one, or any status but 200, raises `OSError`."""
        loop, connection = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
        headers = [*self._headers, ("content-length", str(len(body)))]
        events = (h11.Request(method="POST", target=self._root + path, headers=headers), h11.Data(body))
        request = b"".join(connection.send(event) or b"" for event in (*events, h11.EndOfMessage()))
        response = _ResponseProtocol(connection, on_data)
        transport, _ = await loop.create_connection(lambda: response, self._host, self._port, ssl=self._ssl)
        try:
            transport.write(request)
            await response.done
        finally:
            transport.abort()


class _ResponseProtocol(asyncio.Protocol):
    """Parses in the event loop's callback, because a stream reader would wake a task for every chunk."""

    def __init__(self, connection: h11.Connection, on_data: Callable[[bytes], None]) -> None:
        self.done = asyncio.get_running_loop().create_future()
        self._connection = connection
        self._on_data = on_data
        self._status = 0
        self._error_body = b""

    def data_received(self, data: bytes) -> None:
        if self.done.done():
            return
        try:
            self._connection.receive_data(data)
            self._read_events()
        except (h11.ProtocolError, OSError, ValueError) as error:
            self.done.set_exception(OSError(str(error)))

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")

    def _read_events(self) -> None:
        while (event := self._connection.next_event()) is not h11.NEED_DATA:
            if type(event) is h11.Data:
                if self._status == 200:
                    self._on_data(bytes(event.data))
                else:
                    self._error_body += event.data
            elif type(event) is h11.Response:
                self._status = event.status_code
            elif type(event) is not h11.InformationalResponse:
                if self._status != 200:
                    raise OSError(f"status {self._status}: {self._error_body.decode(errors='replace'):.500}")
                self.done.set_result(None)
                return
