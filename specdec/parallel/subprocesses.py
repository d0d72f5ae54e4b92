"""The ranks that rank 0 starts on its own machine, as it sees them and as they see it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from torch import distributed

from specdec.config import EngineConfig
from specdec.errors import SpecdecError
from specdec.parallel.launcher import Launcher, RankInfo

_STORE, _CONFIG = "store", "config.json"
_ORDERLY_SECONDS, _DYING_SECONDS = 20, 1


class Subprocesses(Launcher):
    """They meet in a private folder, not at a port. Each is a fresh interpreter that never runs the user's script."""

    disposable = False

    def __init__(self, config: EngineConfig) -> None:
        size = config.tensor_parallel_size
        self.info, self._config = RankInfo(0, size, 0, size), config
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._folder: Path | None = None

    def open(self) -> None:
        from torch.distributed.elastic.multiprocessing.subprocess_handler import get_subprocess_handler

        try:
            self._folder = Path(tempfile.mkdtemp(prefix="specdec-"))
            (self._folder / _CONFIG).write_text(json.dumps(asdict(self._config), default=list))
        except OSError as error:
            raise SpecdecError(
                f"The ranks meet in a temporary folder, which cannot be written ({error.strerror}). "
                "Make room, or set TMPDIR."
            ) from error
        self.store = _store(self._folder)
        environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for rank in range(1, self.info.size):
            arguments = ("-P", "-m", "specdec.parallel", self._folder, rank, os.getpid())
            # In a session of its own, so that the terminal's Ctrl-C reaches rank 0 alone.
            self._processes[rank] = get_subprocess_handler(sys.executable, arguments, environment, "", "", rank).proc

    def missing(self) -> str | None:
        ended = [(code, rank) for rank, process in self._processes.items() if (code := process.poll()) is not None]
        if not ended:
            return None
        code, rank = min(ended)  # one that a signal ended is the cause, and the others followed
        return f"rank {rank} " + (f"was ended by {_signal_name(-code)}" if code < 0 else f"exited with status {code}")

    def end(self, orderly: bool) -> str | None:
        deadline = time.monotonic() + (_ORDERLY_SECONDS if orderly else _DYING_SECONDS)
        try:
            for process in self._processes.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
            return self.missing()
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class Subprocess(Launcher):
    def __init__(self, folder: Path, rank: int, leader: int) -> None:
        """`leader` is rank 0's process id."""
        self._folder, self._leader = folder, leader
        self.config = EngineConfig.parse("config", json.loads((folder / _CONFIG).read_text()))
        size = self.config.tensor_parallel_size
        self.info = RankInfo(rank, size, rank, size)

    def open(self) -> None:
        self.store = _store(self._folder)

    def missing(self) -> str | None:
        return None if os.getppid() == self._leader else "rank 0 has ended"

    def end(self, orderly: bool) -> str | None:
        if not orderly and not self.missing():
            time.sleep(_DYING_SECONDS)  # A process's connections close before its children are orphaned.
        return self.missing()

    def close(self) -> None:
        if self.missing():
            shutil.rmtree(self._folder, ignore_errors=True)


def _store(folder: Path) -> distributed.Store:
    return distributed.FileStore(str(folder / _STORE), -1)


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
