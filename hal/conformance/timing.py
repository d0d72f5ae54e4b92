"""How long an op takes on the device, with the arguments that one of its cases gives it."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from hal.backend import Backend
from hal.conformance.calls import call_text
from hal.conformance.case import Case
from hal.conformance.rig import Rig
from hal.ops.types import Batch

_WARM_UPS, _ROUNDS = 2, 3
# A round queues enough calls to last this long, so that the wait at its end counts for little.
_ROUND_SECONDS, _MOST_CALLS = 0.005, 100


@dataclass(frozen=True)
class Timing:
    case: str
    call: str = ""
    keys: int | None = None  # the sum of the batch's lengths, for an op that takes a batch
    microseconds: float | None = None  # for one call
    error: str = ""  # why there is no time


class _Reached(Exception):
    """Ends a case at its first call of the op, and carries the arguments."""


def op_of(case: Case) -> str | None:
    group, subject, *_ = case.name.split("/")
    return subject if group == "ops" else None


def time_op(case: Case, create: Callable[[], Backend]) -> Timing:
    """Time the first call that an `ops/` case makes of its op. The reference is not run."""
    op, timings = str(op_of(case)), []

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _Reached(args, kwargs)

    def check(rig: Rig) -> None:
        kernel = getattr(rig.ops, op)
        rig.ops = _Replaced(rig.ops, op, stop)  # type: ignore[assignment]
        try:
            case.check(rig)
        except _Reached as reached:
            args, kwargs = reached.args
            seconds = _seconds(rig.backend, partial(kernel, *args, **kwargs))
            keys = next((sum(each.host_lengths()) for each in args if isinstance(each, Batch)), None)
            timings.append(Timing(case.name, call_text(op, args, kwargs), keys, round(seconds * 1e6, 1)))

    result = replace(case, check=check).run(create)
    return timings[0] if timings else Timing(case.name, error=result.detail)


class _Replaced:
    """`ops` as a case sees them, with one replaced. The backend's own object does not change."""

    def __init__(self, ops: object, name: str, op: Callable[..., Any]) -> None:
        self._ops = ops
        setattr(self, name, op)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)


def _seconds(backend: Backend, call: Callable[[], object]) -> float:
    def each_of(calls: int) -> float:
        backend.fence()()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        backend.fence()()
        return (time.perf_counter() - start) / calls

    quickest = min(each_of(1) for _ in range(_WARM_UPS))
    calls = min(math.ceil(_ROUND_SECONDS / quickest), _MOST_CALLS)
    return statistics.median(each_of(calls) for _ in range(_ROUNDS))
