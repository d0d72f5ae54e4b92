"""What loading and stepping ask of the processes that run a model."""

from collections.abc import Callable

import psutil

import hal
from specdec.engine.scheduler import Schedule
from specdec.models.sharding import Group
from specdec.worker.runner import Launch, Runner
from specdec.worker.settings import Settings


class Team:
    """This one is a single process. `Ranks` is the other kind."""

    group = Group()

    def claim(self, backend: str) -> str:
        """Take this rank's device, before its backend is made. Returns the name to load."""
        return backend

    def memory(self, backend: hal.Backend) -> hal.Memory | None:
        """As much of the device's as is this rank's to use."""
        memory = backend.memory()
        if memory is None and backend.device.type == "cpu":  # else a long context's default cache could exhaust it
            host = psutil.virtual_memory()
            return hal.Memory(host.available, host.total)
        return memory

    def assemble(self, backend: hal.Backend, settings: Settings, terms: dict[str, object]) -> None:
        """Nothing was refused, and weights are read next. All ranks must have these `settings` and `terms`."""

    def least(self, count: int) -> int:
        """The smallest that any rank gives."""
        return count

    def launch(self, runner: Runner, schedule: Schedule) -> Launch:
        """Queue a step on every rank."""
        return runner.launch(schedule)

    def check(self) -> None:
        """Raise if a rank has been lost."""

    def on_loss(self, callback: Callable[[], None]) -> None:
        """Have `callback` called, on any thread, when a rank is lost."""

    def close(self) -> None:
        """Called once the graphs are closed, since they may hold collectives."""
