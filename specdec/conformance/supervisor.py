"""Keeping a worker whose device works, through crashes, hangs and errors that stick."""

import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import hal
from hal.conformance import Case, Result, Status
from hal.conformance.timing import Timing, op_of
from hal.interrupts import defer_interrupts
from specdec.conformance import tasks
from specdec.conformance.report import subject_of
from specdec.conformance.worker import Call, LastCall, Lost, Worker

T = TypeVar("T")

_IMPORT_SECONDS = 300
_ATTEMPTS = 2  # fresh workers in a row that find the device broken, before it is given up
# Each hang costs a whole timeout. This many give up a subject, and this many with no pass between them, the run.
HANGS_A_SUBJECT, HANGS_IN_A_ROW = 3, 9


class _GivenUp(Exception):
    """Nothing more can be run."""


class Supervisor:
    """Runs each task in a worker, within `timeout` seconds. Call `load` first and `close` last."""

    def __init__(self, target: tasks.Target, timeout: float, echo: Callable[[str], None]) -> None:
        self._target, self._timeout, self._echo = target, timeout, echo
        self._last_call = LastCall()
        self._worker: Worker | None = None
        self._suspect = False  # something failed in the worker since its device was last checked
        self._given_up: str | None = None
        self._quickest_pass: Result | None = None  # of an op: it shows whether the device still works
        self._hangs: Counter[str] = Counter()  # by subject
        self._hangs_in_a_row = 0
        self.fatal: set[str] = set()  # the cases that crashed or hung

    def load(self) -> str:
        """The backend's name. Raises `HalError` if it cannot be made."""
        try:
            self._start()
            loaded = self._run(tasks.load, self._target)
        except Lost as lost:
            raise hal.HalError(
                f"Backend {self._target.name!r} failed to start. {lost}\n{lost.output}".strip()
            ) from None
        if isinstance(loaded, str):
            raise hal.HalError(loaded)
        self._target = loaded
        return loaded.name

    def run_case(self, case: Case) -> tuple[Result, Call | None]:
        """The result and, for a failure, the last op call."""
        subject = subject_of(case.name)
        if self._hangs[subject] >= HANGS_A_SUBJECT:
            return Result(case.name, Status.NOT_RUN, f"{HANGS_A_SUBJECT} cases of {subject} timed out."), None
        try:
            self._ensure_worker()
        except _GivenUp as reason:
            return Result(case.name, Status.NOT_RUN, str(reason)), None
        start = time.perf_counter()
        try:
            result = self._run(tasks.run_case, self._target, case.name)
        except Lost as lost:
            result = Result(case.name, Status.FAILED, str(lost), lost.output, time.perf_counter() - start)
            self._hangs[subject] += lost.timed_out
            self.fatal.add(case.name)
        if result.status is Status.PASSED:
            self._hangs_in_a_row = 0
            if op_of(case) and (not self._quickest_pass or result.seconds < self._quickest_pass.seconds):
                self._quickest_pass = result
        self._suspect = result.status is Status.FAILED
        return result, self._last_call.read() if self._suspect else None

    def time_op(self, case: Case) -> Timing:
        try:
            self._ensure_worker()
            timing = self._run(tasks.time_op, self._target, case.name)
        except (Lost, _GivenUp) as error:
            return Timing(case.name, error=str(error))
        self._suspect = bool(timing.error)
        return timing

    def describe(self) -> dict[str, str]:
        try:
            return self._run(tasks.describe, self._target)
        except Lost as lost:
            return {"error": str(lost)}

    def close(self, orderly: bool = False) -> None:
        if self._worker:
            self._worker.close(orderly)
            self._worker = None

    def _ensure_worker(self) -> None:
        """Have a worker whose device works, or raise `_GivenUp`."""
        if self._hangs_in_a_row >= HANGS_IN_A_ROW:
            self._given_up = f"The worker timed out {HANGS_IN_A_ROW} times with no case passing in between."
        if self._given_up:
            raise _GivenUp(self._given_up)
        if self._worker and not (self._suspect and self._fault()):
            return
        for _ in range(_ATTEMPTS):
            if not (fault := self._fault()):
                return
        self._given_up = f"The device no longer works, even in a fresh process: {fault}"
        raise _GivenUp(self._given_up)

    def _fault(self) -> str | None:
        """What is wrong with the device in the worker, which is started if there is none, and closed on a fault."""
        try:
            if not self._worker:
                self._start()
            passed = self._quickest_pass.name if self._quickest_pass else None
            fault = self._run(tasks.check_device, self._target, passed)
        except Lost as lost:
            return str(lost)
        if fault:
            self.close()
        return fault

    def _start(self) -> None:
        with defer_interrupts():  # Otherwise `close` might not know of the process.
            self._worker = Worker(self._last_call, self._echo)
        self._run(tasks.start, timeout=_IMPORT_SECONDS)

    def _run(self, task: Callable[..., T], *args: object, timeout: float | None = None) -> T:
        assert self._worker
        try:
            return self._worker.run(timeout or self._timeout, task, *args)
        except Lost as lost:
            self._hangs_in_a_row += lost.timed_out
            self.close()
            raise
