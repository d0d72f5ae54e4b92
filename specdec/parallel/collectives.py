"""Process groups that are an engine's own: torch's default group stays free, and two engines do not collide."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, distributed
from torch._C import _distributed_c10d as c10d

import hal
from specdec.errors import SpecdecError
from specdec.parallel.launcher import RankInfo

FOREVER = timedelta(days=3650)  # A rank may idle or load for any time. It is `Watch` that notices a lost one.
_CONNECTING = timedelta(seconds=20)
_QUEUED = timedelta(minutes=30)  # the longest that one device waits for another, which may be compiling kernels

_live: WeakValueDictionary[int, "DeviceCollectives"] = WeakValueDictionary()


def gloo_group(info: RankInfo, store: distributed.Store, patience: timedelta = FOREVER) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    if info.one_machine:
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _CONNECTING
        group = gloo(store, info.rank, info.size, options)
    else:
        group = gloo(store, info.rank, info.size, _CONNECTING)
    group.set_timeout(patience)
    return group


def check_collective(backend: hal.Backend) -> None:
    name = backend.capabilities.collective
    if name is None:
        raise SpecdecError(f"Backend {backend.name!r} names no collective library, so tensor_parallel_size must be 1.")
    if not (name in ("gloo", "nccl") and distributed.is_backend_available(name)) and name.upper() not in _plugins():
        raise SpecdecError(f"Backend {backend.name!r} needs {name} for tensor_parallel_size, and this torch lacks it.")


class DeviceCollectives:
    """Each call goes through one torch op that waits for its result, so that a recording of ops holds it whole."""

    def __init__(self, on_error: Callable[[str], None]) -> None:
        self._on_error = on_error
        self._group: Any = None
        self._abort: Callable[[Any], None] | None = None
        _live[id(self)] = self

    def connect(self, backend: hal.Backend, info: RankInfo, store: distributed.Store) -> None:
        self._abort = backend.abort_collectives
        with _nccl_interface(info):
            self._group = _device_group(str(backend.capabilities.collective), info, store)
            # A library sets itself up on first use, which must not be in mid-capture.
            x = torch.zeros(1, device=backend.device)
            self.all_reduce(x)
            self.all_gather(x, x.new_empty(info.size))
            self.broadcast(x)
            backend.fence()()

    def all_reduce(self, x: Tensor) -> None:
        torch.ops.specdec.collective(id(self), "all_reduce", x, x)

    def all_gather(self, x: Tensor, into: Tensor) -> None:
        torch.ops.specdec.collective(id(self), "all_gather", x, into)

    def broadcast(self, x: Tensor) -> None:
        torch.ops.specdec.collective(id(self), "broadcast", x, x)

    def abort(self) -> None:
        """Stop kernels that wait for other ranks. NCCL then returns only once the graphs that use it are gone."""
        group, self._group = self._group, None
        if group is not None and self._abort:
            self._abort(group)

    def _run(self, kind: str, x: Tensor, into: Tensor) -> None:
        if (group := self._group) is None:
            raise RuntimeError("The process group is closed.")
        try:
            if kind == "all_reduce":
                work = group.allreduce([into], _in_order(c10d.AllreduceOptions()))
            elif kind == "all_gather":
                work = group._allgather_base(into.view(-1), x.view(-1), _in_order(c10d.AllgatherOptions()))
            else:
                work = group.broadcast([into], _in_order(c10d.BroadcastOptions()))
            if work is not None:
                work.wait()
        except RuntimeError as error:
            self._on_error(str(error))
            raise


def _in_order(options: Any) -> Any:
    """On the current stream, like any kernel."""
    options.asyncOp = False
    return options


def _plugins() -> dict[str, Any]:
    return distributed.Backend._plugins


def _device_group(name: str, info: RankInfo, store: distributed.Store) -> Any:
    if name == "gloo":
        return gloo_group(info, store)
    if name == "nccl":
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = _QUEUED
        return c10d.ProcessGroupNCCL(store, info.rank, info.size, options)
    plugin = _plugins()[name.upper()]
    if not plugin.extended_api:
        return plugin.creator_fn(store, info.rank, info.size, _QUEUED)
    given: Any = c10d._DistributedBackendOptions()
    given.store, given.group_rank, given.group_size, given.timeout = store, info.rank, info.size, _QUEUED
    given.group_id, given.global_ranks_in_group = "specdec", list(range(info.size))
    return plugin.creator_fn(given, None)


@contextmanager
def _nccl_interface(info: RankInfo) -> Iterator[None]:
    """The environment is the only way to keep NCCL's own sockets on loopback."""
    variable = "NCCL_SOCKET_IFNAME"
    if not info.one_machine or variable in os.environ:
        yield
        return
    os.environ[variable] = "lo"
    try:
        yield
    finally:
        os.environ.pop(variable, None)


_library = torch.library.Library("specdec", "DEF")
_library.define("collective(int owner, str kind, Tensor x, Tensor(a!) into) -> ()")
_library.impl("collective", lambda owner, *call: _live[owner]._run(*call), "CompositeExplicitAutograd")
