"""A process that runs the backend's code, so that a crash or a hang costs one task and not the run.

This module imports no torch: the worker sets up its output and its threads first.
"""

import faulthandler
import multiprocessing.process
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar, cast

T = TypeVar("T")

_SPAWN = multiprocessing.get_context("spawn")  # A device's runtime does not survive a fork.
_GRACE = 5  # seconds for a worker to end once it is asked to
_POLL = 0.2  # seconds; a dead worker's pipes stay open if its children hold them
_CALL_BYTES, _OUTPUT_BYTES = 2**13, 2**14


class Call(NamedTuple):
    text: str
    returned: bool


class LastCall:
    """The worker's latest op call, in shared memory, where a crash does not lose it."""

    def __init__(self) -> None:
        self._text: Any = _SPAWN.RawArray("c", _CALL_BYTES)
        self._returned = _SPAWN.RawValue("b")

    def began(self, text: str) -> None:
        self._text.value, self._returned.value = text.encode()[: _CALL_BYTES - 1], False

    def returned(self) -> None:
        self._returned.value = True

    def read(self) -> Call | None:
        text = self._text.value.decode(errors="replace")
        return Call(text, bool(self._returned.value)) if text else None


class Lost(Exception):
    """The worker died during a task, or was ended for taking too long."""

    def __init__(self, cause: str, output: str, timed_out: bool) -> None:
        super().__init__(cause)
        self.output = output  # its last, which ends in its Python stack unless it exited by itself
        self.timed_out = timed_out


class Worker:
    """`echo` gets whatever the process prints. Call `close` in the end, whatever happened."""

    def __init__(self, last_call: LastCall, echo: Callable[[str], None]) -> None:
        self._last_call, self._echo = last_call, echo
        self._tasks, tasks = _SPAWN.Pipe()
        self._output, output = _SPAWN.Pipe(duplex=False)
        self._printed, self._unfinished_line = b"", b""
        # No daemon, since a daemon may not start processes, and kernel compilers do.
        self._process = _SPAWN.Process(target=_serve, args=(tasks, output, last_call))
        with tasks, output:
            self._process.start()

    def run(self, timeout: float, task: Callable[..., T], *args: object) -> T:
        """`task(last_call, *args)`, in the worker. Raises `Lost`."""
        self._last_call.began("")
        self._printed = b""
        with suppress(EOFError, ConnectionError):
            self._tasks.send((task, args, timeout))
            if self._wait(timeout, self._tasks):
                return self._tasks.recv()
            if self._process.is_alive():
                self._process.terminate()
                raise self._lost(f"The worker gave no answer in {timeout:g} s", timed_out=True)
        self._wait(_GRACE)
        raise self._lost(f"The worker {_ending(self._process.exitcode)}", timed_out=False)

    def close(self, orderly: bool = False) -> None:
        """End the process and all that it started. If `orderly`, it first gets time to let go of the device."""
        try:
            self._tasks.close()
            if orderly:
                self._wait(_GRACE)
        finally:
            self._process.kill()
            with suppress(ProcessLookupError, PermissionError):  # Its group is empty.
                os.killpg(cast(int, self._process.pid), signal.SIGKILL)
            self._process.join(_GRACE)
            self._output.close()
            # One that is stuck in a driver outlives SIGKILL, and Python would wait for it at exit, for ever.
            vars(multiprocessing.process)["_children"].discard(self._process)

    def _lost(self, cause: str, timed_out: bool) -> Lost:
        self._wait(_GRACE)
        if call := self._last_call.read():
            cause += f", {'after' if call.returned else 'in'} {call.text.partition('(')[0]}"
        return Lost(f"{cause}.", self._printed.decode(errors="replace"), timed_out)

    def _wait(self, seconds: float, *answers: Connection) -> bool:
        """Pass output on until there is an answer, which gives True, or the process ends, or the time is up."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            alive = self._process.is_alive()
            sources = answers if self._output.closed else (*answers, self._output)
            ready = wait([*sources, self._process.sentinel], min(left, _POLL) if alive else 0)
            if self._output in ready:
                self._relay(os.read(self._output.fileno(), 2**16))
            if any(answer in ready for answer in answers):
                return True
            if not alive and self._output not in ready:
                break
        return False

    def _relay(self, chunk: bytes) -> None:
        if not chunk:
            self._output.close()
        self._printed = (self._printed + chunk)[-_OUTPUT_BYTES:]
        lines, _, rest = (self._unfinished_line + (chunk or b"\n")).rpartition(b"\n")
        self._unfinished_line = rest[-_OUTPUT_BYTES:]
        if lines:
            self._echo(lines.decode(errors="replace"))


def _ending(status: int | None) -> str:
    if status is None:
        return "closed its pipe"
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def _serve(tasks: Connection, output: Connection, last_call: LastCall) -> None:
    os.setpgrp()  # Ctrl-C then reaches the parent alone, which can end this process with all its children.
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    sys.stdout = sys.stderr  # which is not block-buffered
    # By default OpenMP's threads spin for milliseconds after each op, which wastes a busy host's cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        try:
            task, args, timeout = tasks.recv()
        except EOFError:
            return
        # If the parent is killed while a hung call holds the GIL, no Python thread can end this process.
        faulthandler.dump_traceback_later(timeout + 2 * _GRACE, exit=True)
        tasks.send(task(last_call, *args))
        faulthandler.cancel_dump_traceback_later()


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.killpg(0, signal.SIGKILL)
