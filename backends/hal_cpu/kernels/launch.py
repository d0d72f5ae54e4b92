"""Compiles kernels on first use and shares their tasks among torch's own OpenMP threads.

Numba's `parallel` would start a second pool, whose idle threads spin on the cores that torch's pool needs.
"""

import ctypes
import hashlib
import inspect
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from hal import HalError
from hal_cpu.kernels.scalars import ELEMENTS, skip

# A kernel's pointer parameters. Each takes a tensor, an address, or None for a null pointer.
Floats = Annotated[Any, None]  # of the launch's dtype: use `read` and `write`
Float32s = Annotated[Any, torch.float32]
Int8s = Annotated[Any, torch.int8]
Int32s = Annotated[Any, torch.int32]
Int64s = Annotated[Any, torch.int64]

# Less work than this, in multiply-adds, is over before a second thread has woken.
_WORTH_THREADS = 2**17
_LINE = 16  # float32s in a cache line
_SCALARS = {int: types.int64, float: types.float64}

jit = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# For sums alone: any order of addition, so that the loop is vectorised.
jit_sum = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath={"reassoc"})


class _Compiled(NamedTuple):
    body: Any
    worker: Any
    job: struct.Struct
    pointers: list[tuple[int, torch.dtype]]  # position among the arguments, and element type


class _Workspace(threading.local):
    """A calling thread's job record and scratch memory, kept because allocating them takes as long as a small op."""

    def __init__(self) -> None:
        self._job = (ctypes.c_int64 * 64)()
        self._memory = np.empty(0, np.float32)
        self._address, self._count = 0, 0

    def reserve(self, count: int) -> tuple[Any, int]:
        """The record, and the aligned address of `count` float32s."""
        if count > self._count:
            self._count = 0  # until all three agree again, in case of an interrupt
            self._memory = np.empty(2 * count + _LINE, np.float32)
            self._address = -(-self._memory.ctypes.data // (4 * _LINE)) * 4 * _LINE
            self._count = 2 * count
        return self._job, self._address


_workspace = _Workspace()


class Kernel:
    """Decorates `body(task, scratch, *arguments)`, which returns False if it finds an index out of range.

    The parameters' annotations are its C signature. `scratch` is float32 memory that no other thread uses.
    """

    def __init__(self, body: Callable[..., bool]) -> None:
        self._body = body
        self._compiled: dict[torch.dtype, _Compiled] = {}

    def __call__(self, dtype: torch.dtype, *arguments: Any, tasks: int, work: int, scratch: int = 0) -> bool:
        """Run tasks 0 to `tasks`, about `work` multiply-adds in all, and tell whether every one succeeded."""
        return self.bind(dtype, 0, *arguments, tasks=tasks, work=work, scratch=scratch)()

    def bind(
        self, dtype: torch.dtype, unbound: int, *arguments: Any, tasks: int, work: int, scratch: int = 0
    ) -> Callable[..., bool]:
        """The same call, to be made many times. The first `unbound` pointers are given each time, as addresses."""
        body, worker, layout, pointers = self._compiled.get(dtype) or self._compile(dtype)
        values, held = list(arguments), []
        for at, element in pointers[unbound:]:
            value = values[at - unbound]
            if value is None:
                values[at - unbound] = 0
            elif type(value) is not int:
                held.append(dense(value, element))
                values[at - unbound] = held[-1].data_ptr()
        threads = max(1, min(tasks, threads_for(work)))
        scratch = -(-scratch // _LINE) * _LINE
        body_address, worker_address = body.address, worker.address

        def launch(*addresses: int, _held: object = held) -> bool:
            job, memory = _workspace.reserve(threads * scratch)
            layout.pack_into(job, 0, 0, 0, 0, tasks, body_address, memory, scratch, *addresses, *values)
            if threads == 1:
                _plain(worker_address)(job)
            else:
                _fork()(worker_address, job, threads, 0)
            return not job[_FAILURES]

        return launch

    def _compile(self, dtype: torch.dtype) -> _Compiled:
        hints = [parameter.annotation for parameter in inspect.signature(self._body).parameters.values()][2:]
        pointers = {at: get_args(hint)[1] or dtype for at, hint in enumerate(hints) if hint not in _SCALARS}
        kinds = [_SCALARS.get(hint) or types.CPointer(ELEMENTS[pointers[at]]) for at, hint in enumerate(hints)]
        scratch = types.CPointer(types.float32)
        header = [types.int64] * 5 + [scratch, types.int64]
        self._compiled[dtype] = _Compiled(
            _native(self._body, types.int64(types.int64, scratch, *kinds)),
            _native(_work, types.void(types.CPointer(types.Tuple(header + kinds)))),
            struct.Struct("q" * len(header) + "".join("d" if hint is float else "q" for hint in hints)),
            list(pointers.items()),
        )
        return self._compiled[dtype]


def dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as a kernel can read it. Keep the result until the kernel has run."""
    return x if x.dtype is dtype and x.is_cpu and x.is_contiguous() else x.to("cpu", dtype).contiguous()


def threads_for(work: int) -> int:
    return torch.get_num_threads() if work >= _WORTH_THREADS else 1


def expect(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    """Kernels trust the sizes that they are given, so their callers check each tensor with this."""
    if tensor is not None and tensor.shape != shape:
        raise HalError(f"Expected {name} of shape {tuple(shape)} to fit the other arguments: {tuple(tensor.shape)}.")


# A job starts with these three counters.
_THREADS, _TASKS, _FAILURES = range(3)


def _work(job: Any) -> None:
    """What each thread runs: it takes tasks until none is left."""
    fields = job[0]
    tasks, body, memory, size = fields[3:7]
    scratch = skip(memory, size * _count(job, _THREADS))
    task = _count(job, _TASKS)
    while task < tasks:
        if not _call(body, (task, scratch) + fields[7:]):  # noqa: RUF005 (Numba cannot unpack into a tuple)
            _count(job, _FAILURES)
        task = _count(job, _TASKS)


@intrinsic
def _count(_: Any, job: Any, counter: Any) -> Any:
    """Add one to a job's counter atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(64)
        address = builder.gep(builder.bitcast(values[0], word.as_pointer()), [values[1]])
        return builder.atomic_rmw("add", address, word(1), "monotonic")

    return types.int64(job, types.int64), emit


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = [builder.extract_value(values[1], at) for at in range(len(arguments))]
        function = ir.FunctionType(ir.IntType(64), [value.type for value in given])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), given)

    return types.int64(address, arguments), emit


def _native(function: Any, signature: Any) -> Any:
    # Numba's cache watches only the function's own file. The name of the cache file brings in the others.
    function.__qualname__ = f"{function.__name__}_{_sources_digest()}"
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):  # nowhere to keep the cache
        return numba.cfunc(signature, error_model="numpy")(function)


@cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def _plain(address: int) -> Callable[[Any], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


@cache
def _fork() -> Callable[[int, Any, int, int], None]:
    """`GOMP_parallel(function, argument, threads, flags)` of the runtime that torch loaded, or a stand-in."""
    try:
        fork = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return _fork_in_python
    fork.argtypes, fork.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return fork


_helpers = ThreadPoolExecutor(thread_name_prefix="hal_cpu")


def _fork_in_python(address: int, job: Any, threads: int, flags: int) -> None:
    others = [_helpers.submit(_plain(address), job) for _ in range(threads - 1)]
    try:
        _plain(address)(job)
    finally:
        for other in others:
            other.result()
