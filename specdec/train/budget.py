"""The time that a run may take, over all of its attempts."""

import time
from collections.abc import Callable

from specdec.train.folder import Run


class Budget:
    def __init__(self, run: Run, total: float, started: float, advance: Callable[[float], None]) -> None:
        """This attempt `started` at that reading of `time.monotonic`. `advance` is told of the seconds that pass."""
        self.total, self._run, self._last, self._advance = total, run, started, advance
        advance(run.seconds)

    def spent(self) -> float:
        """Seconds so far. Asking also brings the run's own figure up to date."""
        now = time.monotonic()
        self._run.seconds += now - self._last
        self._advance(now - self._last)
        self._last = now
        return self._run.seconds

    def __str__(self) -> str:
        return f"[{self._run.seconds / 60:.1f} of {self.total / 60:g} min]"
