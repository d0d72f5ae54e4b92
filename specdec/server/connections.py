"""What uvicorn leaves unbounded: the number of connections, and how long a client may keep one waiting."""

import asyncio
import resource
from collections import OrderedDict
from typing import Any

import psutil
from prometheus_client import Counter
from uvicorn.protocols.http.h11_impl import H11Protocol

from specdec.errors import SpecdecError
from specdec.server.log import log

HEADERS_SECONDS = 20  # from connecting, or from the first byte of a later request
UNREAD_SECONDS = 60
SPARE_CONNECTIONS = 4096  # beyond one for each sample that the server can hold

# asyncio accepts this many in one turn of its loop, and it takes four turns to close those that they displace.
ACCEPT_BATCH = 16
_SPARE_DESCRIPTORS = 4 * ACCEPT_BATCH + 64  # the 64 are for files, such as kernels that are compiled late
_FEWEST_CONNECTIONS = 8


def connection_limit(samples: int) -> int:
    """Raises the process's soft limit on descriptors as far as is needed and allowed."""
    wanted, others = samples + SPARE_CONNECTIONS, psutil.Process().num_fds() + _SPARE_DESCRIPTORS
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (wanted + others if each == resource.RLIM_INFINITY else each for each in limits)
    descriptors = min(wanted + others, hard)
    if descriptors < others + _FEWEST_CONNECTIONS:
        raise SpecdecError(
            f"The server needs at least {others + _FEWEST_CONNECTIONS} file descriptors, and may open only {hard}. "
            "Raise the limit, as with: ulimit -n 8192"
        )
    if descriptors > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, limits[1]))
    return descriptors - others


class Connections:
    """The open connections. Past the limit, a new one takes the place of the one that has been silent longest."""

    def __init__(self, limit: int, dropped: Counter) -> None:
        self.limit, self._dropped = limit, dropped
        self._open: OrderedDict[Connection, None] = OrderedDict()  # from the least recently active

    def add(self, connection: "Connection") -> None:
        self._open[connection] = None
        if len(self._open) > self.limit:
            silent = next(each for each in self._open if not each.has_request)  # at worst, the new one
            self.drop(silent, "limit", f"the server has its limit of {self.limit} open, and it was silent longest")

    def mark_active(self, connection: "Connection") -> None:
        if connection in self._open:
            self._open.move_to_end(connection)

    def discard(self, connection: "Connection") -> None:
        self._open.pop(connection, None)

    def drop(self, connection: "Connection", reason: str, cause: str) -> None:
        if connection in self._open:
            del self._open[connection]
            connection.transport.abort()  # `close` would wait for the client to read what is left
            self._dropped.labels(reason).inc()
            log.warning("Dropped a connection: %s.", cause)

    def drop_all(self) -> None:
        for connection in list(self._open):
            self.drop(connection, "shutdown", "the server is stopping, and its client had not finished")


class Connection(H11Protocol):
    """Times out headers that do not come and output that is not read. The routes time out a body."""

    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self._all = connections
        self._timers: dict[str, asyncio.TimerHandle] = {}

    @property
    def has_request(self) -> bool:
        """Whether a whole request has come, and its answer has yet to end."""
        return self._has_headers and not self.cycle.more_body

    @property
    def _has_headers(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that even one unsent byte calls `pause_writing`
        self._time_headers()
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.discard(self)
        for reason in list(self._timers):
            self._stop_timer(reason)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._all.mark_active(self)
        self._time_headers()

    def on_response_complete(self) -> None:
        self._all.mark_active(self)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer("unread", UNREAD_SECONDS, "its client left the answer unread")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("unread")

    def _time_headers(self) -> None:
        if self._has_headers:
            self._stop_timer("silent")
        else:
            self._start_timer("silent", HEADERS_SECONDS, "its client sent no complete request")

    def _start_timer(self, reason: str, seconds: float, cause: str) -> None:
        if reason not in self._timers:  # so headers that trickle in gain no time
            cause = f"{cause} for {seconds} seconds"
            self._timers[reason] = self.loop.call_later(seconds, self._all.drop, self, reason, cause)

    def _stop_timer(self, reason: str) -> None:
        if timer := self._timers.pop(reason, None):
            timer.cancel()
