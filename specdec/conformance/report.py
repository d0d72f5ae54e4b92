"""What a run of the kit found, as a table and as JSON."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hal.conformance import Result, Status
from hal.conformance.timing import Timing
from specdec.conformance.worker import Call


@dataclass
class Report:
    """A run fills it in as it goes. Until then a case is not run."""

    backend: str
    options: dict[str, Any]
    selection: str
    results: list[Result]
    unavailable: str | None = None  # why the backend could not be loaded
    running: str | None = None  # the step under way
    device: dict[str, str] = field(default_factory=dict)
    calls: dict[str, Call | None] = field(default_factory=dict)  # by case: a failed one's last op call
    timings: list[Timing] = field(default_factory=list)

    @property
    def conforms(self) -> bool:
        """Every case passed or is declared unsupported, and at least one passed."""
        counts = _counts(self.results)
        return counts[Status.PASSED] > 0 and not counts[Status.FAILED] and not counts[Status.NOT_RUN]

    @property
    def verdict(self) -> str:
        counts = _counts(self.results)
        if self.conforms:
            outcome = f"passes the cases that match {self.selection!r}" if self.selection else "conforms"
        else:
            outcome = "does not conform" if counts[Status.FAILED] else "was not checked"
        return f"Backend {self.backend!r} {outcome}: {', '.join(f'{n} {status}' for status, n in counts.items())}."

    def as_json(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "options": self.options,
            "selection": self.selection,
            "results": [vars(result) for result in self.results],
            "unavailable": self.unavailable,
            "conforms": self.conforms,
            "counts": _counts(self.results),
        }

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headings, and a row of counts for each subject."""
        subjects: dict[str, list[Result]] = {}
        for result in self.results:
            subjects.setdefault(subject_of(result.name), []).append(result)
        rows = [[subject, *(str(n or "") for n in _counts(results).values())] for subject, results in subjects.items()]
        return ["Cases", *(status.capitalize() for status in Status)], rows

    def notes(self) -> list[str]:
        """Each reason given for unsupported cases, each failure, and each reason why cases were not run."""
        return [
            *(f"Unsupported (declared), {count}: {reason}" for reason, count in self._reasons(Status.UNSUPPORTED)),
            *(f"Failed {result.name}: {result.detail}" for result in self.results if result.status is Status.FAILED),
            *(f"Not run, {count}: {reason}" for reason, count in self._reasons(Status.NOT_RUN) if reason),
        ]

    def _reasons(self, status: Status) -> Iterable[tuple[str, int]]:
        return Counter(result.detail for result in self.results if result.status is status).items()


def subject_of(name: str) -> str:
    """A case's group and subject, as in `ops/attention`."""
    return "/".join(name.split("/")[:2])


def _counts(results: Iterable[Result]) -> dict[Status, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status}
