"""The processes that train one head: those that torchrun started, or this one alone."""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

import hal
from specdec.config import EngineConfig
from specdec.errors import SpecdecError
from specdec.parallel.collectives import check_collective
from specdec.parallel.launcher import Torchrun, under_torchrun

_PATIENCE = timedelta(hours=1)  # a rank may be loading or saving. torchrun ends all of them once one is lost


class World:
    """Every rank must make the same calls in the same order. This one is for a process that works alone."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`, which must suit JSON. None returns before all have called."""
        return [value]

    def copy_from_leader(self, tensor: Tensor) -> None:
        """In place, on the device."""

    def replicate(self, module: nn.Module) -> nn.Module:
        """`module` with the leader's parameters, and gradients that are averaged over the ranks."""
        return module


class _Ranks(World):
    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._hosts = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def gather(self, value: Any) -> list[Any]:
        text = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = [int(length) for length in self._all_gather(torch.tensor([len(text)]))]
        texts = self._all_gather(nn.functional.pad(text, (0, max(lengths) - len(text)), value=ord(" ")))
        return [json.loads(bytes(each.tolist())) for each in texts]

    def copy_from_leader(self, tensor: Tensor) -> None:
        distributed.broadcast(tensor, 0)

    def replicate(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module, gradient_as_bucket_view=True)

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        try:
            distributed.all_gather(parts, own, self._hosts)
        except RuntimeError as error:
            raise SpecdecError(
                f"Rank {self.rank} lost contact with another, whose own message says why. What was saved is whole, "
                "and the same command resumes it."
            ) from error
        return parts


def follows() -> bool:
    """Whether this process is a rank other than the first."""
    return under_torchrun() and os.environ["RANK"] != "0"


@contextmanager
def join(config: EngineConfig) -> Iterator[tuple[World, hal.Backend]]:
    """The world, and this rank's own device."""
    backend, options = config.backend, config.backend_options or {}
    if not under_torchrun():
        yield World(), backend if isinstance(backend, hal.Backend) else hal.load_backend(backend, **options)
        return
    info = Torchrun(int(os.environ["WORLD_SIZE"])).info
    with ExitStack() as stack:
        if not isinstance(backend, hal.Backend):
            name = stack.enter_context(hal.claim_device(backend, info.local_rank, info.local_size))
            backend = hal.load_backend(name, **options)
        try:
            check_collective(backend)
        except SpecdecError as error:
            raise SpecdecError(
                f"Backend {backend.name!r} has no collective library here, so train on it without torchrun."
            ) from error
        if info.one_machine:  # then nothing need listen beyond loopback, which is the first interface
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
        if info.rank:  # the leader reports progress for all
            logging.getLogger("specdec").setLevel(logging.WARNING)
        distributed.init_process_group(backend.capabilities.collective, timeout=_PATIENCE)
        stack.callback(distributed.destroy_process_group)
        yield _Ranks(), backend
