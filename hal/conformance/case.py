"""A case, how it is run, and what can come of it."""

import enum
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from hal.backend import Backend, Capabilities
from hal.conformance.rig import Mismatch, Rig, Unsupported, dtype_name
from hal.ops.features import describe, is_overridden, lacking
from hal.ops.reference import Ops

REAL = "real-"  # starts the variant of each case at real sizes
Table = Mapping[str, Mapping[str, object]]  # each variant's name, and the keywords of its check


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"  # by the backend's own declaration
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str = ""
    trace: str = ""  # of a failure
    seconds: float = 0


@dataclass(frozen=True)
class Case:
    name: str  # group/subject/variant
    check: Callable[[Rig], None]
    dtype: torch.dtype | None = None  # None takes float32, or else the most precise that the backend has
    features: tuple[str, ...] = ()  # the op features that it uses

    def run(self, create: Callable[[], Backend]) -> Result:
        """Check a backend made by `create`, and close it. Whatever the backend raises is a failure."""
        start = time.perf_counter()
        status, detail, trace = Status.PASSED, "", ""
        try:
            with ExitStack() as cleanup:
                rig = Rig(create, self.dtype, cleanup)
                if lacks := lacking(rig.ops, self.features):
                    raise Unsupported(f"the backend does not declare {describe(rig.ops, lacks)}")
                if "quantized_rows" in self.features and _lacks_rows(rig.ops):
                    raise Unsupported("the backend does not declare 'quantized_rows'")
                self.check(rig)
        except Unsupported as reason:
            status, detail = Status.UNSUPPORTED, str(reason)
        except Exception as error:
            status, trace = Status.FAILED, traceback.format_exc()
            detail = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
        return Result(self.name, status, detail, trace, time.perf_counter() - start)


def _lacks_rows(ops: Ops) -> bool:
    """The reference stands in for any op that is not overridden, but this one cannot read another's packed weights."""
    return is_overridden(ops, "pack") and not is_overridden(ops, "quantized_rows")


def select(cases: Iterable[Case], words: str) -> list[Case]:
    """The cases whose names hold every one of `words`. A word with a leading `!` must be absent."""
    return [
        case
        for case in cases
        if all((word.removeprefix("!") in case.name) != word.startswith("!") for word in words.split())
    ]


def variants(
    subject: str,
    check: Callable[..., None],
    table: Table,
    each_dtype: bool = False,
    features: tuple[str, ...] = (),
) -> list[Case]:
    """A case for each row of `table`, which holds the keywords of `check`."""
    dtypes = {f"/{dtype_name(dtype)}": dtype for dtype in Capabilities().dtypes} if each_dtype else {"": None}
    return [
        Case(f"{subject}/{variant}{suffix}", partial(check, **keywords), dtype, features)
        for variant, keywords in table.items()
        for suffix, dtype in dtypes.items()
    ]


def real_variants(subject: str, check: Callable[..., None], table: Table, features: tuple[str, ...] = ()) -> list[Case]:
    """Like `variants`, for cases at real sizes. These cost more, so they run in the default dtype and bfloat16 only."""
    return [
        Case(f"{subject}/{REAL}{variant}{suffix}", partial(check, **keywords), dtype, features)
        for variant, keywords in table.items()
        for suffix, dtype in (("", None), ("/bfloat16", torch.bfloat16))
    ]


def small_cases(subject: str, check: Callable[..., None], features: str, table: Table, **common: object) -> list[Case]:
    """`variants` in each dtype that use the `features` named, and share the keywords in `common`."""
    rows = {name: {**common, **row} for name, row in table.items()}
    return variants(subject, check, rows, each_dtype=True, features=tuple(features.split()))


def real_cases(subject: str, check: Callable[..., None], features: str, table: Table, **common: object) -> list[Case]:
    """Like `small_cases`, for `real_variants`."""
    rows = {name: {**common, **row} for name, row in table.items()}
    return real_variants(subject, check, rows, features=tuple(features.split()))
