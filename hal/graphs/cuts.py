"""Where this thread's capture, if there is one, may be cut into pieces."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from hal.ops.reference import Ops, check_kernels, intercept


class Cutter(NamedTuple):
    eager_ops: frozenset[str]
    # `cut(op, *args, **kwargs)` runs `op` between two pieces, now and in each replay. None where no cut can be made.
    cut: Callable[..., Any] | None


_cutter: ContextVar[Cutter | None] = ContextVar("cutter", default=None)
current_cutter = _cutter.get  # None outside a capture


@contextmanager
def cutting(ops: Ops, eager_ops: frozenset[str], cut: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, send calls of `eager_ops` and of `hal.eager` functions to `cut`."""
    with intercept(ops, eager_ops, cut), _using(Cutter(check_kernels(eager_ops), cut)):
        yield


def uncut() -> AbstractContextManager[None]:
    """Meanwhile, `hal.eager` and `hal.graphed` functions are plain calls: they are part of a larger graph."""
    return _using(Cutter(frozenset(), None))


@contextmanager
def _using(cutter: Cutter) -> Iterator[None]:
    token = _cutter.set(cutter)
    try:
        yield
    finally:
        _cutter.reset(token)
