"""Runs a table of jobs in order, with no Python between them, sharing each one's tasks among torch's OpenMP threads.

Numba's `parallel` would start a second pool, whose idle threads spin on the cores that torch's pool needs.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from hal_cpu.kernels.native import invoke, jit, native
from hal_cpu.kernels.scalars import FEATURES, I64, LINE, call, skip

# A table is int64 words: a header, then each job's own words and its arguments. Counters start at 0.
_ARRIVED, _FAILED, _JOBS, _MEMORY, _STRIDE, _YIELD, HEADER = range(7)
_TAKEN, _DONE, _TASKS, _ENTRY, _WORDS, JOB = range(6)

# Less work than this, in multiply-adds, is over before a second thread has woken.
_WORTH_THREADS = 2**17
# A wait longer than this many spins is for a thread that has lost its core.
_SPINS = 2000


def job(entry: int, tasks: int, arguments: Sequence[int]) -> list[int]:
    """`entry(task, scratch, address of the arguments)` is a C function that returns 0 if the task fails."""
    return [0, 0, tasks, entry, JOB + len(arguments), *arguments]


def table(jobs: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    words = [0, 0, len(jobs), 0, 0, _sched_yield()]
    for each in jobs:
        words += each
    return np.array(words, np.int64)


def run(words: NDArray[np.int64], threads: int, scratch: int) -> int | None:
    """Use up a table, with `scratch` float32s for each thread. If a job fails, stop there and return its number."""
    words[_STRIDE] = stride = -(-4 * scratch // LINE) * LINE
    words[_MEMORY] = _workspace.reserve(threads * stride)
    address = ctypes.addressof(ctypes.c_char.from_buffer(words.data))
    if threads == 1:
        _driver().ctypes(address)
    else:
        _fork()(_driver().address, address, threads, 0)
    return words.item(_FAILED) - 1 if words.item(_FAILED) else None


def threads_for(work: int) -> int:
    return torch.get_num_threads() if work >= _WORTH_THREADS else 1


class _Workspace(threading.local):
    """A calling thread's scratch memory, kept because allocating it takes as long as a small op."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._address, self._size = 0, 0

    def reserve(self, size: int) -> int:
        """The aligned address of `size` bytes."""
        if size > self._size:
            self._size = 0  # until all three agree again, in case of an interrupt
            self._memory = np.empty(2 * size + LINE, np.uint8)
            self._address = -(-self._memory.ctypes.data // LINE) * LINE
            self._size = 2 * size
        return self._address


_workspace = _Workspace()


def _drive(address: int) -> None:
    """What each thread runs. It waits for tasks and never for threads, so any number of them may turn up."""
    words = _words(address)
    scratch, current = words[_MEMORY] + words[_STRIDE] * _add(words, _ARRIVED, 1), skip(words, HEADER)
    for number in range(words[_JOBS]):
        tasks, done = current[_TASKS], 0
        task = _add(current, _TAKEN, 1)
        while task < tasks:
            if not invoke(current[_ENTRY], (task, scratch, skip(current, JOB))):
                words[_FAILED] = number + 1
            task, done = _add(current, _TAKEN, 1), done + 1
        _add(current, _DONE, done)
        _wait(current, tasks, words[_YIELD])
        if _load(words, _FAILED) == number + 1:
            return
        current = skip(current, current[_WORDS])


@jit
def _wait(current: Any, tasks: int, sched_yield: int) -> None:
    spins = 0
    while _load(current, _DONE) < tasks:
        spins += 1
        if spins > _SPINS:
            invoke(sched_yield, ())
        _pause()


@intrinsic
def _words(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@intrinsic
def _add(_: Any, words: Any, index: Any, amount: Any) -> Any:
    """Add to a counter atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), values[2], "acq_rel")

    return types.int64(words, types.int64, types.int64), emit


@intrinsic
def _load(_: Any, words: Any, index: Any) -> Any:
    """A counter, and with it all that was written before it was added to."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "acquire", 8)

    return types.int64(words, types.int64), emit


@intrinsic
def _pause(_: Any) -> Any:
    """Leave the core to its other hardware thread for a moment."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if "+sse2" in FEATURES:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@cache
def _driver() -> Any:
    return native(_drive, types.void(types.int64))


@cache
def _sched_yield() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _fork() -> Callable[[int, int, int, int], None]:
    """`GOMP_parallel(function, argument, threads, flags)` of the runtime that torch loaded, or a stand-in."""
    try:
        fork = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return _fork_in_python
    fork.argtypes, fork.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return fork


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """A forked child needs its own."""
    return ThreadPoolExecutor(thread_name_prefix="hal_cpu")


def _fork_in_python(function: int, address: int, threads: int, flags: int) -> None:
    drive = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
    others = [_helpers(os.getpid()).submit(drive, address) for _ in range(threads - 1)]
    try:
        drive(address)
    finally:
        for other in others:
            other.result()
