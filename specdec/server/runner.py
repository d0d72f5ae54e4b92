"""The server's life: listening, draining, and ending when the engine fails."""

import asyncio
import logging
import socket

import uvicorn

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.frontend.frontend import Frontend
from specdec.server.app import create_app
from specdec.server.options import ServerOptions
from specdec.server.service import Service

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 1  # for errors to reach clients before their connections close
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so that they are the ones to close


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free port."""
    address = checks.text("--host", host), checks.integer("--port", port, 0, 65535)
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: the name cannot be encoded
        raise SpecdecError(
            f"Cannot listen on {host!r:.80}, port {port}: {error}. Try another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio leaves it off for a socket made this way
    return listener


class Server(uvicorn.Server):
    """`run([listener])` serves until `stop`, a signal or a failure of the engine."""

    def __init__(self, frontend: Frontend, options: ServerOptions) -> None:
        self.service = Service(frontend, options)
        config = uvicorn.Config(
            create_app(self.service),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.drain_seconds + LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    def stop(self) -> None:
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self.service.stepper.on_failure = self._on_failure
        await super().startup(sockets)
        for listener in sockets or ():
            log.info("Serving %s at %s/v1", self.service.options.model_name, url(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self.service.options.drain_seconds
        if not self.service.failure:
            log.info("Stopping. Running requests have %d seconds to finish.", seconds)
        self._loop.call_later(seconds, self.service.halt)
        await super().shutdown(sockets)
        self.service.stepper.on_failure = lambda error: None

    def _on_failure(self, error: BaseException) -> None:
        """`LLM` would carry on, but a device that has failed once is not to be trusted with more requests."""
        if not self.service.failure:
            self.service.failure = error
            log.error("The engine failed, so the server is exiting.", exc_info=error)
            self._loop.call_soon_threadsafe(self._wind_up)

    def _wind_up(self) -> None:
        self.service.halt()
        self.config.timeout_graceful_shutdown = LAST_WORDS_SECONDS
        self._loop.call_later(LAST_WORDS_SECONDS, self.stop)


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
