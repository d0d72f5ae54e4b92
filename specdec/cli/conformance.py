"""`specdec conformance`."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specdec.cli import files, terminal
from specdec.cli.options import AsJson
from specdec.common import checks
from specdec.conformance import TIMEOUT
from specdec.errors import SpecdecError

if TYPE_CHECKING:
    from specdec.conformance.report import Report

_LONGEST_TIMEOUT = 86400


def conformance(
    backend: Annotated[str, typer.Option(metavar="NAME", help="The backend to check.")] = "auto",
    backend_options: Annotated[str, typer.Option(metavar="JSON", help="That backend's options.")] = "{}",
    selection: Annotated[
        str, typer.Option("-k", metavar="WORDS", help="Only cases whose names hold every word; !word excludes.")
    ] = "",
    as_json: AsJson = False,
    report_name: Annotated[
        str | None,
        typer.Option("--report", metavar="FILE", help="Write versions, the device, failures and op times, as JSON."),
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long one case may take.")] = TIMEOUT,
) -> None:
    """Check a backend's ops, graphs and speculative output. Exits 0 only if it ran and conforms."""
    options = checks.json_object("--backend-options", backend_options)
    checks.number("--timeout", timeout, 0, _LONGEST_TIMEOUT, above=True)
    path = None if report_name is None else files.writable(report_name)
    from specdec.conformance import suite

    report = suite.run(backend, options, selection, timeout, terminal.note, partial(_save, path) if path else None)
    try:
        if as_json:
            terminal.result(terminal.as_json(report.as_json(), indent=2))
        else:
            terminal.table(*report.table(), numbers_from=1)
            terminal.result("\n".join(["", *report.notes(), report.verdict]))
    finally:
        if path:
            _write(path, report)
    if report.unavailable:
        raise SpecdecError(report.unavailable)
    if not report.conforms:
        raise typer.Exit(1)


def _save(path: Path, report: Report) -> None:
    """Keep the report so far. A pipe or a device gets only the last, and a disk that fills does not end the run."""
    if not path.exists():
        _write(path, report)
    elif path.is_file():
        with suppress(SpecdecError):
            _write(path, report)


def _write(path: Path, report: Report) -> None:
    from specdec.conformance.document import document

    files.write(path, f"{terminal.as_json(document(report), indent=2)}\n".encode())
