"""Kernels as Python callables: compiled on first use, given tensors for pointers, and visible to a recording."""

import inspect
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, get_args

import torch
from numba import types
from torch import Tensor

from hal import HalError
from hal_cpu.kernels import jobs
from hal_cpu.kernels.native import invoke, native
from hal_cpu.kernels.scalars import ELEMENTS

# A kernel's pointer parameters. Each takes a tensor, or None for a null pointer.
Floats = Annotated[Any, None]  # of the launch's dtype: use `read` and `write`
Float32s = Annotated[Any, torch.float32]
Bools = Annotated[Any, torch.bool]
Int8s = Annotated[Any, torch.int8]
Int32s = Annotated[Any, torch.int32]
Int64s = Annotated[Any, torch.int64]

_SCALARS = {int: types.int64, float: types.float64}


@dataclass(frozen=True)
class Launch:
    """One call of a kernel, less the addresses of its tensors."""

    job: list[int]
    places: list[int]  # of each tensor's address in `job`
    tasks: int
    work: int
    scratch: int
    fault: str  # what it means if a task fails

    def run(self, tensors: Sequence[Tensor]) -> bool:
        job = self.job.copy()
        for at, tensor in zip(self.places, tensors, strict=True):
            job[at] = tensor.data_ptr()
        threads = max(1, min(self.tasks, jobs.threads_for(self.work)))
        return jobs.run(jobs.table([job]), threads, self.scratch) is None


Runner = Callable[[Launch, Sequence[Tensor]], bool]


class _Route(threading.local):
    runner: Runner | None = None


_route = _Route()


@contextmanager
def launching_through(runner: Runner) -> Iterator[None]:
    """Meanwhile, this thread's launches go to `runner`, in place of `Launch.run`."""
    outer, _route.runner = _route.runner, runner
    try:
        yield
    finally:
        _route.runner = outer


class _Compiled(NamedTuple):
    body: Any
    entry: Any
    pointers: list[tuple[int, torch.dtype]]  # position among the arguments, and element type
    floats: list[int]


class Kernel:
    """Decorates `body(task, scratch, *arguments)`, which returns False if it finds an index out of range.

    The parameters' annotations are its C signature. `scratch` is float32 memory that no other thread uses.
    """

    def __init__(self, body: Callable[..., bool]) -> None:
        self._body = body
        self._compiled: dict[torch.dtype, _Compiled] = {}

    def __call__(
        self, dtype: torch.dtype, *arguments: Any, tasks: int, work: int, scratch: int = 0, fault: str = ""
    ) -> bool:
        """Run tasks 0 to `tasks`, about `work` multiply-adds in all, and tell whether every one succeeded."""
        body, entry, pointers, floats = self._compiled.get(dtype) or self._compile(dtype)
        words, places, tensors = list(arguments), [], []
        for at, element in pointers:
            if words[at] is not None:
                places.append(jobs.JOB + 1 + at)
                tensors.append(_dense(words[at], element))
            words[at] = 0
        for at in floats:
            (words[at],) = struct.unpack("q", struct.pack("d", words[at]))
        launch = Launch(jobs.job(entry.address, tasks, [body.address, *words]), places, tasks, work, scratch, fault)
        return (_route.runner or Launch.run)(launch, tensors)

    def _compile(self, dtype: torch.dtype) -> _Compiled:
        hints = [parameter.annotation for parameter in inspect.signature(self._body).parameters.values()][2:]
        pointers = {at: get_args(hint)[1] or dtype for at, hint in enumerate(hints) if hint not in _SCALARS}
        kinds = [_SCALARS.get(hint) or types.CPointer(ELEMENTS[pointers[at]]) for at, hint in enumerate(hints)]
        first = types.int64, types.CPointer(types.float32)
        self._compiled[dtype] = _Compiled(
            native(self._body, types.int64(*first, *kinds)),
            native(_enter, types.int64(*first, types.CPointer(types.Tuple([types.int64, *kinds])))),
            list(pointers.items()),
            [at for at, hint in enumerate(hints) if hint is float],
        )
        return self._compiled[dtype]


def expect(name: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
    """Kernels trust the sizes that they are given, so their callers check each tensor with this."""
    if tensor is not None and tensor.shape != shape:
        raise HalError(f"Expected {name} of shape {tuple(shape)} to fit the other arguments: {tuple(tensor.shape)}.")


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype and x.is_cpu and x.is_contiguous() else x.to("cpu", dtype).contiguous()


def _enter(task: int, scratch: Float32s, arguments: Any) -> int:
    """A job's entry. Its arguments are the body's address, then the body's own."""
    fields = arguments[0]
    return invoke(fields[0], (task, scratch) + fields[1:])  # noqa: RUF005 (Numba cannot unpack into a tuple)
