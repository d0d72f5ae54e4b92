"""Noticing a lost rank, even while this one idles or waits for a device that will never finish."""

import threading
from collections.abc import Callable
from typing import Any

import torch

_BEAT_SECONDS = 0.25


class Watch:
    """A thread on which every rank trades a byte with every other, over a group that is used for nothing else.

    After a loss it closes the group, and that is how the others hear of this rank's own failure.
    """

    def __init__(self, missing: Callable[[], str | None], on_loss: Callable[[], None]) -> None:
        self.loss: str | None = None  # the first sign of one
        self._missing, self._on_loss = missing, on_loss
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="specdec-watch", daemon=True)
        self._group: Any = None

    def start(self, group: Any) -> None:
        self._group = group
        self._thread.start()

    def report(self, sign: str) -> None:
        if not self._wake.is_set():
            self.loss = sign
            self._wake.set()

    def stop(self) -> None:
        """From now on ranks are expected to go, and reports are ignored."""
        self._wake.set()

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
            self._group = None

    def _run(self) -> None:
        try:
            self._beat()
        except RuntimeError as error:
            self.report(str(error))
        if self.loss:
            self._on_loss()
            self._group = None

    def _beat(self) -> None:
        heard, said = (torch.zeros(self._group.size(), dtype=torch.uint8) for _ in range(2))
        work = None
        while not self._wake.wait(_BEAT_SECONDS):
            if sign := self._missing():
                self.report(sign)
            elif work is None or (work.is_completed() and work.wait()):
                work = self._group.alltoall_base(heard, said, [], [])
