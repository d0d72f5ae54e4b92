"""Turning a function into a graph: warm-up, recording, and cuts at ops that cannot be recorded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from hal.errors import CaptureError, HalError
from hal.graphs.cuts import cutting, uncut
from hal.graphs.eager import changed_result
from hal.graphs.forms import Form
from hal.graphs.params import GraphParams
from hal.ops.reference import Ops

T = TypeVar("T")


class Recording(ABC):
    """One unbroken stretch of device work. Tensors made in it and still alive at `end` are rewritten by `replay`."""

    @abstractmethod
    def begin(self) -> None:
        """Start recording this thread's work. The work may or may not also run."""

    @abstractmethod
    def end(self) -> None:
        """Stop recording."""

    @abstractmethod
    def replay(self) -> None:
        """Queue the work again, over the same memory, without waiting for it."""

    @abstractmethod
    def close(self) -> None:
        """Free what was taken. After a failure this comes at any point, even between `begin` and `end`."""


class Graph(Generic[T]):
    """A captured function."""

    def __init__(self, run: Callable[[], T], params: GraphParams, parts: Sequence["Recording | Graph[T]"] = ()) -> None:
        self.params = params
        self._run: Callable[[], T] | None = run
        self._parts = list(parts)

    def replay(self) -> T:
        """Queue the work and return the function's result, in memory that any graph's next replay may overwrite."""
        if self._run is None:
            raise CaptureError("This graph is closed; capture it again.")
        return self._run()

    def close(self) -> None:
        self._run = None
        while self._parts:
            self._parts.pop().close()
        self.params.clear()


def capture(
    fn: Callable[[], T],
    params: GraphParams,
    record: Callable[[GraphParams], Recording],
    ops: Ops,
    eager_ops: Iterable[str],
) -> Graph[T]:
    with uncut():
        fn()  # Compiling and one-time allocation must happen outside the recording.
    pieces = _Pieces(partial(record, params))
    try:
        with cutting(ops, frozenset(eager_ops), pieces.cut):
            pieces.begin()
            result = fn()
            pieces.end()
    except BaseException as error:
        Graph(fn, params, pieces.recordings).close()
        if isinstance(error, Exception) and not isinstance(error, HalError):
            raise CaptureError(f"The function runs eagerly but cannot be captured: {error}") from error
        raise
    steps = pieces.steps

    def run() -> T:
        for step in steps:
            step()
        return result

    return Graph(run, params, pieces.recordings)


class _Pieces:
    """Recordings with eager calls between them."""

    def __init__(self, record: Callable[[], Recording]) -> None:
        self._record = record
        self._recording = False
        self.recordings: list[Recording] = []
        self.steps: list[Callable[[], None]] = []

    def begin(self) -> None:
        self.recordings.append(self._record())
        self.recordings[-1].begin()
        self._recording = True

    def end(self) -> None:
        self._recording = False
        self.recordings[-1].end()
        self.steps.append(self.recordings[-1].replay)

    def cut(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._recording:  # one eager op calling another
            return op(*args, **kwargs)
        self.end()
        self.recordings[-1].replay()  # Recorded work may not have run, and the op must not see junk lengths.
        with uncut():
            fixed = op(*args, **kwargs)
        self.steps.append(lambda: _copy(fixed, op(*args, **kwargs)))
        self.begin()
        return fixed


def _copy(fixed: torch.Tensor | tuple[torch.Tensor | Form, ...], fresh: Any) -> None:
    """An op returns tensors. A `hal.eager` function's come after their form."""
    if isinstance(fixed, torch.Tensor):
        fixed.copy_(fresh)
        return
    for into, value in zip(fixed, fresh, strict=True):
        if isinstance(into, torch.Tensor):
            into.copy_(value)
        elif into != value:
            raise CaptureError(changed_result(into, value))
