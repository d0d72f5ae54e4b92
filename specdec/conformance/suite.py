"""Every case of the kit, and running them on a backend by name."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import hal
import hal.conformance
from hal.conformance import Case, Result, Status, select
from hal.conformance.case import REAL
from hal.conformance.timing import op_of
from hal.interrupts import defer_interrupts
from specdec.common.progress import progress
from specdec.conformance import TIMEOUT, engine
from specdec.conformance.report import Report
from specdec.conformance.supervisor import Supervisor
from specdec.conformance.tasks import Target
from specdec.errors import SpecdecError

CASES = (*hal.conformance.CASES, *engine.CASES)


def run(
    name: str,
    options: dict[str, Any],
    selection: str = "",
    timeout: float = TIMEOUT,
    echo: Callable[[str], None] = lambda output: None,
    save: Callable[[Report], None] | None = None,
) -> Report:
    """Run the selected cases in worker processes, whose output goes to `echo`.

    With `save`, the device is described and the ops are timed too, and it gets the report so far before each step.
    """
    cases = select(CASES, selection)
    if not cases:
        raise SpecdecError(f"No case matches {selection!r}. Names look like 'ops/attention/window/float32'.")
    report = Report(name, options, selection, [Result(case.name, Status.NOT_RUN) for case in cases])

    def begin(step: str) -> None:
        report.running = step
        if save:
            with defer_interrupts():
                save(report)

    with closing(Supervisor(Target(name, options), timeout, echo)) as supervisor:
        begin("loading the backend")
        try:
            report.backend = supervisor.load()
        except hal.HalError as error:
            report.unavailable, report.running = str(error), None
            return report
        if save:
            begin("describing the device")
            report.device = supervisor.describe()
        with progress(f"Checking {report.backend}", len(cases)) as advance:
            for at, case in enumerate(cases):
                begin(case.name)
                report.results[at], report.calls[case.name] = supervisor.run_case(case)
                advance(1)
        timed = _to_time(cases, report.results, supervisor.fatal) if save else []
        with progress("Timing ops", len(timed)) as advance:
            for case in timed:
                begin(f"timing {case.name}")
                report.timings.append(supervisor.time_op(case))
                advance(1)
        begin("closing the backend")
        supervisor.close(orderly=True)
    report.running = None
    return report


def _to_time(cases: Sequence[Case], results: Sequence[Result], fatal: set[str]) -> list[Case]:
    """Of each op's cases that ran with no crash or hang, those at real sizes, or else the first."""
    by_op: dict[str, list[Case]] = {}
    for case, result in zip(cases, results, strict=True):
        if (op := op_of(case)) and result.status in (Status.PASSED, Status.FAILED) and case.name not in fatal:
            by_op.setdefault(op, []).append(case)
    return [case for own in by_op.values() for case in [each for each in own if REAL in each.name] or own[:1]]
