"""Every case of the kit, and running them on a backend by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import hal
import hal.conformance
from hal.conformance import Result, Status, select
from specdec.common.progress import progress
from specdec.conformance import engine
from specdec.conformance.report import Report
from specdec.errors import SpecdecError

CASES = (*hal.conformance.CASES, *engine.CASES)


def factory(name: str, options: dict[str, Any]) -> tuple[str, Callable[[], hal.Backend]]:
    """The name that `name` resolves to, and what makes that backend. Raises `HalError` if it cannot be made."""
    backend = hal.load_backend(name, **options)
    backend.close()
    return backend.name, partial(hal.load_backend, backend.name, **options)


def run(name: str, options: dict[str, Any], selection: str = "") -> Report:
    cases = select(CASES, selection)
    if not cases:
        raise SpecdecError(f"No case matches {selection!r}. Names look like 'ops/attention/window/float32'.")
    try:
        name, create = factory(name, options)
    except hal.HalError as error:
        return Report(name, options, selection, [Result(case.name, Status.NOT_RUN) for case in cases], str(error))
    results = []
    with progress(f"Checking {name}", len(cases)) as advance:
        for case in cases:
            results.append(case.run(create))
            advance(1)
    return Report(name, options, selection, results)
