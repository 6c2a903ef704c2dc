"""Runs uvicorn for as long as the engine lives, and lets open requests finish before it stops."""

import gc
import socket
import time
from types import FrameType

import uvicorn

from crosswind.entrypoints.openai.app import build_app
from crosswind.entrypoints.openai.listener import listen
from crosswind.entrypoints.openai.service import Service
from crosswind.errors import EngineError
from crosswind.log import logger

BACKLOG = 8192
KEEP_ALIVE_SECONDS = 75  # longer than clients and balancers keep a connection, or one may be closed as it is reused
LAST_WRITES_SECONDS = 2


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        settings = service.settings
        config = uvicorn.Config(
            build_app(service),
            loop="asyncio",  # uvloop accepts one connection a turn, and a turn may write to hundreds of streams
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_WRITES_SECONDS,
            log_level=settings.uvicorn_log_level,
            access_log=not settings.disable_uvicorn_access_log,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_certfile=settings.ssl_certfile,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=settings.ssl_cert_reqs,
        )
        super().__init__(config)
        self._service = service
        self._deadline: float | None = None
        self._failure: str | None = None

    def run_on(self, listener: socket.socket) -> None:
        """Returns after a signal. Raises `EngineError` if the engine ended first."""
        self.run([listener])
        if self._failure:
            raise EngineError(self._failure)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        self._service.client.attach()
        gc.freeze()  # or a full collection would walk all of transformers while the streams wait
        url = listen(sockets[0], self._service.settings)
        await super().startup(sockets)
        logger.info("Serving %s at %s", self._service.settings.served_model_name[0], url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would close the port at once. It stays open, to answer 503. A second signal ends the wait."""
        self._deadline = time.monotonic() + (0 if self._service.draining else self._service.settings.shutdown_timeout)
        self._service.draining = True

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls it ten times a second, and stops when it returns True."""
        service = self._service
        if not service.settings.disable_log_stats:
            service.metrics.log_if_due()
        self._failure = service.client.ended
        if self._deadline and (not service.open_requests or time.monotonic() >= self._deadline):
            service.client.close("The server has shut down before this request could finish.")
        return await super().on_tick(counter) or service.client.ended is not None
