"""What loading asks of the other ranks."""

import psutil

import hal
from specdec.models.sharding import Group
from specdec.worker.settings import Settings


class Peers:
    """This one is for a process that works alone. `specdec.parallel.ranks.Ranks` is the other kind."""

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

    def check(self) -> None:
        """Raise if a rank has been lost."""

    def close(self) -> None:
        """Called once the graphs are closed, since they may hold collectives."""
