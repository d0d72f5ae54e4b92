"""The processes that share a model: how they meet, talk, agree and part, and what each does when one is lost."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

import hal
from specdec.errors import SpecdecError
from specdec.models.sharding import Group
from specdec.parallel import messages
from specdec.parallel.collectives import FOREVER, DeviceCollectives, check_collective, gloo_group
from specdec.parallel.launcher import Launcher
from specdec.parallel.watch import Watch
from specdec.worker.peers import Peers
from specdec.worker.settings import Settings

_SILENCE = timedelta(seconds=15)  # A machine that loses power closes no connection.
_GRACE_SECONDS = 5  # after a loss, for a process to end in its own way
_ARRIVAL_SECONDS = 1800
_FAILURE = "failure"  # the store's key for the first rank's account of its own


class Ranks(Peers):
    """Once a rank is lost or a step fails part-way, they are out of step for good, and every call raises."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._info, self._claims = launcher, launcher.info, ExitStack()
        self._watch = Watch(launcher.missing, self._lost)
        self._collectives = DeviceCollectives(self._watch.report)
        self.group = Group(self._info.rank, self._info.size, self._collectives)
        self._store: distributed.Store | None = None
        self._control: Any = None
        self._verdict: str | None = None
        self._on_loss: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        self._last_resort = threading.Timer(_GRACE_SECONDS, self._exit)
        self._last_resort.daemon = True

    def meet(self) -> None:
        """Wait for every rank, and start to watch them."""
        if self._store is not None:
            return
        self._launcher.open()
        info, store = self._info, self._launcher.store
        self._store, deadline = store, time.monotonic() + _ARRIVAL_SECONDS
        with self._talking():
            store.set(f"here/{info.rank}", "")
            while not store.check([f"here/{rank}" for rank in range(info.size)]):
                late = time.monotonic() > deadline and f"some did not arrive in {_ARRIVAL_SECONDS} seconds"
                if sign := self._launcher.missing() or late:
                    raise RuntimeError(sign)
                time.sleep(0.02)
            self._control = gloo_group(info, distributed.PrefixStore("control", store))
            patience = FOREVER if info.one_machine else _SILENCE
            self._watch.start(gloo_group(info, distributed.PrefixStore("watch", store), patience))

    def claim(self, backend: str) -> str:
        return self._claims.enter_context(hal.claim_device(backend, self._info.local_rank, self._info.local_size))

    def memory(self, backend: hal.Backend) -> hal.Memory | None:
        memory, sharers = super().memory(backend), self._info.local_size if backend.device.type == "cpu" else 1
        return memory and hal.Memory(memory.free // sharers, memory.total // sharers)

    def assemble(self, backend: hal.Backend, settings: Settings, terms: dict[str, object]) -> None:
        check_collective(backend)
        self.meet()
        plans = {depth: plan.sizes for depth, plan in settings.plans.items()}
        self._agree({name: repr(value) for name, value in (terms | vars(settings) | {"plans": plans}).items()})
        with self._talking():
            self._collectives.connect(backend, self._info, distributed.PrefixStore("device", self._launcher.store))

    def least(self, count: int) -> int:
        least = torch.tensor([count])
        with self._talking():
            self._control.allreduce([least], distributed.ReduceOp.MIN).wait()
        return int(least)

    def send(self, message: object) -> None:
        """From rank 0 to all the others."""
        body = messages.encode(message)
        with self._talking():
            messages.send(self._control, body)

    def receive(self) -> Any:
        with self._talking():
            return messages.decode(messages.receive(self._control))

    def from_leader(self, find: Callable[[], object]) -> Any:
        """What `find` gives on rank 0, which alone calls it."""
        if self._info.rank:
            return self.receive()
        self.send(found := find())
        return found

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in here is either this rank's own, which the others are told, or the sign of another's."""
        self.check()
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception):
                self.check()
            cause = error if isinstance(error, SpecdecError) else repr(error)
            account = f"rank {self._info.rank} failed: {cause}"
            with suppress(RuntimeError):
                if self._store is not None:
                    self._store.compare_set(_FAILURE, "", account)
            self._watch.report(account)
            raise

    def check(self) -> None:
        if self._watch.loss:
            raise SpecdecError(self._explain())

    def on_loss(self, callback: Callable[[], None]) -> None:
        self._on_loss = callback

    def close(self) -> None:
        self._on_loss, orderly = lambda: None, False
        try:
            with suppress(RuntimeError):
                orderly = self._take_leave()
            if not orderly:
                self._launcher.end(orderly)
            self._collectives.abort()
            self._watch.close()
        finally:
            self._launcher.end(orderly)
            self._control = self._store = None
            self._launcher.close()
            self._claims.close()
            self._last_resort.cancel()

    def _take_leave(self) -> bool:
        """No rank closes a group until all have stopped watching, or it would pass for lost."""
        if self._control is None or self._watch.loss:
            return False
        self._control.set_timeout(_SILENCE)
        if self._info.rank == 0:
            self.send(None)
        self._watch.stop()
        self.least(0)
        return True

    def _agree(self, own: dict[str, str]) -> None:
        if self._info.rank == 0:
            self.send(own)
        else:
            for name, value in self.receive().items():
                if own.get(name) != value:
                    raise SpecdecError(
                        f"Rank {self._info.rank} has {name} {own.get(name)}, and rank 0 has {value}. Give every rank "
                        "the same model and options, and set those whose defaults depend on the device."
                    )
        self.least(0)  # so that none goes on to load weights after another has refused

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._watch.report(str(error))
            raise

    def _lost(self) -> None:
        if self._launcher.disposable:
            self._last_resort.start()
        self._explain()
        self._on_loss()
        self._collectives.abort()

    def _explain(self) -> str:
        """The first call also ends the workers, whose exit statuses may hold the cause."""
        with self._lock:
            if self._verdict is None:
                cause = self._launcher.end(orderly=False)
                with suppress(RuntimeError):
                    if self._store is not None and self._store.check([_FAILURE]):
                        cause = self._store.get(_FAILURE).decode()
                cause = cause or f"contact with a rank was lost ({self._watch.loss!s:.300})"
                self._verdict = f"This LLM's {self._info.size} ranks have stopped, because {cause.rstrip('.')}."
            return self._verdict

    def _exit(self) -> None:
        """The main thread is stuck in a call that nothing can interrupt, or has not looked."""
        print(self._verdict or self._watch.loss, file=sys.stderr, flush=True)
        self._launcher.close()
        os._exit(1)
