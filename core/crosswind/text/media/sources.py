"""Reads the file behind an image's URL. A client chooses the URL, so only what the options allow is read."""

import base64
import io
import os
import re
import socket
import time
from collections.abc import Sequence
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib import request
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from crosswind.text.cancellation import raise_if_cancelled

MAX_FILE_BYTES = 64 << 20
FETCH_SECONDS = 10.0
"""For one image, with all its redirects."""
MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
PLAIN_HOST = re.compile(r"([a-z0-9._-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")
"""With a user's name or an escape in it, two parsers may find different hosts in one URL."""
URL_PIECE = re.compile(r".{1,32768}[^%]{0,2}", re.DOTALL)
"""It never ends within an escape. Unescaping a whole URL at once takes some hundred bytes for each escape."""
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")  # clients use both alphabets of base64
NOT_DIGITS = re.sub(rb"[\w+/-]", b"", bytes(range(256)))  # of base64: line breaks, and padding, which may be missing
TOO_LARGE = f"is larger than {MAX_FILE_BYTES >> 20} MiB. Send a smaller file."


class UrlReader:
    """Thread-safe. The message of a `ValueError` has no subject: the caller says which image it is."""

    def __init__(self, allowed_domains: Sequence[str] | None, allowed_path: str | None) -> None:
        self._domains = {domain.lower() for domain in allowed_domains or ()}
        self._folder = Path(allowed_path).expanduser().resolve() if allowed_path else None
        if self._folder and not self._folder.is_dir():
            raise ValueError(f"allowed_local_media_path must be a folder, but there is none at {allowed_path}.")
        if bad := [domain for domain in self._domains if domain != "*" and not PLAIN_HOST.fullmatch(domain)]:
            raise ValueError(f"allowed_media_domains takes host names, such as example.com, and not {bad[0]!r}.")

    def read(self, url: str) -> bytes:
        match url[:8].lower().partition(":")[0]:
            case "data":
                return _read_data_url(url)
            case "file":
                return read_file(self._allowed_file(url))
            case "http" | "https":
                return self._fetch(url)
        raise ValueError(f"has the URL {url!r:.80}, which must begin with data:, https:, http: or file:.")

    def _allowed_file(self, url: str) -> Path:
        """The refusal is the same whether or not the file exists."""
        flag = "allowed_local_media_path (--allowed-local-media-path)"
        if self._folder is None:
            raise ValueError(f"is a local file, and {flag} is not set. Set it, or send a data: URL.")
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()  # follows links, which may lead out of the folder
            if parts.netloc in ("", "localhost") and path.is_relative_to(self._folder):
                return path
        except (OSError, RuntimeError, ValueError):  # a loop of links, or a null character
            pass
        raise ValueError(f"is not under {flag}. Write its whole path, as in file:///data/a.png.")

    def _fetch(self, url: str) -> bytes:
        # This opener follows no redirect and knows no other scheme, so every URL passes through `_allowed_url`.
        opener = request.OpenerDirector()
        opener.addheaders = [("User-Agent", "Crosswind"), ("Accept", "image/*")]
        opener.add_handler(request.ProxyHandler())
        opener.add_handler(_DeadlineHandler(deadline := time.monotonic() + FETCH_SECONDS))
        try:
            for hop in range(MAX_REDIRECTS + 1):
                url = self._allowed_url(url, "is redirected to" if hop else "is on")
                with opener.open(url, timeout=_seconds_left(deadline)) as response:
                    if response.status not in REDIRECTS or "Location" not in response.headers:
                        return _read_body(response)
                    url = urljoin(url, response.headers["Location"])
        except (OSError, HTTPException, UnicodeError, OverflowError) as error:
            if isinstance(cause := getattr(error, "reason", error), TimeoutError):
                raise ValueError(f"did not arrive within {FETCH_SECONDS:g} s. Send it as a data: URL.") from None
            raise ValueError(f"could not be fetched: {cause!s:.200}.") from None
        raise ValueError(f"is redirected more than {MAX_REDIRECTS} times.")

    def _allowed_url(self, url: str, verb: str) -> str:
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not (host := PLAIN_HOST.fullmatch(parts.netloc.lower())):
            raise ValueError(f"{verb} {url!r:.80}, which is not an http or https URL with a plain host name.")
        if self._domains.isdisjoint((host[0], host[1], "*")):
            raise ValueError(
                f"{verb} the host {host[0]:.260}, which is not in allowed_media_domains (--allowed-media-domains). "
                "Add it there, or send a data: URL."
            )
        return quote(parts.geturl(), safe="%/:=&?~#+!$,;'@()*[]")


def read_file(given: os.PathLike[str]) -> bytes:
    path = Path(given)
    try:
        if not path.is_file():  # reading a pipe or a device might never end
            raise ValueError(f"cannot be read: there is no file {str(path)!r:.400}.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(TOO_LARGE)
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read: {str(path)!r:.400}: {error.strerror}.") from None


def _read_data_url(url: str) -> bytes:
    """The media type is ignored, because clients often name the wrong one."""
    start = url.find(",") + 1  # the rest is read in pieces, because a whole copy takes up to the body's size
    if len(url) - start > MAX_FILE_BYTES * 3 // 2:  # base64 takes four thirds, and may have line breaks
        raise ValueError(TOO_LARGE)
    if url[:start].lower().endswith(";base64,"):
        try:
            file, digits = io.BytesIO(), b""
            for piece in URL_PIECE.finditer(url, start):
                digits += unquote_to_bytes(piece[0]).translate(FROM_URL_SAFE, NOT_DIGITS)
                whole = len(digits) // 4 * 4
                file.write(base64.b64decode(digits[:whole]))
                digits = digits[whole:]
            file.write(base64.b64decode(digits + b"=="))
            return file.getvalue()
        except ValueError:
            pass
    raise ValueError("is not a valid data: URL. Write it as data:image/png;base64, and then the file in base64.")


def _read_body(response: HTTPResponse) -> bytes:
    if response.status != 200:
        raise ValueError(f"could not be fetched: its server answered with status {response.status}.")
    file = io.BytesIO()  # one large read would hold a chunked answer twice
    while file.tell() + (response.length or 0) <= MAX_FILE_BYTES:
        if not file.write(response.read(1 << 20)):
            return file.getvalue()
    raise ValueError(TOO_LARGE)


def _seconds_left(deadline: float) -> float:
    raise_if_cancelled()
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


class _DeadlineHandler(request.AbstractHTTPHandler):
    """A socket's own timeout starts again with each byte, so a slow server could hold a thread for hours."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline

    def http_open(self, asked: request.Request) -> HTTPResponse:
        return self.do_open(partial(self._connection, asked.type == "https"), self.do_request_(asked))

    https_open = http_open

    def _connection(self, is_secure: bool, host: str, **options: Any) -> HTTPConnection:
        connection: Any = (HTTPSConnection if is_secure else HTTPConnection)(host, **options)
        connection.response_class = self._response
        return connection

    def _response(self, connection: socket.socket, *arguments: Any, **options: Any) -> HTTPResponse:
        response = HTTPResponse(connection, *arguments, **options)
        response.fp = io.BufferedReader(_DeadlineReader(connection, response.fp.detach(), self._deadline))
        return response


class _DeadlineReader(io.RawIOBase):
    def __init__(self, connection: socket.socket, file: io.RawIOBase, deadline: float) -> None:
        self._connection, self._file, self._deadline = connection, file, deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._connection.settimeout(_seconds_left(self._deadline))
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()
