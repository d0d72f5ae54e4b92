"""Where a process stands among the ranks, and how it finds the others."""

import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

from torch import distributed

from specdec.errors import SpecdecError


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    local_size: int
    one_machine: bool = True


class Launcher:
    """The processes' common store, and what their launcher knows of them."""

    info: RankInfo
    store: distributed.Store
    disposable = True  # this process exists for the group alone, and may be ended if it hangs after a loss

    def open(self) -> None:
        """Make `store`, and start any ranks that this one is to start."""

    def missing(self) -> str | None:
        """Words for a rank that is known to be gone."""
        return None

    def end(self, orderly: bool) -> str | None:
        """End the processes that `open` started. If one had already exited or been killed, say which and how."""
        return self.missing()

    def close(self) -> None:
        """Remove what `open` left."""


class Torchrun(Launcher):
    """Every rank runs the user's program, and is told its place by the environment."""

    _used: ClassVar[bool] = False

    def __init__(self, size: int) -> None:
        rank, world, local_rank, local_size = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        if world != size:
            raise SpecdecError(f"tensor_parallel_size is {size}, but torchrun started {world} ranks. Make them equal.")
        if Torchrun._used:
            raise SpecdecError("Under torchrun a program can make one sharded LLM: the other ranks exit with it.")
        self.info = RankInfo(rank, size, local_rank, local_size, local_size == size or _is_loopback())

    def open(self) -> None:
        Torchrun._used = True
        store, _, _ = next(distributed.rendezvous("env://"))
        store.set_timeout(timedelta(seconds=5))
        self.store = distributed.PrefixStore(f"specdec/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def follows(size: int) -> bool:
    """Whether an `LLM` of this `tensor_parallel_size` would follow rank 0 in this process, and never return."""
    return size > 1 and under_torchrun() and os.environ["RANK"] != "0"


def _is_loopback() -> bool:
    master = os.environ.get("MASTER_ADDR", "")
    with suppress(ValueError):
        return ipaddress.ip_address(master).is_loopback
    return master == "localhost"
