"""What a run of the kit found, as a table and as JSON."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from hal.conformance import Result, Status


@dataclass(frozen=True)
class Report:
    backend: str
    options: dict[str, Any]
    selection: str
    results: list[Result]
    unavailable: str | None = None  # why the backend could not be loaded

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
        return {**asdict(self), "conforms": self.conforms, "counts": _counts(self.results)}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headings, and a row of counts for each subject."""
        subjects: dict[str, list[Result]] = {}
        for result in self.results:
            subjects.setdefault("/".join(result.name.split("/")[:2]), []).append(result)
        rows = [[subject, *(str(n or "") for n in _counts(results).values())] for subject, results in subjects.items()]
        return ["Cases", *(status.capitalize() for status in Status)], rows

    def notes(self) -> list[str]:
        """Each reason given for unsupported cases, then each failure."""
        reasons = Counter(result.detail for result in self.results if result.status is Status.UNSUPPORTED)
        return [
            *(f"Unsupported (declared), {count}: {reason}" for reason, count in reasons.items()),
            *(f"Failed {result.name}: {result.detail}" for result in self.results if result.status is Status.FAILED),
        ]


def _counts(results: Iterable[Result]) -> dict[Status, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in Status}
