"""The server's log, where a fault that keeps recurring takes one entry a minute."""

import logging
import math
from collections import Counter

log = logging.getLogger("specdec.server")

REPEAT_SECONDS = 60


class _RateLimit(logging.Filter):
    """Two warnings or errors are alike if one line of code logs them, for the same type of exception."""

    def __init__(self) -> None:
        super().__init__()
        self._last_shown: dict[object, float] = {}
        self._left_out: Counter[object] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        kind = record.pathname, record.lineno, record.exc_info and record.exc_info[0]
        if 0 <= record.created - self._last_shown.get(kind, -math.inf) < REPEAT_SECONDS:
            self._left_out[kind] += 1
            return False
        self._last_shown[kind] = record.created
        if count := self._left_out.pop(kind, 0):
            record.msg, record.args = f"{record.getMessage().rstrip()} ({count} more like it were left out.)", ()
        return True


def limit_repeats() -> None:
    """Covers the libraries too, which log each malformed request and each failure to accept a connection."""
    for logger in (log, logging.getLogger("uvicorn.error"), logging.getLogger("asyncio")):
        logger.filters = [each for each in logger.filters if not isinstance(each, _RateLimit)] + [_RateLimit()]
